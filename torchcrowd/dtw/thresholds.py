"""What counts as close in this corpus: thresholds and frame penalties from a sample of its own distances."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from torchcrowd.devices import batch_slices
from torchcrowd.dtw.distances import frame_distances, link
from torchcrowd.dtw.options import DiscoveryOptions, Distance
from torchcrowd.dtw.tape import Tape

SAMPLE_FRAMES = 1000
NEAREST_SHARE = 0.02
# Shares of the median distance. With few distinct sounds, as in birdsong, low quantiles lie among the true matches.
LOWEST_DEFAULTS = (0.2, 0.35)
# Counting each distance this many times keeps a batch in cache.
DISTANCE_COPIES = 50


def penalise_common_frames(tape: Tape, rng: np.random.Generator) -> Tape:
    """Add to a frame's cosine distances half of how much nearer its neighbours are than a typical frame's.

    Pauses, hum and open vowels are close to much of the corpus, and would otherwise make the best pairs.
    """
    sample = tape.frames[_sample(tape, rng)]
    count = max(round(NEAREST_SHARE * len(sample)), 1)
    nearness = tape.frames.new_empty(len(tape))
    for batch in batch_slices(len(tape), len(sample) * sample.element_size() * DISTANCE_COPIES, sample.device):
        distances = frame_distances(tape.frames[batch], sample)
        # The nearest of each of `count` random groups stand in for the nearest `count`, and need no sorting.
        nearness[batch] = -distances[:, : len(sample) // count * count].unflatten(1, (count, -1)).amin(2).mean(1)
    return replace(tape, penalty=(nearness - nearness[_sample(tape, rng)].median()) / 2)


def choose_thresholds(
    tape: Tape, distance: Distance, shortest: int, options: DiscoveryOptions, rng: np.random.Generator
) -> tuple[float, float]:
    """T1 and T2 from the distances between frames too far apart in time to be one sound."""
    down, across = _sample(tape, rng), _sample(tape, rng)
    distances = link(tape.rows(distance)[down] @ tape.columns(distance)[across].T, distance)
    apart = distances[(down[:, None] - across).abs() >= min(shortest, (down.max() - across.min()) // 2)]
    *thresholds, median = np.quantile(apart.cpu().numpy(), [*options.quantiles, 0.5]).tolist()
    if options.seed_quantile is None and options.extend_quantile is None:
        thresholds = [max(found, share * median) for found, share in zip(thresholds, LOWEST_DEFAULTS, strict=True)]
    return thresholds[0], thresholds[1]


def _sample(tape: Tape, rng: np.random.Generator) -> Tensor:
    return torch.as_tensor(rng.choice(np.flatnonzero(~tape.is_wall()), SAMPLE_FRAMES), device=tape.frames.device)
