"""What counts as a match in discovery: thresholds from the corpus's own distances, the criteria,
and the results.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
from torch.nn.functional import normalize

from torchcrowd.devices import batch_slices
from torchcrowd.dtw.kernels.reference import Rules
from torchcrowd.dtw.options import DiscoveryMethod, DiscoveryOptions, Distance
from torchcrowd.dtw.overlaps import rank_in_group
from torchcrowd.dtw.packed import Tape, link

WINDOW_SHARE = 0.8

# The sample falls into groups. The median of a frame's distances to each group's nearest is about
# its 1% quantile.
GROUPS, GROUP_FRAMES = 33, 64
SAMPLE_FRAMES = GROUPS * GROUP_FRAMES
# Without limits, rare frames would match anything, and a word that makes up much of the corpus
# nothing.
PENALTY_RANGE = (0.75, 2.2)
# In fewer frames than this, a frame's neighbours are its own repeats, so the penalty fades out.
FULL_PENALTY_FRAMES = 8000
SMALLEST_DISTANCE = 1e-3
# Shares of the median distance. With few distinct sounds, as in birdsong, low quantiles lie among
# the true matches.
LOWEST_DEFAULTS = (0.18, 0.35)
# Counting each distance this many times keeps a batch in cache.
DISTANCE_COPIES = 50


@dataclass(frozen=True)
class Criteria:
    """`seed` and `extend` are T1 and T2. Both sides of a match last from `shortest` to `longest`
    frames.
    """

    method: DiscoveryMethod
    rules: Rules
    seed: float
    extend: float
    shortest: int
    longest: int
    cap: int

    @property
    def window(self) -> int:
        """The length of a seed, and of the stretch of audio by which candidates are rationed."""
        return max(2, round(WINDOW_SHARE * self.shortest))

    @property
    def candidates(self) -> int:
        """How many are kept for each stretch. Not all of them become matches."""
        return 2 * self.cap

    def cost(self, means: np.ndarray, lengths: np.ndarray | int) -> np.ndarray:
        """A mean distance, moved towards T2 the shorter the match, since short ones are often close
        by chance.
        """
        return self.extend - (self.extend - means) * np.sqrt(lengths / self.longest)


@dataclass(frozen=True)
class Matches:
    """`boxes` is [matches, 4]: the start and end on a tape of the earlier side, then of the later
    one.
    """

    boxes: np.ndarray
    costs: np.ndarray

    @classmethod
    def join(cls, parts: Iterable[Matches]) -> Matches:
        listed = [cls(np.zeros((0, 4), np.int64), np.zeros(0, np.float32)), *parts]
        return cls(
            np.concatenate([part.boxes for part in listed]),
            np.concatenate([part.costs for part in listed]),
        )

    def __getitem__(self, which: np.ndarray | slice) -> Matches:
        return Matches(self.boxes[which], self.costs[which])

    def moved(self, down: int, across: int) -> Matches:
        return Matches(self.boxes + np.array([down, down, across, across]), self.costs)

    def across(self, down: np.ndarray, across: np.ndarray) -> np.ndarray:
        """Which join two speakers, given the speaker of each row and of each column."""
        return down[self.boxes[:, 1] - 1] != across[self.boxes[:, 3] - 1]

    def rationed(self, criteria: Criteria, across: np.ndarray) -> Matches:
        """The cheapest few that start in each stretch, so that their number grows linearly.

        Those `across` speakers have a ration of their own, since they are seldom the cheapest.
        """
        stretch = 2 * (self.boxes[:, 0] // (criteria.window // 2)) + across
        order = np.lexsort((self.costs, stretch))
        return self[order[rank_in_group(stretch[order]) < criteria.candidates]]


def penalise_common_frames(tape: Tape, rng: np.random.Generator) -> Tape:
    """Scale a frame's cosine distances by how much nearer its neighbours are than a typical
    frame's.

    Pauses, hum and open vowels are close to much of the corpus, and would otherwise make the best
    pairs.
    """
    places = _sample(tape, rng)
    directions = normalize(tape.frames, dim=1)
    sample = directions[places]
    room = tape.frames.new_empty(len(tape))
    for batch in batch_slices(
        len(tape), SAMPLE_FRAMES * sample.element_size() * DISTANCE_COPIES, sample.device
    ):
        nearest = (directions[batch] @ sample.T).unflatten(1, (GROUPS, GROUP_FRAMES)).amax(2)
        room[batch] = (1 - nearest.median(1).values).clamp_min(SMALLEST_DISTANCE)
    penalty = (room[places].median() / room).clamp(*PENALTY_RANGE)
    return replace(tape, penalty=penalty ** min(len(tape) / FULL_PENALTY_FRAMES, 1))


def choose_thresholds(
    tape: Tape,
    distance: Distance,
    shortest: int,
    options: DiscoveryOptions,
    rng: np.random.Generator,
) -> tuple[float, float]:
    """T1 and T2 from the distances between frames too far apart in time to be one sound."""
    down, across = _sample(tape, rng), _sample(tape, rng)
    distances = (
        link(tape.rows(distance)[down] @ tape.columns(distance)[across].T, distance).cpu().numpy()
    )
    apart = distances[
        np.abs(down[:, None] - across) >= min(shortest, (down.max() - across.min()) // 2)
    ]
    apart.sort()
    *thresholds, median = (
        float(apart[int(share * len(apart))]) for share in (*options.quantiles, 0.5)
    )
    if options.seed_quantile is None and options.extend_quantile is None:
        thresholds = [
            max(found, share * median)
            for found, share in zip(thresholds, LOWEST_DEFAULTS, strict=True)
        ]
    return thresholds[0], thresholds[1]


def _sample(tape: Tape, rng: np.random.Generator) -> np.ndarray:
    """One random frame from each of many equal stretches.

    Each run of `GROUP_FRAMES` of them spans the tape.
    """
    frames = np.flatnonzero(~tape.is_wall())
    places = (np.arange(SAMPLE_FRAMES) + rng.random(SAMPLE_FRAMES)) * (len(frames) / SAMPLE_FRAMES)
    return frames[places.astype(np.int64).reshape(GROUP_FRAMES, GROUPS).T.ravel()]
