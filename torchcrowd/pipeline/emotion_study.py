"""One fold of the emotion paper's comparison, on one combination of feature sets."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, get_args

import numpy as np

from torchcrowd.data.bundles import load_bundle, save_bundle
from torchcrowd.evolve.ensemble import ParetoEnsemble
from torchcrowd.evolve.options import EvolutionOptions, Fusion, Optimizer, SearchOptions
from torchcrowd.evolve.selector import GeneticSelector
from torchcrowd.evolve.subsets import PCA_VARIANCE
from torchcrowd.models.softmax import CrowdSoftmax
from torchcrowd.pipeline.examples import Examples
from torchcrowd.pipeline.inputs import Inputs
from torchcrowd.pipeline.preparation import principal_axes

SELECTION, NETWORKS = "selection", "networks"

Result = dict[str, Any]
"""One method on one fold: its `table` and `method`, held-out `probabilities`, the `size` (features or networks) that
it kept, and the `inner` accuracy that its search maximised."""


@dataclass(frozen=True, kw_only=True)
class Trial:
    """`held` is a mask of the examples. `folder` takes this trial's checkpoints."""

    examples: Examples
    sets: tuple[str, ...]
    held: np.ndarray
    selectors: list[Optimizer]
    optimizers: list[Optimizer]
    options: SearchOptions
    folder: Path
    device: str
    seed: int

    def configured(self, estimator: Any, optimizer: Optimizer, checkpoint: str) -> Any:
        options = EvolutionOptions(**asdict(self.options), optimizer=optimizer)
        search = estimator.from_options(options, device=self.device, random_state=self.seed)
        return search.set_params(checkpoint=self.folder / f"{checkpoint}.safetensors")


def run_trial(trial: Trial) -> list[Result]:
    finished = trial.folder / "results.safetensors"
    if not finished.exists():
        training = trial.examples[np.flatnonzero(~trial.held)]
        inputs = Inputs.fit(training, trial.sets)
        arguments = trial, training, inputs(training.table), inputs(trial.examples.table[trial.held])
        save_bundle([*_selections(*arguments), *_ensembles(*arguments)], finished)
    return load_bundle(finished)


def _selections(trial: Trial, training: Examples, x: np.ndarray, held_x: np.ndarray) -> Iterator[Result]:
    """Every reduction feeds the same classifier, a softmax with its penalty tuned."""

    def result(method: str, kept: np.ndarray, held_kept: np.ndarray, inner: float = np.nan) -> Result:
        model = CrowdSoftmax(device=trial.device, random_state=trial.seed).fit(kept, training.leading, training.groups)
        return _result(SELECTION, method, model.predict_proba(held_kept), kept.shape[1], inner)

    yield result("all features", x, held_x)
    axes = principal_axes(x, PCA_VARIANCE, None)
    yield result("pca", x @ axes, held_x @ axes)
    for optimizer in trial.selectors:
        selector = trial.configured(GeneticSelector, optimizer, optimizer).fit(x, training.leading, training.groups)
        inner = selector.front_["accuracy"][selector.front_["chosen"]].item()
        yield result(optimizer, selector.transform(x), selector.transform(held_x), inner)


def _ensembles(trial: Trial, training: Examples, x: np.ndarray, held_x: np.ndarray) -> Iterator[Result]:
    """The algorithms share one checkpoint, so only the first of them trains the space of networks."""
    for optimizer in trial.optimizers:
        ensemble = trial.configured(ParetoEnsemble, optimizer, NETWORKS).fit(x, training.leading, training.groups)
        rules = {f"{optimizer}, one network": ensemble}
        if optimizer != "coevolution":
            rules = {f"{optimizer}, {fusion}": ensemble.with_fusion(fusion) for fusion in get_args(Fusion)}
        for method, fused in rules.items():
            yield _result(
                NETWORKS, method, fused.predict_proba(held_x), len(fused.front_), fused.front_["accuracy"].max()
            )


def _result(table: str, method: str, probabilities: np.ndarray, size: int, inner: float) -> Result:
    return {"table": table, "method": method, "probabilities": probabilities, "size": size, "inner": inner}
