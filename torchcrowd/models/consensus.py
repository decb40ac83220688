"""The consensus of ratings without features: choosing a model, fitting it, and applying it to other ratings."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torchcrowd.data.ratings import Ratings, Scale
from torchcrowd.devices import Device, keep_freed_memory, resolve_device
from torchcrowd.errors import InputError, listing
from torchcrowd.evaluation.prediction import Prediction
from torchcrowd.execution import Progress, no_progress
from torchcrowd.models.latent import Fitting, Latent, LatentClass, LatentNumber, PlainMean
from torchcrowd.raters.audit import Audit, audit_raters
from torchcrowd.raters.choose import RATER_MODELS, build_raters, default_name
from torchcrowd.raters.confusion import PlainConfusion
from torchcrowd.raters.ordinal import OrdinalRaters
from torchcrowd.raters.retests import discount_retests, retest_correlation
from torchcrowd.raters.verdicts import HARSH, INFORMATIVE, LENIENT

GAUSSIAN, MAJORITY, ORDINAL = "gaussian", "majority", "ordinal"
MODELS = ("auto", *RATER_MODELS, GAUSSIAN)
# Items x classes. EM holds about five arrays of this size.
MAX_POSTERIOR_CELLS = 100_000_000


@dataclass(frozen=True)
class Consensus:
    """A fitted model, with the rater ids and classes that let it judge other ratings.

    `latent` holds one rater more than `annotators`. That one has no ratings, so it keeps the prior, and stands in for
    raters never seen. `retest_correlation` has an entry for each of those. With `median`, the label on an ordinal scale
    is the belief's median, and otherwise its likeliest grade.
    """

    model: str
    latent: Latent
    annotators: pd.Index
    classes: pd.Index | None
    scale: Scale
    retest_correlation: np.ndarray
    median: bool = True

    @torch.no_grad()
    def predict(self, ratings: Ratings, anchors: Tensor | None = None) -> Prediction:
        """The belief about each item. Raters and classes are matched by name; `anchors` are in the fitted coding."""
        return self.latent.predict(self.recode(ratings), anchors)

    @torch.no_grad()
    def audit(self, ratings: Ratings, belief: Prediction, *, seed: int = 0, higher_is_better: bool = False) -> Audit:
        """`audit_raters` against this model's `belief`. Ordinal raters also show where they cut between grades."""
        anchors = None
        if belief.expected is not None and self.model != MAJORITY:  # a rater model is certain only of its anchors
            anchors = np.where(belief.sd == 0, belief.expected, np.nan)
        audit = audit_raters(
            ratings,
            probabilities=belief.probabilities,
            expected=belief.expected,
            sd=belief.sd,
            anchors=anchors,
            labels=None if belief.probabilities is None else belief.labels(self.median),
            seed=seed,
            higher_is_better=higher_is_better,
        )
        raters = getattr(self.latent, "raters", None)
        if not isinstance(raters, OrdinalRaters) or self.classes is None or ratings.anonymous:
            return audit
        cuts = raters.cut_points[0].cpu().numpy()[self.annotators.get_indexer(ratings.annotators)]
        table = pd.DataFrame(cuts, columns=[f"cut_{grade}" for grade in self.classes[1:]])
        # Cut points mean nothing unless the answers rise with the truth.
        table = table.where(audit.annotators["verdict"].isin([INFORMATIVE, HARSH, LENIENT]), axis=0)
        return replace(audit, annotators=audit.annotators.join(table))

    def recode(self, ratings: Ratings) -> Ratings:
        """The same ratings with this model's classes, scale and worth of retests, and `latent`'s rater numbers."""
        ratings = discount_retests(ratings, self.retest_correlation[self.annotators.get_indexer(ratings.annotators)])
        ratings, stranger = self.with_classes(ratings), len(self.annotators)
        if not ratings.annotators.equals(self.annotators):
            positions = torch.tensor(self.annotators.get_indexer(ratings.annotators), device=ratings.device)
            ratings = replace(ratings, annotator=positions.where(positions >= 0, stranger)[ratings.annotator])
        return replace(ratings, annotators=pd.RangeIndex(stranger + 1))

    def with_classes(self, ratings: Ratings) -> Ratings:
        """The same ratings with this model's classes and scale."""
        if (ratings.classes is None) != (self.classes is None):
            raise InputError(f"The model was fitted on a {self.scale} scale, not a {ratings.scale} one. Set the scale.")
        if self.classes is not None and ratings.classes is not None and not ratings.classes.equals(self.classes):
            value = torch.tensor(self.classes.get_indexer(ratings.classes), device=ratings.device)[ratings.value]
            if len(unknown := ratings.classes[ratings.value[value < 0].unique().cpu().numpy()]):
                raise InputError(
                    f"The labels {listing(unknown)} are not among the fitted classes ({listing(self.classes)}). "
                    "Correct them, or fit again."
                )
            ratings = replace(ratings, value=value)
        return replace(ratings, classes=self.classes, scale=self.scale)

    def export_state(self) -> dict[str, Any]:
        """A tree for `data.bundles`."""
        return {
            "model": self.model,
            "weights": dict(self.latent.state_dict()),
            "annotators": self.annotators.tolist(),
            "classes": None if self.classes is None else self.classes.tolist(),
            "scale": self.scale,
            "retest_correlation": self.retest_correlation.tolist(),
            "median": self.median,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any], device: torch.device) -> Consensus:
        annotators = pd.Index(state["annotators"])
        classes = None if state["classes"] is None else pd.Index(state["classes"])
        latent = _new_latent(state["model"], annotators, classes)
        if isinstance(latent, LatentClass):
            latent.case_mix = state["weights"].get("case_mix")
        latent.load_state_dict(state["weights"])
        # Format 1 took retests as independent, and the likeliest grade as the label.
        correlation = np.array(state.get("retest_correlation", [0.0] * (len(annotators) + 1)))
        median = state.get("median", False)
        return cls(state["model"], latent.to(device), annotators, classes, state["scale"], correlation, median)


