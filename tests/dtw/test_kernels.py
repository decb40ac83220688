import importlib
import itertools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import dtw as oracle
from oracles import trace as torch_tracer
from torch.nn.utils.rnn import pad_sequence

from torchcrowd.dtw import frame_distances
from torchcrowd.dtw.kernels import cpu, reference
from torchcrowd.dtw.kernels.reference import Rules
from torchcrowd.dtw.packed import UNREACHABLE, PackedFrames, left_factors

DISTANCES, STEPS = ["cosine", "euclidean", "log_dot"], ["slope", "classic"]
KERNELS = [("torch", "cpu"), ("torch", "gpu"), ("numba", "cpu"), ("triton", "cpu")]
KERNELS += [("triton", "gpu")] * torch.cuda.is_available()


def frames(rng, length, dims=5):
    return torch.tensor(rng.dirichlet(np.full(dims, 0.5), length), dtype=torch.float32).reshape(
        length, dims
    )


@pytest.fixture(scope="module")
def cuda():
    pytest.importorskip("triton")
    return importlib.import_module("torchcrowd.dtw.kernels.cuda")


@pytest.fixture(scope="module")
def interpreted(cuda):
    """The Triton kernel in another process, since Triton chooses its interpreter when it is
    imported.
    """
    pytest.importorskip("triton", minversion="3.7", reason="earlier interpreters fail on NumPy 2.4")
    setup = (
        f"import os; os.environ['TRITON_INTERPRET'] = '1'; import {cuda.__name__} as cuda\n"
        "cuda.FUSED_TILES, cuda.SINGLE_TILE = {64: cuda.Tile(16, 16, 2, 1)}, cuda.Tile(1, 4, 4, "
        "1)\n"
        "cuda.memory_budget = lambda device: 1000"
    )
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), exec, (setup, {})) as process:
        yield lambda *arguments: process.submit(cuda.end_costs, *arguments).result()


@pytest.fixture
def end_costs(request, kernel, monkeypatch, device):
    """On the CPU, with tiles and shares so small that a short packed crosses many."""
    if kernel == "torch":
        return reference.end_costs
    if kernel == "triton" and device.type == "cpu":
        return request.getfixturevalue("interpreted")
    if kernel == "triton":
        return request.getfixturevalue("cuda").end_costs
    monkeypatch.setattr(cpu, "TILE", (7, 64))
    monkeypatch.setattr("torchcrowd.parallel.WORK_PER_THREAD", 1)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    return cpu.end_costs


@pytest.mark.parametrize("steps", STEPS)
@pytest.mark.parametrize("distance", DISTANCES)
@pytest.mark.parametrize("sizes", [(4, 1), (4, 1, 3, 2, 4)], ids=["few", "many"])
@pytest.mark.parametrize(("kernel", "device"), KERNELS, indirect=["device"])
def test_every_kernel_gives_the_loops_costs(kernel, end_costs, distance, steps, sizes, device):
    rng = np.random.default_rng(0)
    queries, pieces = (
        [frames(rng, n, 39) for n in sizes],
        [frames(rng, n, 39) for n in (50, 1, 0, 3, 30)],
    )
    packed, lengths = PackedFrames.join(pieces), torch.tensor([len(query) for query in queries])
    rows = left_factors(pad_sequence(queries, batch_first=True), distance)
    inputs = (tensor.to(device) for tensor in (rows, lengths, packed.columns(distance)))
    found = end_costs(*inputs, Rules(distance, steps)).cpu().numpy()
    for query, costs in zip(queries, found, strict=True):
        expected = np.full(len(packed), np.inf)
        for piece, start, end in zip(pieces, packed.starts, packed.ends, strict=True):
            if len(piece):
                expected[start:end] = oracle.end_costs(
                    oracle.distances(query, piece, distance), steps, True
                )
        in_float16 = len(sizes) > 2 and distance == "cosine" and kernel == "triton"
        np.testing.assert_allclose(
            np.where(costs > UNREACHABLE, np.inf, costs),
            expected,
            atol=2e-3 if in_float16 else 2e-4,
        )


def test_triton_keeps_the_order_of_more_queries_than_a_group(interpreted):
    rng, rules = np.random.default_rng(1), Rules("cosine", "slope")
    rows, lengths = (
        left_factors(frames(rng, 60).view(20, 3, 5), "cosine"),
        torch.tensor(rng.integers(1, 4, 20)),
    )
    columns = PackedFrames.join([frames(rng, 140)]).columns("cosine")
    found = interpreted(rows, lengths, columns, rules)
    wanted = reference.end_costs(rows, lengths, columns, rules)
    torch.testing.assert_close(found.clamp_max(9), wanted.clamp_max(9), atol=2e-3, rtol=0)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="too long for the interpreter")
@pytest.mark.parametrize("steps", STEPS)
@pytest.mark.parametrize(
    ("count", "dims"), [(1, 39), (37, 24), (37, 39), (20, 94), (9, 128), (6, 300)]
)
def test_triton_equals_numba_over_many_tiles(cuda, steps, count, dims, monkeypatch):
    monkeypatch.setattr(cuda, "memory_budget", lambda device: 2**22)
    rng, rules = np.random.default_rng(5), Rules("cosine", steps)
    rows = left_factors(
        torch.randn(count, 70, dims, generator=torch.Generator().manual_seed(0)), "cosine"
    )
    pieces = [
        torch.tensor(rng.standard_normal((n, dims), np.float32)) for n in rng.integers(1, 4000, 30)
    ]
    inputs = (
        rows,
        torch.tensor(rng.integers(30, 71, count)),
        PackedFrames.join(pieces).columns("cosine"),
    )
    found = cuda.end_costs(*(tensor.cuda() for tensor in inputs), rules).cpu()
    torch.testing.assert_close(
        found.clamp_max(1e9), cpu.end_costs(*inputs, rules).clamp_max(1e9), atol=5e-3, rtol=0
    )


