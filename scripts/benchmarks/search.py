"""Search, discovery and plain alignment, beside librosa and dtaidistance; the commands' memory,
beside its limits.
"""

import os
import subprocess
import sys
import tempfile
import time
import wave
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy.special import softmax

from benchmarks.harness import Measurement, data_set, timed
from torchcrowd import discover, dtw, search
from torchcrowd.data.audio import Clip, read_audio

RATE = 16_000
MBOSHI_FRAMES = 181_000
PEER_CELLS = 2 * 10**7  # peers are timed on this much of the work, and their time is scaled up
# A process starts with its parent's peak memory, so a small one stands between.
LAUNCHER = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


def noise(lengths, dims=39, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.standard_normal((length, dims), np.float32) for length in lengths]


def unit(frames):
    return frames / np.linalg.norm(frames, axis=1, keepdims=True)


def librosa_ends(query, recording):
    """librosa at its best: costs from one matrix product, and no backtracking."""
    import librosa

    return librosa.sequence.dtw(C=1 - query @ recording.T, subseq=True, backtrack=False)[-1]


def dtaidistance_ends(query, recording):
    from dtaidistance.subsequence.dtw import subsequence_alignment

    return subsequence_alignment(
        query.astype(float), recording.astype(float), use_c=True
    ).matching_function()


def peer_cell_seconds(query, recordings):
    """The best peer's time for one cell, and its name."""
    sample, cells = [], 0
    for recording in recordings:
        if cells < PEER_CELLS * 39 // query.shape[1]:
            sample.append(unit(recording[:120_000]))
            cells += len(query) * len(sample[-1])
    query, ends = unit(query), {"librosa": librosa_ends, "dtaidistance": dtaidistance_ends}
    ours = search([query], sample[:1], 1, steps="classic", device="cpu")
    assert abs(ours.cost[0] - librosa_ends(query, sample[0]).min() / len(query)) < 1e-4
    return min(
        (timed(lambda f=f: [f(query, x) for x in sample])[0] / cells, name)
        for name, f in ends.items()
    )


def searching(name, queries, recordings, device, **options):
    for k, query in enumerate(queries):
        recordings[k][5 : 5 + len(query)] = query
    seconds, hits = timed(lambda: search(queries, recordings, 10, device=device, **options), 5)
    best = hits.groupby("query").head(1)
    assert best["item"].tolist() == list(range(len(queries))) and (best.start == 5).all()
    cells = sum(map(len, queries)) * sum(map(len, recordings))
    each, peer = peer_cell_seconds(queries[0], recordings)
    return [
        Measurement(
            f"{name} ({cells / seconds / 1e9:.2g} billion cells/s)", seconds, each * cells, peer
        )
    ]


def many_queries(device):
    rng = np.random.default_rng(2)
    queries, recordings = (
        noise(rng.integers(30, 90, 100)),
        noise(rng.integers(200, 3000, 225), seed=1),
    )
    return [
        *searching("100 queries in 1 h", queries, recordings, device),
        *searching("the same, classic steps", queries, recordings, device, steps="classic"),
    ]


def one_query(device):
    """To imitate AVX2, set NUMBA_CPU_NAME=haswell, NUMBA_CPU_FEATURES=+avx2,+fma and
    ATEN_CPU_CAPABILITY=avx2.
    """
    corpora = {
        "one recording of 2 h": [720_000],
        "450 recordings, 2 h in all": np.random.default_rng(2).integers(200, 3000, 450),
        "7,200 clips of 1 s": [100] * 7200,
    }
    return [
        measurement
        for name, lengths in corpora.items()
        for measurement in searching(
            f"one query in {name}", noise([50]), noise(lengths, seed=1), device
        )
    ]


def short_clips(device):
    return searching(
        "10 queries in 5,000 clips of 1 s", noise([50] * 10), noise([100] * 5000, seed=1), device
    )


def wide_frames(device):
    queries, recordings = noise([30] * 20, 768), noise([3000] * 20, 768, seed=1)
    return searching("20 queries in 20 min of 768-wide frames", queries, recordings, device)


def full_alignments(device):
    from dtaidistance import dtw as series_dtw
    from dtaidistance import dtw_ndim

    measurements = []
    for count, length, dims, peer in ((100, 100, 39, dtw_ndim), (200, 150, 1, series_dtw)):
        series = [frames.astype(float) for frames in noise([length] * count, dims)]
        theirs_in = series if dims > 1 else [frames[:, 0].copy() for frames in series]
        tensors = [torch.tensor(frames, device=device) for frames in series]
        ours, found = timed(lambda: dtw.cost_matrix(tensors))  # noqa: B023
        theirs, expected = timed(
            lambda: peer.distance_matrix_fast(theirs_in, inner_dist="euclidean")  # noqa: B023
        )
        np.testing.assert_allclose(found.cpu(), expected, rtol=1e-6)
        name = f"costs of all pairs of {count} sequences, {length} x {dims}"
        measurements.append(Measurement(name, ours, theirs, "dtaidistance"))
    return measurements


def alignment_paths(device):
    import librosa
    from dtaidistance import dtw_ndim

    pairs = list(combinations([frames.astype(float) for frames in noise(range(70, 130, 2))], 2))
    x, y = (
        [torch.tensor(frames, device=device) for frames in side]
        for side in zip(*pairs, strict=True)
    )
    ours, found = timed(lambda: dtw.align_batch(x, y))
    librosas, expected = timed(
        lambda: [librosa.sequence.dtw(a.T, b.T)[0][-1, -1] for a, b in pairs]
    )
    others, _ = timed(lambda: [dtw_ndim.warping_path(a, b, use_c=True) for a, b in pairs])
    np.testing.assert_allclose(found.cost.cpu(), expected)
    theirs, peer = min((librosas, "librosa"), (others, "dtaidistance"))
    return [Measurement(f"paths of {len(pairs)} pairs, about 100 x 39", ours, theirs, peer)]


