"""Large work on a GPU, beside the same call on all of this machine's CPU cores.

Nothing here runs without a GPU.
"""

from functools import partial

import numpy as np
import torch
from sklearn.base import clone
from sklearn.datasets import make_classification

from benchmarks.features import RATE, untrained_encoder, vowels
from benchmarks.harness import Measurement, timed
from benchmarks.models import classes, grades
from benchmarks.search import noise
from torchcrowd import (
    CrowdGP,
    CrowdSoftmax,
    DawidSkene,
    KernelLogistic,
    ParetoEnsemble,
    discover,
    search,
    simulate_ratings,
)
from torchcrowd.features.options import FeatureOptions
from torchcrowd.features.sets import feature_set

TEN_HOURS = 3_600_000  # frames


def against_cpu(name, work, device, *, repeats=1, cells=0):
    """`work` takes a device. The CPU's first call is timed, since it has little to warm up."""
    if device.type != "cuda":
        return []
    seconds, _ = timed(partial(work, device), repeats)
    cpu_seconds, _ = timed(partial(work, torch.device("cpu")), 1, warm=repeats > 1)
    name += f" ({cells / seconds / 1e9:.3g} billion cells/s)" if cells else ""
    return [Measurement(name, seconds, cpu_seconds, f"{torch.get_num_threads()} CPU threads")]


def fitting(name, model, data, device):
    return against_cpu(name, lambda on: clone(model).set_params(device=str(on)).fit(*data), device)


def searches(device):
    rng = np.random.default_rng(0)
    many, one = noise(rng.integers(30, 90, 100)), noise([50])
    frames = noise([TEN_HOURS], seed=1)[0]
    for queries, files in (many, 2250), (one, 10):
        on_host = np.array_split(frames, files)
        on_card = [torch.as_tensor(part, device=device) for part in on_host]
        for place, corpus in ("in the host's memory", on_host), ("on the card", on_card):

            def work(on, queries=queries, corpus=corpus, on_host=on_host):
                return search(queries, corpus if on.type == "cuda" else on_host, 10, device=on)

            name = f"search for {len(queries)} in 10 h, {files:,} recordings {place}"
            yield from against_cpu(
                name, work, device, repeats=5, cells=sum(map(len, queries)) * TEN_HOURS
            )


def discovery(device):
    recordings = noise([500] * 720, 24)
    work = lambda on: discover(recordings, frames_per_second=50, device=on)  # noqa: E731
    return against_cpu("discover, 2 h", work, device, cells=360_000**2 / 2)


def klr_batch(device):
    data = classes(5000, 100, 20, clusters=2)[:2]
    model = KernelLogistic(
        gamma=[0.002, 0.005, 0.01, 0.02], penalty=list(np.geomspace(1e-3, 1, 8)), max_centres=3000
    )
    return fitting(
        "KernelLogistic, 32 settings x 5 folds, 5,000 items, 20 classes", model, data, device
    )


def em_batch(device):
    x, y, _, _ = classes(5000, 1000, 30)
    ratings = simulate_ratings(y, accuracy=np.linspace(0.9, 0.4, 50), per_item=3)
    model = CrowdSoftmax(list(np.geomspace(1, 1000, 24)))
    return fitting(
        "CrowdSoftmax, 24 penalties x 5 folds, 5,000 x 1,000, 30 classes, 50 raters",
        model,
        (x, ratings),
        device,
    )


def em_consensus(device):
    rng = np.random.default_rng(0)
    ratings = simulate_ratings(
        rng.integers(20, size=1_000_000), accuracy=rng.uniform(0.4, 0.9, 2000), per_item=5
    )
    return fitting(
        "DawidSkene, 5,000,000 ratings, 20 classes, 100 rounds",
        DawidSkene(tol=0),
        [ratings],
        device,
    )


def network_batch(device):
    data = make_classification(20_000, 128, n_informative=20, n_classes=8, random_state=0)
    return fitting(
        "ParetoEnsemble, 150 networks x 3 folds, 20,000 x 128",
        ParetoEnsemble(max_networks=150),
        data,
        device,
    )


def gp_fit(device):
    return fitting(
        "CrowdGP, 3,000 items, exact", CrowdGP(max_points=3000), grades(3000, 64)[:2], device
    )


def encoder_batch(device):
    rng, voice = np.random.default_rng(0), np.concatenate(vowels(25))
    waves = [torch.from_numpy(voice[:length]) for length in rng.integers(RATE, 6 * RATE, 300)]

    def work(on):
        analysis = feature_set(
            "encoder", FeatureOptions(rate=RATE, encoder=untrained_encoder().name, layer=6)
        )
        return analysis.to(on)([wave.to(on) for wave in waves]).cpu()

    return against_cpu("encoder, wav2vec 2.0 base to layer 6, 300 clips of 1 to 6 s", work, device)


CASES = [
    searches,
    discovery,
    klr_batch,
    em_batch,
    em_consensus,
    network_batch,
    gp_fit,
    encoder_batch,
]
DEVICE_CHECKS = []
