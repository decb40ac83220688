"""The flags of `aggregate`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from torchcrowd.data.options import LabelOptions
from torchcrowd.jobs.schema.common import RunOptions
from torchcrowd.options import option

Model = Literal["auto", "majority", "one_coin", "dawid_skene", "shrunk", "glad", "mace", "ordinal", "gaussian"]


@dataclass(frozen=True, kw_only=True)
class AggregateConfig(RunOptions, LabelOptions):
    model: Model = option("auto", "The rater model. auto is shrunk, ordinal or gaussian, by the scale.")
    gold: Path | None = option(None, "Known answers (`item,label`) that only score the consensus.")
    anchors: Path | None = option(None, "Known answers (`item,label`) that stay fixed and steer the fit.")
    fitted: Path | None = option(None, "An earlier aggregate run, whose raters judge these ratings without refitting.")
    calibrate: bool = option(True, "Lower the confidence as far as the raters' errors are correlated.")
    max_iter: int = option(100, "The most rounds of EM.")
    tol: float = option(1e-5, "EM stops when the beliefs move by less than this in a round; 0 runs every round.")
    higher_is_better: bool = option(False, "High grades are praise, not severity: swaps `harsh` and `lenient`.")
