"""Between the flags of the searches and the parameters of their estimators."""

from dataclasses import asdict, fields
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator

from torchcrowd.errors import InputError, listing
from torchcrowd.evolve.options import EvolutionOptions
from torchcrowd.options import subset

# Seldom changed, so the estimators take them as one dictionary.
OPERATORS = ("crossover", "mutation", "archive_size", "adaptation_interval", "island_penalty", "island_floor")


class EvolvedEstimator(BaseEstimator):
    """An estimator whose parameters are named after `EvolutionOptions`, but for those in `operators`."""

    operators: dict[str, float] | None
    random_state: int | None

    @classmethod
    def from_options(cls, options: EvolutionOptions, *, device: str = "auto", random_state: int | None = 0) -> Self:
        values, estimator = asdict(subset(options, EvolutionOptions)), cls()
        own = {name: values[name] for name in estimator.get_params().keys() & values.keys()}
        operators = {name: values[name] for name in OPERATORS}
        return estimator.set_params(**own, operators=operators, device=str(device), random_state=random_state)

    def _checked_options(self) -> EvolutionOptions:
        operators: dict[str, Any] = self.operators or {}
        if unknown := operators.keys() - set(OPERATORS):
            raise InputError(f"`operators` has no setting {listing(sorted(unknown))}. Use {listing(OPERATORS)}.")
        names = self.get_params().keys() & {entry.name for entry in fields(EvolutionOptions)}
        options = EvolutionOptions(**{name: getattr(self, name) for name in names}, **operators)
        options.check_evolution()
        return options

    def _seed(self) -> int:
        return int(np.random.default_rng(self.random_state).integers(2**31))
