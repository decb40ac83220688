"""The flags of `emotion_tables`."""

from dataclasses import dataclass

from torchcrowd.data.options import DatasetOptions
from torchcrowd.evolve.options import Optimizer, SearchOptions
from torchcrowd.features.options import FeatureOptions
from torchcrowd.jobs.schema.common import RunOptions
from torchcrowd.options import option


@dataclass(frozen=True, kw_only=True)
class EmotionTablesConfig(DatasetOptions, FeatureOptions, SearchOptions, RunOptions):
    folds: int = option(5, "Outer folds. Every search runs inside each.")
    selectors: list[Optimizer] = option(["coevolution", "spea"], "Genetic algorithms that select features.")
    optimizers: list[Optimizer] = option(
        ["coevolution", "spea", "nsga2", "vega", "selfcomoga"], "Genetic algorithms that search networks."
    )
