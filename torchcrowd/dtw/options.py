"""Settings of search and discovery. Free of torch, so that the command line can list them at once."""

import math
from dataclasses import dataclass
from typing import Any, Literal, get_args

from torchcrowd.errors import InputError
from torchcrowd.options import Options, option

Distance = Literal["cosine", "euclidean", "log_dot"]
Steps = Literal["slope", "classic"]
SearchMethod = Literal["subsequence", "window"]
DiscoveryMethod = Literal["local", "two_threshold", "segmental", "locally_normalised"]

DEFAULT_TOP_K = 10
MAX_MATCHES = 200
# The methods ask different things of a threshold: of every frame pair on a path, or of their mean.
DEFAULT_QUANTILES = {
    "local": (0.00025, 0.004),
    "two_threshold": (0.0003, 0.01),
    "segmental": (0.0002, 0.02),
    "locally_normalised": (0.0002, 0.01),
}


def check_choice(name: str, value: object, choices: Any) -> None:
    """Refuse a value that the `Literal` type `choices` does not list."""
    if value not in get_args(choices):
        raise InputError(f"{name} is {value!r}. Use one of: {', '.join(get_args(choices))}.")


@dataclass(frozen=True, kw_only=True)
class WarpOptions(Options):
    distance: Distance | None = option(
        None,
        "Between frames: cosine, euclidean or log_dot. Default: log_dot with --posteriorgram, euclidean for frames of "
        "one value, else cosine.",
    )
    steps: Steps = option("slope", "slope: a match runs at half to twice the speed. classic: at any speed.")

    def check(self) -> None:
        check_choice("steps", self.steps, Steps)
        if self.distance is not None:
            check_choice("distance", self.distance, Distance)


@dataclass(frozen=True, kw_only=True)
class SearchOptions(WarpOptions):
    top_k: int | None = option(
        None,
        f"Hits to keep for each query. Default: {DEFAULT_TOP_K}, and one more for each further example; "
        "or all under --threshold.",
    )
    threshold: float | None = option(None, "Keep only hits whose cost, the mean frame distance, is at most this.")
    method: SearchMethod = option(
        "subsequence", "subsequence: hits of any length. window: full DTW against every window of the query's length."
    )

    def check(self) -> None:
        super().check()
        check_choice("method", self.method, SearchMethod)
        if self.top_k is not None and self.top_k < 1:
            raise InputError(f"top_k is {self.top_k}. Ask for at least one hit.")
        if self.threshold is not None and not self.threshold >= 0:
            raise InputError(f"threshold is {self.threshold}, but no cost is below 0. Raise it.")


@dataclass(frozen=True, kw_only=True)
class DiscoveryOptions(WarpOptions):
    method: DiscoveryMethod = option(
        "local", "How repeats are traced: local, two_threshold, segmental or locally_normalised."
    )
    seed_quantile: float | None = option(
        None, "T1, which a match must get under, as a quantile of the frame distances. Default: the method's own."
    )
    extend_quantile: float | None = option(
        None, "T2, under which a match continues, as a quantile of the frame distances. Default: the method's own."
    )
    seed_threshold: float | None = option(None, "T1 as a distance. Give --extend_threshold with it.")
    extend_threshold: float | None = option(None, "T2 as a distance. Give --seed_threshold with it.")
    min_seconds: float = option(0.3, "The least that both sides of a pair must last.")
    max_seconds: float = option(3.0, "Longer repeats are reported in pieces.")
    matches: int = option(5, "The most pairs that one stretch of audio takes part in.")
    keep_steady: bool = option(False, "Keep pairs of sounds that never change, such as hum or a level whistle.")

    def check(self) -> None:
        super().check()
        check_choice("method", self.method, DiscoveryMethod)
        quantiles = [share for share in (self.seed_quantile, self.extend_quantile) if share is not None]
        if not all(0 < share < 1 for share in quantiles):
            raise InputError("seed_quantile and extend_quantile must lie between 0 and 1.")
        if (self.seed_threshold is None) != (self.extend_threshold is None):
            raise InputError("seed_threshold and extend_threshold go together. Give both, or neither.")
        if quantiles and self.seed_threshold is not None:
            raise InputError("The thresholds are given both as quantiles and as distances. Keep one kind.")
        seed, extend = self.thresholds or self.quantiles
        if not seed <= extend:
            raise InputError(f"T1 ({seed:g}) is above T2 ({extend:g}). Lower the seed's value, or raise the other.")
        if not 0 < 2 * self.min_seconds <= self.max_seconds < math.inf:
            raise InputError("min_seconds must be above 0, and max_seconds at least twice as long.")
        if not 0 < self.matches <= MAX_MATCHES:
            raise InputError(f"matches is {self.matches}. Allow from 1 to {MAX_MATCHES}.")

    @property
    def thresholds(self) -> tuple[float, float] | None:
        """T1 and T2, if they were given as distances."""
        if self.seed_threshold is None or self.extend_threshold is None:
            return None
        return self.seed_threshold, self.extend_threshold

    @property
    def quantiles(self) -> tuple[float, float]:
        seed, extend = DEFAULT_QUANTILES[self.method]
        return self.seed_quantile or seed, self.extend_quantile or extend
