"""Settings of search and discovery.

Free of torch, so that the command line can list them at once.
"""

import math
from typing import Literal

from torchcrowd.errors import InputError
from torchcrowd.options import POSITIVE, Needs, Options, option

Distance = Literal["cosine", "euclidean", "log_dot"]
Steps = Literal["slope", "classic"]
SearchMethod = Literal["subsequence", "window"]
DiscoveryMethod = Literal["local", "two_threshold", "segmental", "locally_normalised"]

DEFAULT_TOP_K, DEFAULT_PER_GROUP = 10, 3
ENCODER_FEEDBACK = 3
MAX_MATCHES = 200
WHITENED_DIMS = 128
# The methods ask different things of a threshold: of every frame pair on a path, or of their mean.
DEFAULT_QUANTILES = {
    "local": (0.00025, 0.004),
    "two_threshold": (0.0003, 0.01),
    "segmental": (0.0002, 0.02),
    "locally_normalised": (0.0002, 0.01),
}


class PreprocessOptions(Options):
    """A step left at None is taken, except on a corpus's posteriorgrams or ready-made frames."""

    skip_pauses: bool = option(
        True, "Leave pauses out of the statistics and of discovery, and trim query files."
    )
    normalise: bool | None = option(
        None, "Subtract the mean of the nearby speech, and scale. Default: for audio."
    )
    normalise_seconds: float = option(
        6.0, "How much speech that sliding mean covers.", within=POSITIVE
    )
    project: bool | None = option(
        None,
        "Learn a projection from the corpus's own repeats. Default: as --normalise, but not to "
        "search with --encoder.",
    )
    merge_frames: bool | None = option(
        None, "Average neighbouring frames, to about 50 a second. Default: for audio."
    )

    def unmet_needs(self) -> Needs:
        if not self.normalises:
            yield "normalise_seconds", "--normalise true"

    @property
    def normalises(self) -> bool:
        return self.normalise is not False

    def whitens(self, width: int) -> bool:
        return width > WHITENED_DIMS and self.normalises

    @property
    def projects(self) -> bool:
        return self.normalises if self.project is None else self.project

    @property
    def merges(self) -> bool:
        return self.merge_frames is not False


class WarpOptions(Options):
    distance: Distance | None = option(
        None,
        "Between frames: cosine, euclidean or log_dot. Default: log_dot with --posteriorgram, "
        "euclidean for frames of one value, else cosine.",
    )
    steps: Steps = option(
        "slope", "slope: a match runs at half to twice the speed. classic: at any speed."
    )


class SearchOptions(WarpOptions):
    top_k: int | None = option(
        None,
        "Hits to keep for each query. Its examples count among them, until it has verdicts. "
        f"Default: {DEFAULT_TOP_K}, and one more for each further example; {DEFAULT_PER_GROUP} "
        "with --per; or all under --threshold.",
        within=(1, math.inf),
    )
    threshold: float | None = option(
        None,
        "Keep only hits whose cost, the mean frame distance, is at most this.",
        within=(0, math.inf),
    )
    method: SearchMethod = option(
        "subsequence",
        "subsequence: hits of any length. window: full DTW against every window of the query's "
        "length.",
    )
    feedback: int | None = option(
        None,
        "Search again, with each example averaged with this many of its best hits. Default: "
        f"{ENCODER_FEEDBACK} with --encoder, else 0. A query that has verdicts learns from those "
        "instead.",
        within=(0, 100),
    )


class DiscoveryOptions(WarpOptions):
    method: DiscoveryMethod = option(
        "local", "How repeats are traced: local, two_threshold, segmental or locally_normalised."
    )
    seed_quantile: float | None = option(
        None,
        "T1, which a match must get under, as a quantile of the frame distances. Default: the "
        "method's own.",
    )
    extend_quantile: float | None = option(
        None,
        "T2, under which a match continues, as a quantile of the frame distances. Default: the "
        "method's own.",
    )
    seed_threshold: float | None = option(
        None, "T1 as a distance. Give --extend_threshold with it."
    )
    extend_threshold: float | None = option(
        None, "T2 as a distance. Give --seed_threshold with it."
    )
    min_seconds: float = option(0.3, "The least that both sides of a pair must last.")
    max_seconds: float = option(3.0, "Longer repeats are reported in pieces.")
    matches: int = option(
        5, "The most pairs that one stretch of audio takes part in.", within=(1, MAX_MATCHES)
    )
    keep_steady: bool = option(
        False, "Keep pairs of sounds that never change, such as hum or a level whistle."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        quantiles = [
            share for share in (self.seed_quantile, self.extend_quantile) if share is not None
        ]
        if not all(0 < share < 1 for share in quantiles):
            raise InputError("seed_quantile and extend_quantile must lie between 0 and 1.")
        if (self.seed_threshold is None) != (self.extend_threshold is None):
            raise InputError(
                "seed_threshold and extend_threshold go together. Give both, or neither."
            )
        if quantiles and self.seed_threshold is not None:
            raise InputError(
                "The thresholds are given both as quantiles and as distances. Keep one kind."
            )
        seed, extend = self.thresholds or self.quantiles
        if not seed <= extend:
            raise InputError(
                f"T1 ({seed:g}) is above T2 ({extend:g}). Lower the seed's value, or raise the "
                "other."
            )
        if not 0 < 2 * self.min_seconds <= self.max_seconds < math.inf:
            raise InputError("min_seconds must be above 0, and max_seconds at least twice as long.")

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
