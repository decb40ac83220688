"""Kernel launches and host waits on the simulated GPU, so that a loop of tiny kernels shows without
a card.

A launch costs a host about 7 µs and a wait 20 µs or more, whatever the card. Each limit is about
1.5 times the count.
"""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from simulated_gpu import GPU, simulated_gpu

from benchmarks.features import RATE, untrained_encoder, vowels
from benchmarks.harness import LIMIT, Measurement
from benchmarks.models import classes
from benchmarks.search import noise, repeated_words
from torchcrowd import CrowdSoftmax, DawidSkene, discover, dtw, search, simulate_ratings
from torchcrowd.dtw.kernels import cpu, dispatch
from torchcrowd.features.options import FeatureOptions
from torchcrowd.features.sets import feature_set


def one_kernel(queries, lengths, columns, rules):
    """Stands for the Triton kernel, by as many launches as prepare and run it."""
    with torch._C.DisableTorchFunction():
        costs = cpu.end_costs(queries, lengths, columns, rules)
    on_card = columns.new_empty(costs.shape)
    for _ in range(10):
        on_card.copy_(costs)
    return on_card


def counted(name, work, *, launches, waits):
    with (
        simulated_gpu() as gpu,
        mock.patch.object(dispatch, "reference", SimpleNamespace(end_costs=one_kernel)),
    ):
        work()
    yield Measurement(name, gpu.launches, launches, LIMIT, "launches")
    yield Measurement(name, gpu.waits, waits, LIMIT, "waits")


def alignment(_):
    def work():
        dtw.align(*(torch.tensor(frames, device=GPU) for frames in noise([500, 500])))

    return counted("dtw.align, 500 x 500", work, launches=20, waits=10)


def one_query(_):
    queries, recordings = noise([50]), noise([360] * 20, seed=1)
    return counted(
        "search, one query, 7,200 frames",
        lambda: search(queries, recordings, device=GPU),
        launches=100,
        waits=20,
    )


def discovery(_):
    return counted(
        "discover, 24,000 frames",
        lambda: discover(repeated_words(), device=GPU),
        launches=300,
        waits=20,
    )


def small_fits(_):
    """These are loops of tiny kernels on any card, so `auto` must keep them off it."""
    x, y, _, _ = classes(150, 8, 3)
    ratings = simulate_ratings(y, accuracy=[0.9, 0.7, 0.5])
    grades = simulate_ratings(np.arange(290) % 4, noise=[0.5] * 4, classes=range(4))
    yield from counted(
        "CrowdSoftmax, auto, 150 x 8", lambda: CrowdSoftmax().fit(x, ratings), launches=0, waits=0
    )
    yield from counted(
        "DawidSkene, auto, 290 x 4", lambda: DawidSkene().fit(grades), launches=0, waits=0
    )


def feature_sets(_):
    voice = np.concatenate(vowels(12))

    def measure(name, clips, **options):
        analysis = feature_set(name, FeatureOptions(rate=RATE, **options)).to(GPU)
        sizes = list(range(8000, 8000 + 37 * clips, 37))
        analysis(torch.tensor(np.resize(voice, sum(sizes)), device=GPU).split(sizes))

    for name, launches, waits in ("mfcc", 300, 30), ("voice", 600, 60), ("emobase", 1500, 60):
        yield from counted(
            f"{name}, 100 clips",
            lambda name=name: measure(name, 100),
            launches=launches,
            waits=waits,
        )
    encoder = untrained_encoder().name
    work = lambda: measure("encoder", 40, encoder=encoder)  # noqa: E731
    yield from counted("encoder, 40 clips of different lengths", work, launches=1000, waits=200)


CASES = [alignment, one_query, discovery, small_fits, feature_sets]
DEVICE_CHECKS = []
