"""What counts as close in this corpus: thresholds and frame penalties from a sample of its own distances."""

from dataclasses import replace

import numpy as np
from torch.nn.functional import normalize

from torchcrowd.devices import batch_slices
from torchcrowd.dtw.distances import link
from torchcrowd.dtw.options import DiscoveryOptions, Distance
from torchcrowd.dtw.tape import Tape

# The sample falls into groups. The median of a frame's distances to each group's nearest is about its 1% quantile.
GROUPS, GROUP_FRAMES = 33, 64
SAMPLE_FRAMES = GROUPS * GROUP_FRAMES
# Without limits, rare frames would match anything, and a word that makes up much of the corpus nothing.
PENALTY_RANGE = (0.75, 2.2)
# In fewer frames than this, a frame's neighbours are its own repeats, so the penalty fades out.
FULL_PENALTY_FRAMES = 8000
SMALLEST_DISTANCE = 1e-3
# Shares of the median distance. With few distinct sounds, as in birdsong, low quantiles lie among the true matches.
LOWEST_DEFAULTS = (0.18, 0.35)
# Counting each distance this many times keeps a batch in cache.
DISTANCE_COPIES = 50


def penalise_common_frames(tape: Tape, rng: np.random.Generator) -> Tape:
    """Scale a frame's cosine distances by how much nearer its neighbours are than a typical frame's.

    Pauses, hum and open vowels are close to much of the corpus, and would otherwise make the best pairs.
    """
    places, directions = _sample(tape, rng), normalize(tape.frames, dim=1)
    sample, room = directions[places], tape.frames.new_empty(len(tape))
    for batch in batch_slices(len(tape), SAMPLE_FRAMES * sample.element_size() * DISTANCE_COPIES, sample.device):
        nearest = (directions[batch] @ sample.T).unflatten(1, (GROUPS, GROUP_FRAMES)).amax(2)
        room[batch] = (1 - nearest.median(1).values).clamp_min(SMALLEST_DISTANCE)
    penalty = (room[places].median() / room).clamp(*PENALTY_RANGE)
    return replace(tape, penalty=penalty ** min(len(tape) / FULL_PENALTY_FRAMES, 1))


def choose_thresholds(
    tape: Tape, distance: Distance, shortest: int, options: DiscoveryOptions, rng: np.random.Generator
) -> tuple[float, float]:
    """T1 and T2 from the distances between frames too far apart in time to be one sound."""
    down, across = _sample(tape, rng), _sample(tape, rng)
    distances = link(tape.rows(distance)[down] @ tape.columns(distance)[across].T, distance).cpu().numpy()
    apart = distances[np.abs(down[:, None] - across) >= min(shortest, (down.max() - across.min()) // 2)]
    apart.sort()
    *thresholds, median = (float(apart[int(share * len(apart))]) for share in (*options.quantiles, 0.5))
    if options.seed_quantile is None and options.extend_quantile is None:
        thresholds = [max(found, share * median) for found, share in zip(thresholds, LOWEST_DEFAULTS, strict=True)]
    return thresholds[0], thresholds[1]


def _sample(tape: Tape, rng: np.random.Generator) -> np.ndarray:
    """One random frame from each of many equal stretches. Each run of `GROUP_FRAMES` of them spans the tape."""
    frames = np.flatnonzero(~tape.is_wall())
    places = (np.arange(SAMPLE_FRAMES) + rng.random(SAMPLE_FRAMES)) * (len(frames) / SAMPLE_FRAMES)
    return frames[places.astype(np.int64).reshape(GROUP_FRAMES, GROUPS).T.ravel()]