def shell(*words):
    """Seconds and peak gigabytes of a Python command line, with an empty feature cache."""
    with tempfile.TemporaryDirectory() as scratch:
        environment, start = os.environ | {"TORCHCROWD_CACHE": scratch}, time.perf_counter()
        command = [sys.executable, "-c", LAUNCHER, sys.executable, *map(str, words)]
        peak = subprocess.run(
            command, cwd=scratch, env=environment, check=True, stdout=subprocess.PIPE
        ).stdout
        return time.perf_counter() - start, int(peak.split()[-1]) / (
            1e9 if sys.platform == "darwin" else 1e6
        )


def discover_command(device):
    """From the shell, decoding and the report included, against librosa's time for every pair of
    frames.
    """
    words = (
        "-m",
        "torchcrowd",
        "discover",
        "--audio",
        data_set("mboshi") / "manifest.csv",
        "--device",
        device,
    )
    seconds, _ = timed(lambda: shell(*words))
    recordings = noise([120_000])
    each, peer = peer_cell_seconds(recordings[0][100:150], recordings)
    return [
        Measurement(
            "`discover` on Mboshi, whole command", seconds, each * MBOSHI_FRAMES**2 / 2, peer
        )
    ]


def write_hours(paths, hours):
    """Mboshi over and over, a little faster each time, shared equally among the files."""
    folder = data_set("mboshi")
    names = pd.read_csv(folder / "manifest.csv").path
    speech = 32767 * np.concatenate(
        [read_audio(Clip("", folder / name), RATE) for name in names]
    ).clip(-1, 1)
    speech, size = speech.astype("<i2"), hours * 3600 * RATE // len(paths)
    for number, path in enumerate(paths):
        with wave.open(str(path), "wb") as file:
            file.setparams((1, 2, RATE, 0, "NONE", ""))
            for first in range(number * size, (number + 1) * size, 2**20):
                places = np.arange(first, min(first + 2**20, (number + 1) * size))
                file.writeframes(
                    speech[places * (100 + first // len(speech)) // 100 % len(speech)].tobytes()
                )


def memory(job, hours, files, limit, device):
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{k}.wav") for k in range(files)]
        write_hours(paths, hours)
        queries = pd.DataFrame(
            {"path": paths[0], "start": np.linspace(0.9, 2.9, 10), "end": np.linspace(1.4, 3.4, 10)}
        )
        queries.to_csv(Path(folder, "queries.csv"), index=False)
        flags = ["--queries", Path(folder, "queries.csv")] if job == "search" else []
        seconds, peak = shell(
            "-m", "torchcrowd", job, "--audio", folder, "--device", device, *flags
        )
    _, imports = shell("-c", f"import torchcrowd.commands.{job}")
    name = f"`{job}` of {hours} h in {files:,} file(s) ({seconds:.0f} s), above the imports"
    return [Measurement(name, peak - imports, limit, "limit", "GB")]


def memory_one_file(device):
    return memory("search", 10, 1, 2, device)


def memory_many_files(device):
    return memory("search", 10, 10_000, 2, device)


def memory_discovery(device):
    return memory("discover", 3, 4, 4, device)


def search_hits(device):
    """Every distance and both steps, for many queries and for one.

    The columns are the hits' costs and places.
    """
    queries, recordings = noise(range(20, 52)), noise([10_000] * 9, seed=1)
    for k, query in enumerate(queries):
        recordings[k % 9][300 * k : 300 * k + len(query)] = (
            query + noise([len(query)], seed=2)[0] / 3
        )
    chances = [[softmax(3 * frames, axis=1) for frames in side] for side in (queries, recordings)]
    variants = [
        (queries, recordings, flags)
        for flags in ({}, {"steps": "classic"}, {"distance": "euclidean"})
    ]
    found = [
        search(some, corpus, 3, device=device, **flags)
        for examples, corpus, flags in [*variants, (*chances, {"distance": "log_dot"})]
        for some in (examples, examples[-1:])
    ]
    hits = pd.concat(found)
    best = np.arange(len(hits)) % 3 == 0  # rounding may swap the others, which nearly tie
    return np.column_stack(
        [np.log(hits.cost), best * hits["item"], best * (hits.start % 97), best * (hits.end % 97)]
    )


def repeated_words():
    recordings, words = noise([600] * 40), noise([60] * 10, seed=1)
    for k, (recording, blur) in enumerate(zip(recordings, noise([60] * 40, seed=2), strict=True)):
        recording[100 + k : 160 + k] = words[k % 10] + blur / 3
    return recordings


def discovered_pairs(device):
    found = (
        discover(repeated_words(), device=device, method=method).pairs
        for method in ("local", "two_threshold")
    )
    return np.concatenate([pairs.cost for pairs in found])


def prepared_frames(device):
    """The projection's directions are fixed only up to their signs, so distances are compared."""
    frames = dtw.normalise(
        [torch.tensor(recording[:, :13], device=device) for recording in repeated_words()]
    )
    projected = dtw.learn_projection(frames, device=device)(frames[0])
    return dtw.frame_distances(projected, projected)


CASES = [
    many_queries,
    one_query,
    short_clips,
    wide_frames,
    full_alignments,
    alignment_paths,
    discover_command,
]
CASES += [memory_one_file, memory_many_files, memory_discovery]
DEVICE_CHECKS = [search_hits, discovered_pairs, prepared_frames]
