"""The estimator for ratings without features."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from torchcrowd.data.ratings import Ratings, Scale
from torchcrowd.devices import Device
from torchcrowd.errors import InputError, listing
from torchcrowd.evaluation.prediction import Prediction
from torchcrowd.models.consensus import consensus_device, fit_consensus
from torchcrowd.raters.audit import Audit


class DawidSkene(BaseEstimator):
    """The consensus of raters who disagree, each weighted by what EM learns of them.

    `model` is `auto`, `majority`, `one_coin`, `dawid_skene` (no prior), `shrunk`, `glad`, `mace`, `ordinal` or
    `gaussian`. `auto` goes by the scale: shrunk confusion matrices, ordinal raters or Gaussian ones. EM stops when the
    beliefs move by less than `tol` a round; `tol=0` runs all `max_iter` rounds. `calibrate` lowers the confidence in
    a class as far as the raters' errors are correlated, and changes no label. `scale` is that of ratings given as an
    array or a frame. The fit is deterministic: `random_state` seeds only the audit's bootstrap.

    After `fit`: `consensus_` has the columns of consensus.csv, `belief_` holds the same as arrays, and `model_` is the
    fitted `Consensus`.
    """

    def __init__(
        self,
        model: str = "auto",
        *,
        max_iter: int = 100,
        tol: float = 1e-5,
        calibrate: bool = True,
        scale: Scale | None = None,
        device: Device = "auto",
        random_state: int = 0,
    ) -> None:
        self.model = model
        self.max_iter = max_iter
        self.tol = tol
        self.calibrate = calibrate
        self.scale = scale
        self.device = device
        self.random_state = random_state

    def fit(self, ratings: Any, y: None = None, *, anchors: Mapping | pd.Series | None = None) -> Self:
        """`ratings` is `Ratings`, a long frame (`item`, `annotator`, `label`), or an items x raters array with NaN for
        "not rated". `anchors` maps item ids to known answers, which stay fixed and steer the rest.
        """
        if y is not None:
            raise InputError("DawidSkene learns from the ratings alone. Pass known answers as anchors={item: label}.")
        ratings = _as_ratings(ratings, self.scale)
        ratings = ratings.to(consensus_device(self.device, ratings))
        self.model_, self.belief_ = fit_consensus(
            ratings,
            self.model,
            anchors=None if anchors is None else _anchor_codes(anchors, ratings),
            max_iter=self.max_iter,
            tol=self.tol,
            calibrate=self.calibrate,
        )
        self.ratings_ = self.model_.with_classes(ratings)
        self.classes_ = None if ratings.classes is None else ratings.classes.to_numpy()
        self.consensus_ = self.belief_.to_frame(ratings.items, ratings.classes)
        return self

    def fit_predict(self, ratings: Any, y: None = None, *, anchors: Mapping | pd.Series | None = None) -> np.ndarray:
        return self.fit(ratings, y, anchors=anchors).consensus_["label"].to_numpy()

    def aggregate(self, ratings: Any) -> pd.DataFrame:
        """The consensus of other ratings, by the raters as fitted. A rater never seen gets the crowd's prior."""
        items, belief = self._believe(ratings)
        return belief.to_frame(items, self.model_.classes)

    def predict(self, ratings: Any) -> np.ndarray:
        """[items]: the `label` column of `aggregate`."""
        return self.aggregate(ratings)["label"].to_numpy()

    def predict_proba(self, ratings: Any) -> np.ndarray:
        """[items, classes], in the order of `classes_`."""
        probabilities = self._believe(ratings)[1].probabilities
        if probabilities is None:
            raise InputError("A continuous scale has no class probabilities. Use aggregate() for `expected` and `sd`.")
        return probabilities

    def audit(self, *, higher_is_better: bool = False) -> Audit:
        """Verdicts on the fitted raters, their agreement, and the items most worth another rating."""
        check_is_fitted(self)
        return self.model_.audit(self.ratings_, self.belief_, seed=self.random_state, higher_is_better=higher_is_better)

    def _believe(self, ratings: Any) -> tuple[pd.Index, Prediction]:
        check_is_fitted(self)
        # The fitted classes supply the order, which a few new ratings need not show.
        ratings = _as_ratings(ratings, "continuous" if self.classes_ is None else "nominal")
        return ratings.items, self.model_.predict(ratings.to(self.ratings_.device))


def _as_ratings(ratings: Any, scale: Scale | None) -> Ratings:
    if not isinstance(ratings, pd.DataFrame):
        return Ratings.coerce(ratings, scale=scale)
    if {"label", "annotator"} & set(ratings.columns):
        return Ratings.from_frame(ratings, scale=scale)
    return Ratings.coerce(ratings.set_index("item") if "item" in ratings else ratings, scale=scale)


def _anchor_codes(anchors: Mapping | pd.Series, ratings: Ratings) -> Tensor:
    """[items]: each known answer as the ratings code it, else NaN."""
    known = pd.Series(anchors).dropna()
    rows = ratings.items.get_indexer(known.index)
    if len(strays := known.index[(rows < 0) | known.index.duplicated()]):
        raise InputError(f"The anchors {listing(strays)} are repeated or name no rated item. Correct or drop them.")
    if ratings.classes is None:
        values = pd.to_numeric(known, errors="coerce").to_numpy(np.float64)
    else:
        positions = ratings.classes.get_indexer(pd.Index(known.tolist()))
        values = np.where(positions < 0, np.nan, positions)
    if len(unknown := known[~np.isfinite(values)].unique()):
        raise InputError(f"The anchors' answers {listing(unknown)} are not on the ratings' scale. Correct them.")
    codes = np.full(len(ratings), np.nan)
    codes[rows] = values
    return torch.tensor(codes, device=ratings.device)
