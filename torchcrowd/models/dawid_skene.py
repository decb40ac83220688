"""The estimator for ratings without features."""

from collections.abc import Mapping
from dataclasses import field
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from torchcrowd.data.ratings import Ratings, Scale, class_order
from torchcrowd.devices import Device
from torchcrowd.errors import InputError
from torchcrowd.evaluation.prediction import Prediction
from torchcrowd.models.base import Target, estimator
from torchcrowd.models.consensus import consensus_device, fit_consensus
from torchcrowd.models.inputs import anchor_tensor, answer_codes
from torchcrowd.raters.audit import Audit


@estimator
class DawidSkene(BaseEstimator):
    """The consensus of raters who disagree, each weighted by what EM learns of them.

    `model` is `auto`, `majority`, `one_coin`, `dawid_skene` (no prior), `shrunk`, `glad`, `mace`,
    `ordinal` or `gaussian`. `auto` goes by the scale: shrunk confusion matrices, ordinal raters or
    Gaussian ones. EM stops when the beliefs move by less than `tol` a round; `tol=0` runs all
    `max_iter` rounds. `calibrate` lowers the confidence in a class where ratings are few, and as
    far as the raters err together; the likeliest class stays. `scale` overrides that of the
    ratings. The fit is deterministic: `random_state` seeds only the audit's bootstrap.

    After `fit`: `consensus_` has the columns of consensus.csv, `belief_` holds the same as arrays,
    and `model_` is the fitted `Consensus`. These follow `declared_classes_`; `classes_` is sorted,
    as in scikit-learn.
    """

    model: str = field(default="auto", kw_only=False)
    max_iter: int = 100
    tol: float = 1e-5
    calibrate: bool = True
    scale: Scale | None = None
    device: Device = "auto"
    random_state: int = 0

    def fit(
        self, ratings: Any, y: None = None, *, anchors: Mapping | pd.Series | None = None
    ) -> Self:
        """`ratings` takes any form that `Ratings.coerce` does.

        `anchors` maps item ids to known answers, which stay fixed and steer the rest.
        """
        if y is not None:
            raise InputError(
                "DawidSkene learns from the ratings alone. Pass known answers as anchors={item: "
                "label}."
            )
        ratings = Ratings.coerce(ratings, scale=self.scale).with_scale(self.scale)
        ratings = ratings.to(consensus_device(self.device, ratings))
        self.anchors_ = None if anchors is None else answer_codes(anchors, ratings)
        self.model_, self.belief_ = fit_consensus(
            ratings,
            self.model,
            anchors=anchor_tensor(self.anchors_, ratings),
            max_iter=self.max_iter,
            tol=self.tol,
            calibrate=self.calibrate,
        )
        self.ratings_ = self.model_.with_classes(ratings)
        self.declared_classes_ = ratings.classes
        self.classes_ = Target.of(ratings, None).sorted_classes
        self.consensus_ = self.belief_.to_frame(ratings.items, ratings.classes)
        return self

    def fit_predict(self, ratings: Any, y: None = None, **anchors: Any) -> np.ndarray:
        return self.fit(ratings, y, **anchors).consensus_.label.to_numpy()

    def aggregate(self, ratings: Any) -> pd.DataFrame:
        """The consensus of other ratings, by the raters as fitted.

        A rater never seen gets the crowd's prior.
        """
        items, belief = self._believe(ratings)
        return belief.to_frame(items, self.model_.classes)

    def predict(self, ratings: Any) -> np.ndarray:
        """[items]: the `label` column of `aggregate`."""
        return self.aggregate(ratings)["label"].to_numpy()

    def predict_proba(self, ratings: Any) -> np.ndarray:
        """[items, classes], in the order of `classes_`."""
        probabilities = self._believe(ratings)[1].probabilities
        if probabilities is None:
            raise InputError(
                "A continuous scale has no class probabilities. Use aggregate() for `expected` "
                "and `sd`."
            )
        return probabilities[:, class_order(self.declared_classes_)]

    def audit(self, *, higher_is_better: bool | None = None) -> Audit:
        """Verdicts on the raters, their agreement, and the items most worth another rating."""
        check_is_fitted(self)
        return self.model_.audit(
            self.ratings_,
            self.belief_,
            anchors=self.anchors_,
            seed=self.random_state,
            higher_is_better=higher_is_better,
        )

    def _believe(self, ratings: Any) -> tuple[pd.Index, Prediction]:
        check_is_fitted(self)
        # The fitted classes supply the order, which a few new ratings need not show.
        scale: Scale = "continuous" if self.classes_ is None else "nominal"
        ratings = Ratings.coerce(ratings, scale=scale)
        return ratings.items, self.model_.predict(ratings.to(self.ratings_.device))
