"""The flags of `torchcrowd evolve`."""

from dataclasses import dataclass

from torchcrowd.data.options import AudioOptions, DatasetOptions, LabelOptions
from torchcrowd.errors import InputError
from torchcrowd.evolve.formulas.options import FormulaSearchOptions
from torchcrowd.jobs.schema.common import RunOptions
from torchcrowd.options import option


@dataclass(frozen=True, kw_only=True)
class EvolveConfig(RunOptions, FormulaSearchOptions, LabelOptions, AudioOptions):
    group: str | None = option(None, DatasetOptions.__dataclass_fields__["group"].metadata["help"])
    ignore_columns: list[str] | None = option(None, "Columns that are no group or split, such as [split].")
    skip_missing: bool = option(False, "Leave out labelled calls that have no recording instead of stopping.")
    rate: int | None = option(None, "Sample rate of the formulas, in Hz. Default: the recordings' lowest.")
    holdout: float = option(0.25, "About this share of the calls, in whole groups, is kept for scoring; 0 for none.")
    train_share: float = option(0.1, "Share of the held-out calls on which each scoring tree is trained.")
    repeats: int = option(50, "Scoring trees, each on a new draw of the held-out calls.")

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, low, high in (("holdout", 0, 0.5), ("train_share", 0.001, 0.7), ("repeats", 1, 1000)):
            if not low <= (value := getattr(self, name)) <= high:
                raise InputError(f"--{name} {value} is out of range. Pass a value from {low} to {high}.")
