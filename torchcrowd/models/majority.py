"""The control: majority vote, then logistic regression."""

from dataclasses import replace
from typing import Any

from torchcrowd.data.ratings import Ratings, Scale
from torchcrowd.models.logistic.em import Task
from torchcrowd.models.logistic.estimator import Grid
from torchcrowd.models.softmax import CrowdSoftmax
from torchcrowd.models.target import ClassWeight
from torchcrowd.raters.given import GivenLabels


class MajorityLogistic(CrowdSoftmax):
    """`CrowdSoftmax` on each item's plain vote, which classes that tie share."""

    def __init__(
        self,
        penalty: Grid = None,
        *,
        cv: int = 5,
        class_weight: ClassWeight = None,
        scale: Scale | None = None,
        max_iter: int = 200,
        tol: float = 1e-6,
        device: str = "auto",
        random_state: int | None = 0,
    ) -> None:
        super().__init__(
            penalty,
            cv=cv,
            raters=GivenLabels.name,
            class_weight=class_weight,
            scale=scale,
            max_iter=max_iter,
            tol=tol,
            device=device,
            random_state=random_state,
        )

    def _task(self, ratings: Ratings, anchors: Any) -> Task:
        votes = ratings.votes()
        leaders = (votes == votes.amax(1, keepdim=True)) & (votes > 0)
        item, vote = leaders.nonzero().unbind(1)
        share = 1 / leaders.sum(1).double()[item]
        return super()._task(replace(ratings, item=item, annotator=item * 0, value=vote, count=share), anchors)