@pytest.mark.parametrize(
    ("capability", "width", "distance", "steps"),
    [
        *[(75, 0, "cosine", "slope"), (86, 64, "cosine", "classic"), (86, 144, "cosine", "slope")],
        *[(120, 40, "cosine", "slope"), (90, 0, "euclidean", "classic")],
        *[(75, 40, "cosine", "slope"), (90, 0, "log_dot", "slope")],
    ],
)
def test_the_triton_kernel_compiles(
    capability, width, distance, steps, cuda, monkeypatch, tmp_path
):
    import triton
    from triton.backends.compiler import GPUTarget

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    tile = cuda.FUSED_TILES[64 if width <= 64 else 144] if width else cuda.SINGLE_TILE
    constants = cuda.constants(width, Rules(distance, steps), tile)
    pointers = dict.fromkeys(["queries", "columns", "carry", "costs"], "*fp32") | {
        "firsts": "*i64",
        "order": "*i64",
    }
    pointers |= {"queries": "*fp16"} if width else {}
    signature = {
        name: "constexpr" if name in constants else pointers.get(name, "i32")
        for name in cuda.sweep.arg_names
    }
    source = triton.compiler.ASTSource(cuda.sweep, signature, constants)
    options = {"num_warps": tile.warps, "enable_fp_fusion": True}
    compiled = triton.compile(source, target=GPUTarget("cuda", capability, 32), options=options)
    assert f"sm_{capability}" in compiled.asm["ptx"] and compiled.asm["cubin"]
    # What the smallest cards allow a block.
    assert compiled.metadata.shared <= (64 if capability == 75 else 99) * 1024


@settings(max_examples=60)
@given(
    seed=st.integers(0, 10**6),
    steps=st.sampled_from(STEPS),
    distance=st.sampled_from(DISTANCES),
    freedom=st.sampled_from(
        [(False, False, False), (True, False, False), (True, True, False), (True, True, True)]
    ),
)
def test_numba_traces_the_references_paths(seed, steps, distance, freedom):
    rng = np.random.default_rng(seed)
    x, packed = frames(rng, 30).double(), PackedFrames.join([frames(rng, 90).double()])
    rows, columns = left_factors(x, distance), packed.columns(distance)
    corners = np.stack([rng.integers(0, 15, 4), rng.integers(2, 15, 4)], 1).repeat(2, 1)
    boxes = torch.tensor(
        corners + np.stack([[0] * 4, rng.integers(1, 15, 4), [0] * 4, rng.integers(1, 75, 4)], 1)
    )
    typical = float(frame_distances(x, x, distance).quantile(0.3))
    rules = Rules(distance, steps, *freedom, reward=typical * freedom[2])
    (costs, paths), (wanted, wanted_paths) = (
        kernel.trace(rows, columns, boxes, rules) for kernel in (cpu, torch_tracer)
    )
    torch.testing.assert_close(costs.clamp_max(UNREACHABLE), wanted.clamp_max(UNREACHABLE))
    assert torch.equal(paths[wanted < UNREACHABLE], wanted_paths[wanted < UNREACHABLE])


def test_local_alignment_finds_the_best_of_all_sub_boxes():
    rng = np.random.default_rng(2)
    x, y = frames(rng, 6).double(), frames(rng, 8).double()
    table, packed = oracle.distances(x, y, "cosine") - 0.45, PackedFrames.join([y])
    spans = itertools.combinations(range(7), 2)
    expected = min(
        oracle.end_costs(table[top:bottom], "slope", True).min() for top, bottom in spans
    )
    rules, box = Rules("cosine", "slope", True, True, True, 0.45), torch.tensor([[0, 6, 2, 10]])
    assert cpu.trace(left_factors(x, "cosine"), packed.columns("cosine"), box, rules)[
        0
    ] == pytest.approx(expected)


@pytest.mark.parametrize("module", [reference, cpu])
def test_classic_steps_stay_precise_on_long_rows(module):
    rng, rules = np.random.default_rng(3), Rules("cosine", "classic")
    query, recording = frames(rng, 4), frames(rng, 100_000)
    packed = PackedFrames.join([recording])
    found = module.end_costs(
        left_factors(query, "cosine")[None], torch.tensor([4]), packed.columns("cosine"), rules
    )
    expected = oracle.end_costs(oracle.distances(query, recording[-80:], "cosine"), "classic", True)
    np.testing.assert_allclose(
        found[0, packed.ends[0] - 40 : packed.ends[0]], expected[-40:], atol=1e-5
    )


@pytest.mark.parametrize("steps", STEPS)
def test_the_torch_recurrence_makes_its_tensors_on_the_inputs_device(steps, meta_default):
    rng, rules = np.random.default_rng(4), Rules("euclidean", steps, free_start=True)
    x, y, lengths, boxes = (
        frames(rng, 5),
        frames(rng, 20),
        torch.tensor([5]),
        torch.tensor([[0, 5, 2, 22]]),
    )
    with meta_default:
        rows, columns = left_factors(x, "euclidean"), PackedFrames.join([y]).columns("euclidean")
        ends = reference.end_costs(rows[None], lengths, columns, rules)
        costs, _ = torch_tracer.trace(rows, columns, boxes, rules)
    assert float(costs[0]) == pytest.approx(float(ends[0, 21]))
