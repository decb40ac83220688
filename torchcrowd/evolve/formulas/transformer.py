"""The formula search as a scikit-learn transformer."""

from dataclasses import KW_ONLY, dataclass
from os import PathLike
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from torchcrowd.data.audio import Clip, probe
from torchcrowd.data.ratings import Ratings
from torchcrowd.devices import Device, resolve_device
from torchcrowd.errors import InputError, listing
from torchcrowd.evolve.formulas.meaning import in_words, unit_of
from torchcrowd.evolve.formulas.search import FormulaSearch
from torchcrowd.evolve.options import FormulaSearchOptions
from torchcrowd.features.formulas.formula_set import FormulaSet, Provenance, call_list
from torchcrowd.features.frames import as_clips
from torchcrowd.features.options import HIGHEST_RATE, LOWEST_RATE
from torchcrowd.models.consensus import fit_consensus
from torchcrowd.models.inputs import align_ratings, group_array
from torchcrowd.options import check_range, subset
from torchcrowd.parallel import Progress, no_progress

_DEFAULTS = FormulaSearchOptions()
OPERATIONS_PER_SECOND = 2.5e9  # of one core
MIN_GPU_SAMPLES = 2**21


@dataclass(repr=False, eq=False)
class FormulaEvolver(TransformerMixin, BaseEstimator):
    """Evolves `count` formulas that separate the classes, and turns calls into their values.

    `X` lists the calls: paths, `Clip`s, or mono waveforms of any lengths. Waveforms need their
    `rate`; recordings are resampled to it, and it defaults to their lowest. `y` takes any form that
    `Ratings.coerce` does; ids that name the recordings are joined to them. The other parameters are
    described in `FormulaSearchOptions`. With a `checkpoint` file, an interrupted `fit` goes on from
    its last round.

    After `fit`: `formulas_` is the `FormulaSet`. `scores_` has a row per formula, with its `unit`,
    its `meaning` in words, and its fitness `alone` and `together` with those before it; the search
    maximised these, so they are optimistic. `evaluations_` counts the formulas tried, and
    `cut_short_` names the budget that shortened the search, or is None.
    """

    count: int = _DEFAULTS.count
    _: KW_ONLY
    rate: int | None = None
    rounds: int = _DEFAULTS.rounds
    generations: int = _DEFAULTS.generations
    population: int = _DEFAULTS.population
    max_operators: int = _DEFAULTS.max_operators
    max_cost: float = _DEFAULTS.max_cost
    robust: bool = _DEFAULTS.robust
    calls_per_class: int = _DEFAULTS.calls_per_class
    work_budget: float = _DEFAULTS.work_budget
    time_budget: float | None = _DEFAULTS.time_budget
    checkpoint: str | Path | None = None
    device: Device = "auto"
    random_state: int | None = 0

    def fit(self, X: Any, y: Any, groups: Any = None, *, progress: Progress = no_progress) -> Self:
        """Fitness is tested on calls of other `groups` than those trained on."""
        options = subset(self, FormulaSearchOptions)
        clips, waveforms = _split_input(X)
        ratings = align_ratings(X, y, None, as_classes=True)
        labels = call_types(ratings)
        groups = group_array(groups, ratings)
        rate = self._rate(clips)
        rng = np.random.default_rng(self.random_state)
        rows = _searched_rows(labels, options.calls_per_class, rng)
        if clips:
            signals = call_list([clips[row] for row in rows], rate)
        else:
            signals = [waveforms[row] for row in rows]
        device = resolve_device(self.device, _search_seconds(sum(map(len, signals)), options))
        search = FormulaSearch(
            [signal.to(device, torch.float32) for signal in signals],
            rate,
            np.unique(labels[rows], return_inverse=True)[1],
            None if groups is None else groups[rows],
            options,
            seed=int(rng.integers(2**31)),
        )
        formulas, alone, together = search.run(self.checkpoint, progress)

        self.formulas_ = FormulaSet(tuple(formulas), rate, Provenance.of(clips, groups, waveforms))
        self.scores_ = pd.DataFrame(
            {
                "name": self.formulas_.names,
                "formula": self.formulas_.texts,
                "unit": [unit_of(formula, rate) for formula in formulas],
                "meaning": [in_words(formula, rate) for formula in formulas],
                "alone": alone,
                "together": together,
            }
        )
        self.evaluations_ = search.evaluated
        self.cut_short_ = search.cut_short
        return self

    def transform(self, X: Any) -> np.ndarray:
        """[calls, formulas], best formula first; NaN where a value is undefined."""
        check_is_fitted(self)
        clips, waveforms = _split_input(X)
        if clips:
            return self.formulas_.evaluate(clips, device=self.device).to_numpy()
        return self.formulas_.apply(waveforms, device=self.device)

    def get_feature_names_out(self, input_features: None = None) -> np.ndarray:
        check_is_fitted(self)
        return np.array(self.formulas_.names, dtype=object)

    def _rate(self, clips: list[Clip]) -> int:
        rate = self.rate
        if rate is None:
            if not clips:
                raise InputError("Waveforms need their sample rate. Pass rate= to FormulaEvolver.")
            rate = min(probe(path).rate for path in {clip.path for clip in clips})
        check_range("rate", rate, LOWEST_RATE, HIGHEST_RATE)
        return int(rate)


def call_types(ratings: Ratings) -> np.ndarray:
    """[items]: the raters' consensus as a class position; -1 for an item that nobody rated."""
    if ratings.classes is None:
        raise InputError(
            "Formulas are evolved to separate classes, but the labels are continuous. Set --scale."
        )
    probabilities = fit_consensus(ratings, calibrate=False)[1].probabilities
    assert probabilities is not None
    return np.where(ratings.totals().cpu().numpy() > 0, probabilities.argmax(1), -1)


def _search_seconds(samples: int, options: FormulaSearchOptions) -> float:
    """The time of one CPU core that a GPU would save: none on few samples."""
    formulas = options.rounds * options.generations * options.population
    operations = min(formulas * samples * options.max_cost / 2, 1e9 * options.work_budget)
    return operations / OPERATIONS_PER_SECOND if samples >= MIN_GPU_SAMPLES else 0.0


def _searched_rows(
    labels: np.ndarray, calls_per_class: int, rng: np.random.Generator
) -> np.ndarray:
    members = [
        rng.permutation(np.flatnonzero(labels == label)) for label in range(labels.max() + 1)
    ]
    if sum(len(rows) >= 2 for rows in members) < 2:
        raise InputError(
            "The search needs two classes with at least two calls each. Label more calls."
        )
    return np.sort(np.concatenate([rows[:calls_per_class] for rows in members]))


def _split_input(X: Any) -> tuple[list[Clip], list[Tensor]]:
    """The calls as clips or as waveforms; the other list is empty."""
    calls = [] if isinstance(X, str | PathLike | pd.DataFrame) else list(X)
    are_files = [isinstance(call, Clip | str | PathLike) for call in calls]
    if not calls or any(are_files) != all(are_files):
        raise InputError("X must be a list of calls: either paths and Clips, or waveforms.")
    if all(are_files):
        return as_clips(calls), []
    waveforms = [
        call.detach() if isinstance(call, Tensor) else torch.tensor(np.array(call))
        for call in calls
    ]
    bad = [
        row
        for row, wave in enumerate(waveforms)
        if wave.ndim != 1 or not len(wave) or not wave.isfinite().all()
    ]
    if bad:
        raise InputError(
            f"The waveforms in rows {listing(bad)} of X are empty, not mono or not finite. "
            "Correct them."
        )
    return [], waveforms