@torch.no_grad()
def fit_consensus(
    ratings: Ratings,
    model: str = "auto",
    *,
    anchors: Tensor | None = None,
    max_iter: int = 100,
    tol: float = 1e-5,
    calibrate: bool = True,
    progress: Progress = no_progress,
) -> tuple[Consensus, Prediction]:
    """The fitted model, and its belief about these items. `anchors` is [items]: class positions or values, else NaN."""
    if max_iter < 1 or tol < 0:
        raise InputError(f"max_iter must be at least 1 and tol at least 0, not {max_iter} and {tol}.")
    if (
        model == "auto"
        and ratings.classes is None
        and anchors is None
        and discount_retests(ratings).totals().max() < 1.5
    ):
        model = MAJORITY  # nothing tells a rater's noise from the spread of their items
    model, scale = resolve_model(model, ratings)
    if len(ratings) * ratings.class_count > MAX_POSTERIOR_CELLS:
        raise InputError(
            f"{len(ratings):,} items x {ratings.class_count:,} classes is past the limit of {MAX_POSTERIOR_CELLS:,} "
            "probabilities. Split the items, or --merge classes."
        )
    keep_freed_memory()
    latent = _new_latent(model, ratings.annotators, ratings.classes).to(ratings.device)
    correlation = np.append(retest_correlation(ratings), 1.0)
    if model == PlainConfusion.name:  # Dawid and Skene take repeats as independent
        correlation[:] = 0
    consensus = Consensus(model, latent, ratings.annotators, ratings.classes, scale, correlation)
    ratings = consensus.recode(ratings)
    latent.fit(ratings, anchors, Fitting(max_iter, tol, calibrate, progress))
    return consensus, latent.predict(ratings, anchors)


def consensus_device(device: Device, ratings: Ratings) -> torch.device:
    """Where to fit. The work grows with the ratings and the classes."""
    return resolve_device(device, len(ratings.item) * max(ratings.class_count, 1) / 1e7)


def resolve_model(model: str, ratings: Ratings) -> tuple[str, Scale]:
    """The model that `auto` stands for, and its scale: asking for an ordered model puts numeric classes in order."""
    if model not in MODELS:
        raise InputError(f"There is no model {model}. Choose from {listing(MODELS)}.")
    scale, raters = ratings.scale, len(ratings.annotators)
    if ratings.classes is None:
        if model not in ("auto", GAUSSIAN, MAJORITY):
            raise InputError(f"--model {model} needs classes, but the scale is continuous. Use gaussian or majority.")
        return (GAUSSIAN if raters > 1 else MAJORITY) if model == "auto" else model, scale
    if model == "auto" or ratings.class_count == 1:
        return default_name(raters, ratings.class_count, scale), scale
    if ratings.anonymous and model != MAJORITY:
        raise InputError(f"--model {model} learns about raters, but these labels name none. Use auto or majority.")
    if model in (ORDINAL, GAUSSIAN) and scale == "nominal":
        if not (pd.api.types.is_numeric_dtype(ratings.classes) and ratings.classes.is_monotonic_increasing):
            raise InputError(f"--model {model} needs ordered grades. Pass --scale ordinal, and the order in --classes.")
        scale = "ordinal"
    return model, scale


def _new_latent(model: str, annotators: pd.Index, classes: pd.Index | None) -> Latent:
    if model == GAUSSIAN:
        return LatentNumber(len(annotators) + 1)
    return PlainMean() if classes is None else LatentClass(build_raters(model, len(annotators) + 1, len(classes)))
