"""Which device does the work, and what happens when a GPU fails it. All on the simulated GPU."""

import json
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from simulated_gpu import GPU, simulated_gpu

import torchcrowd
from torchcrowd import CrowdSoftmax, InputError, devices, discover, search
from torchcrowd.commands import aggregate
from torchcrowd.devices import CPU, memory_budget, resolve_device
from torchcrowd.dtw import scan as blocks
from torchcrowd.dtw.kernels import dispatch
from torchcrowd.errors import DeviceWarning
from torchcrowd.features.formulas.formula_set import Evaluator
from torchcrowd.features.frontend import matching_install
from torchcrowd.grading.blend import Blend
from torchcrowd.parallel import side_by_side, worker_per_device

pytestmark = pytest.mark.skipif(
    torch.cuda.is_available(), reason="the stand-in would hide the real GPU"
)

AN_HOUR = 3600.0


@pytest.fixture
def gpu():
    with simulated_gpu() as mode:
        yield mode


@pytest.fixture
def all_work_is_large(monkeypatch):
    monkeypatch.setattr(devices, "GPU_START_SECONDS", 0)


def metrics(run):
    return json.loads((run / "metrics.json").read_text())


def test_auto_goes_by_the_size_of_the_work_and_by_whether_the_gpu_has_started(gpu, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    assert [resolve_device("auto", seconds).type for seconds in (0.1, 2, AN_HOUR)] == [
        "cpu",
        "cpu",
        "cuda",
    ]
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    assert [resolve_device("auto", seconds).type for seconds in (0.1, 2, AN_HOUR)] == [
        "cpu",
        "cuda",
        "cuda",
    ]


def test_auto_keeps_float64_work_off_a_consumer_card(gpu, monkeypatch):
    assert resolve_device("auto", AN_HOUR, float64=True) == CPU
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    assert resolve_device("auto", AN_HOUR, float64=True).type == "cuda"


def test_every_run_says_which_device_it_used(gpu, study, command, monkeypatch):
    small = metrics(command("aggregate", labels=study / "ratings.csv"))
    assert small["device"] == "cpu" and any(
        note.startswith("Device: cpu. The GPU") for note in small["notes"]
    )
    assert gpu.launches == 0
    monkeypatch.setattr(devices, "GPU_START_SECONDS", 0)
    assert (
        metrics(command("aggregate", labels=study / "ratings.csv"))["device"] == "cuda (simulated)"
    )


def test_an_unusable_card_is_named_and_auto_does_without_it(
    gpu, study, command, all_work_is_large, monkeypatch
):
    ones = torch.ones

    def no_kernel(*shape, device=None, **more):
        if device is not None and torch.device(device).type == "cuda":
            raise RuntimeError("CUDA error: no kernel image is available\nmore lines")
        return ones(*shape, device=device, **more)

    monkeypatch.setattr(torch, "ones", no_kernel)
    found = metrics(command("aggregate", labels=study / "ratings.csv"))
    assert found["device"] == "cpu" and "no kernel image is available)" in found["warnings"][0]
    assert "no kernel image" in command(
        "aggregate", labels=study / "ratings.csv", device="cuda", refused=True
    )


def test_a_model_predicts_where_it_was_fitted(gpu, monkeypatch):
    x = np.random.default_rng(0).normal(size=(40, 3))
    with monkeypatch.context() as patch:
        patch.setattr(devices, "GPU_START_SECONDS", 0)
        model = CrowdSoftmax(1.0).fit(x, x[:, 0] > 0)
    assert model.device_.type == "cuda" and model.score(x, x[:, 0] > 0) > 0.9


def limited_to(bytes_free, job, budgets):
    def run(config, context):
        (context.folder / f"attempt{len(budgets)}").touch()
        budgets.append(None if context.device == "cpu" else memory_budget(GPU))
        if (budgets[-1] or 0) > bytes_free:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return job(config, context)

    return run


def test_batches_halve_until_they_fit(gpu, study, command, monkeypatch):
    monkeypatch.setattr(aggregate, "run", limited_to(2**27, aggregate.run, budgets := []))
    run = command("aggregate", labels=study / "ratings.csv", device="cuda")
    assert budgets == [2**29, 2**28, 2**27] and memory_budget(GPU) == 2**29
    assert [path.name for path in run.glob("attempt*")] == ["attempt2"]


def test_a_full_card_is_one_message_and_auto_finishes_on_the_cpu(gpu, study, command, monkeypatch):
    monkeypatch.setattr(aggregate, "run", limited_to(0, aggregate.run, []))
    assert "ran out of memory" in command(
        "aggregate", labels=study / "ratings.csv", device="cuda", refused=True
    )
    found = metrics(command("aggregate", labels=study / "ratings.csv"))
    assert found["device"] == "cpu" and "ran out of memory" in found["warnings"][0]


def test_a_full_card_is_not_called_a_damaged_model(monkeypatch, request):
    def full(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(Blend, "from_state", full)
    with pytest.raises(torch.OutOfMemoryError):
        torchcrowd.load(request.path.parent / "stored/v1/models/lda")


def test_threads_select_the_callers_gpu_and_share_its_memory(gpu, monkeypatch):
    selected = []
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    monkeypatch.setattr(torch.cuda, "device", lambda device: selected.append(device) or gpu)
    budgets = list(side_by_side(lambda _: memory_budget(GPU), range(5), torch.device("cuda")))
    assert budgets == [2**29 // 4] * 5 and set(selected) == {torch.device("cuda:3")}


def test_discovery_leaves_each_worker_its_own_gpu(gpu, monkeypatch):
    named, scan = [], blocks.scan_block

    def scan_in_worker(block):
        named.append((str(block.device), block.down.frames.is_cpu))
        with gpu:
            return scan(block)

    monkeypatch.setattr(blocks, "scan_block", scan_in_worker)
    with ThreadPoolExecutor(1) as executor:
        discover([np.random.default_rng(0).normal(size=(300, 8))], device="cuda", executor=executor)
    assert named == [("cuda", True)]


def test_formula_batches_ignore_the_free_memory(gpu, monkeypatch):
    signals = [torch.ones(4000, device=GPU)] * 50
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (2**20, 2**31))
    assert len(Evaluator(signals, 8000)._batches) == 1


def test_tensors_reach_workers_without_shared_memory():
    sent = torch.arange(1000.0)
    with worker_per_device(["cpu"]) as executor:
        received = executor.submit(torch.neg, sent).result()
        with pytest.raises(ZeroDivisionError):
            executor.submit(divmod, 1, 0).result()
    assert torch.equal(received, -sent) and not sent.is_shared() and not received.is_shared()
    pickle.loads(ForkingPickler.dumps(sent))
    assert sent.is_shared(), (
        "torch no longer uses /dev/shm, so the workers need no pickling of their own"
    )


def test_without_triton_a_gpu_finds_the_same_hits_and_says_why_it_is_slow(monkeypatch):
    trial, rng = dispatch.triton_kernels.__wrapped__, np.random.default_rng(0)
    queries, recordings = [rng.normal(size=(9, 6))], [rng.normal(size=(400, 6))]
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.delitem(sys.modules, "torchcrowd.dtw.kernels.cuda", raising=False)
    monkeypatch.delattr("torchcrowd.dtw.kernels.cuda", raising=False)
    with (
        simulated_gpu(),
        pytest.MonkeyPatch.context() as patch,
        pytest.warns(DeviceWarning, match="Triton cannot"),
    ):
        patch.setattr(dispatch, "triton_kernels", trial)
        hits = search(queries, recordings, device=GPU)
    np.testing.assert_allclose(hits, search(queries, recordings, device=CPU), atol=1e-5)


def test_apples_gpu_is_refused_with_the_reason():
    with pytest.raises(InputError, match="float64"):
        resolve_device("mps")


def test_a_torchaudio_that_does_not_load_is_one_message(study, tmp_path):
    (tmp_path / "torchaudio.py").write_text(
        "raise OSError('Could not load this library: _torchaudio.abi3.so')"
    )
    words = [sys.executable, "-m", "torchcrowd", "features", "--audio", study / "audio"]
    done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)
    assert (
        done.returncode == 2
        and "Traceback" not in done.stderr
        and "Run: pip install" in done.stderr
    )
    assert matching_install("2.11.0+cu130").endswith('"torchaudio==2.11.0"')
    assert "cpu build" in matching_install("2.13.0+cpu")
