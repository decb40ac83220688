"""What the discovery methods share: their criteria, in frames and distances, and their results."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from torchcrowd.dtw.kernels.rules import Rules
from torchcrowd.dtw.options import DiscoveryMethod
from torchcrowd.dtw.overlaps import rank_in_group

WINDOW_SHARE = 0.8


@dataclass(frozen=True)
class Criteria:
    """`seed` and `extend` are T1 and T2. Both sides of a match last from `shortest` to `longest` frames."""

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
        """A mean distance, moved towards T2 the shorter the match, since short ones are often close by chance."""
        return self.extend - (self.extend - means) * np.sqrt(lengths / self.longest)


@dataclass(frozen=True)
class Matches:
    """`boxes` is [matches, 4]: the start and end on a tape of the earlier side, then of the later one."""

    boxes: np.ndarray
    costs: np.ndarray

    @classmethod
    def join(cls, parts: Iterable[Matches]) -> Matches:
        listed = [cls(np.zeros((0, 4), np.int64), np.zeros(0, np.float32)), *parts]
        return cls(np.concatenate([part.boxes for part in listed]), np.concatenate([part.costs for part in listed]))

    def __getitem__(self, which: np.ndarray | slice) -> Matches:
        return Matches(self.boxes[which], self.costs[which])

    def moved(self, down: int, across: int) -> Matches:
        return Matches(self.boxes + np.array([down, down, across, across]), self.costs)

    def rationed(self, criteria: Criteria) -> Matches:
        """The cheapest few of those that start in each stretch, so that their number grows linearly."""
        stretch = self.boxes[:, 0] // (criteria.window // 2)
        order = np.lexsort((self.costs, stretch))
        return self[order[rank_in_group(stretch[order]) < criteria.candidates]]
