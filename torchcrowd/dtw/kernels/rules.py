"""What a warping path may do, in the form that every kernel takes."""

from dataclasses import dataclass
from typing import get_args

from torchcrowd.dtw.options import Distance, Steps

COSINE, EUCLIDEAN, LOG_DOT = range(3)


@dataclass(frozen=True)
class Rules:
    """By default a path runs from corner to corner. `end_costs` reads only the distance and the steps.

    `free_start` and `free_end` let it begin and end in any column, and `any_row` in any row too. `reward` is taken
    off every distance, so that with all three the cheapest path is the best local alignment.
    """

    distance: Distance
    steps: Steps
    free_start: bool = False
    free_end: bool = False
    any_row: bool = False
    reward: float = 0.0

    @property
    def classic(self) -> bool:
        return self.steps == "classic"

    @property
    def link(self) -> int:
        """The distance as a number, for compiled code."""
        return get_args(Distance).index(self.distance)

    def reach(self, rows: int) -> int:
        """How many columns a match of `rows` frames may span. Classic steps set no limit, so this one is ours."""
        return rows * (4 if self.classic else 2)

    def longest_path(self, rows: int, columns: int) -> int:
        return rows + columns - 1 if self.classic else rows
