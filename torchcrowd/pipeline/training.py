"""A whole training run: the model on all items, and honest predictions from it and from its baselines."""

from concurrent.futures import Executor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from torchcrowd.data.dataset import Dataset
from torchcrowd.execution import Progress, no_progress
from torchcrowd.pipeline import baselines
from torchcrowd.pipeline.examples import Examples
from torchcrowd.pipeline.learner import Learner
from torchcrowd.pipeline.members import Blend, Predictions
from torchcrowd.pipeline.validation import MOST_REFITTED_FOLDS, cross_validate, reuse_fit, reuses_hyperparameters

MODEL = "model"


@dataclass(frozen=True)
class Training:
    """`held_out` has the predictions of the model and of each baseline, for the items that `fold` holds out.
    `selections` has each fold's genetic selection, by trait.
    """

    blend: Blend
    fold: np.ndarray | None = None
    held_out: dict[str, Predictions] = field(default_factory=dict)
    selections: list[dict[str, np.ndarray]] = field(default_factory=list)
    reused_hyperparameters: bool = False


def train(
    learner: Learner,
    examples: Examples,
    dataset: Dataset,
    fold: np.ndarray | None,
    *,
    leave_one_out: bool = False,
    checkpoints: Path | None = None,
    executor: Executor | None = None,
    progress: Progress = no_progress,
) -> Training:
    progress("Training on all items", 0, 1)
    blend = learner.fit(examples, checkpoints, progress)
    progress("Training on all items", 1, 1)
    if fold is None:
        return Training(blend)
    if reused := leave_one_out and reuses_hyperparameters(learner, fold):
        held = reuse_fit(blend, examples, fold)
    else:
        held = cross_validate(learner, examples, fold, checkpoints=checkpoints, executor=executor, progress=progress)

    progress("Scoring baselines", 0, 1)
    held_out, device, seed = {MODEL: held.predictions}, learner.device, learner.seed
    pooled = fold
    if leave_one_out or fold.max() >= MOST_REFITTED_FOLDS:
        pooled = baselines.balanced_folds(examples, fold, seed)
    if learner.options.model != "majority":
        sets = tuple(dict.fromkeys(name for member in blend.members for name in member.sets))
        held_out[baselines.CONTROL] = baselines.control(examples, pooled, sets, device, seed)
    if dataset.clips is not None and dataset.infos is not None:
        deaf = baselines.circumstances(examples, pooled, dataset.clips, dataset.infos, device, seed)
        held_out[baselines.CIRCUMSTANCES] = deaf
    held_out[baselines.CONSTANT] = baselines.constant(examples, fold)
    progress("Scoring baselines", 1, 1)
    return Training(blend, fold, held_out, held.selections, reused)
