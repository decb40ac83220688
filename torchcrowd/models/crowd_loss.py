"""A loss with which any network learns from raw ratings."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchcrowd.data.ratings import Ratings, Scale
from torchcrowd.errors import InputError
from torchcrowd.models.consensus import GAUSSIAN, Fitting, LatentClass, resolve_model
from torchcrowd.raters.base import RaterModel
from torchcrowd.raters.categorical import make_raters
from torchcrowd.raters.dependence import discount_retests, retest_correlation
from torchcrowd.raters.gaussian import GaussianRaters, Normal, estimate_raters, rating_spread

WARM_START = Fitting(max_iter=20, calibrate=False)


class CrowdLoss(nn.Module):
    """Minus the mean log probability of an item's ratings, the truth being summed out.

    `ratings` are the training ratings, in any form that `y` takes; `model` (but for `glad`) and
    `scale` are as in `DawidSkene`.

    Give the optimiser this module's parameters too: they describe the raters (`raters`), and start
    from the consensus of the items that have several ratings, which also fixes Gaussian raters'
    slopes.

    For classes the network puts out logits, [batch, classes]. For Gaussian raters it puts out the
    truth, [batch] or [batch, 1], in the ratings' units. On plain labels and vote counts the loss is
    the cross-entropy. `items` and `classes` give the order of the positions and of the logits.
    """

    raters: RaterModel | GaussianRaters

    def __init__(self, ratings: Any, model: str = "auto", *, scale: Scale | None = None) -> None:
        super().__init__()
        ratings = Ratings.coerce(ratings, scale=scale)
        if not len(ratings.item):
            raise InputError("There are no ratings to learn from. Check how they were sliced.")
        ratings = ratings.with_scale(scale)
        self._retest_correlation = retest_correlation(ratings)
        ratings = discount_retests(ratings, self._retest_correlation)
        self.items, self.classes = ratings.items, ratings.classes
        model, _ = resolve_model(model, ratings)
        if model == "glad":
            raise InputError(
                "CrowdLoss takes ratings one at a time, which glad cannot. Use auto, one_coin or "
                "mace."
            )
        shared = ratings.where(ratings.totals()[ratings.item] > 1)
        if model == GAUSSIAN or ratings.classes is None:
            self.raters = GaussianRaters.for_predictor(ratings)
            # What the network's input cannot explain; without it the raters would take the blame.
            residual = ratings.count.new_tensor(rating_spread(ratings) / 2)
            self.log_residual = nn.Parameter(residual.log())
            if len(shared.item):
                estimate_raters(self.raters, shared, max_iter=WARM_START.max_iter)
        else:
            self.raters = make_raters(model, ratings)
            if len(shared.item):
                LatentClass(self.raters).to(ratings.device).fit(shared, None, WARM_START)

        self._ratings = ratings

    def forward(self, output: Tensor, batch: Tensor | Ratings) -> Tensor:
        """`batch` is the items' positions in the training ratings, [batch].

        It may also be `Ratings` with the same raters and classes, such as a slice of them or a
        validation set. The raters' prior is added only in training mode.
        """
        evidence = self._infer(output, batch)[1]
        prior = self.raters.log_prior().sum() / len(self._ratings) if self.training else 0.0
        return -(evidence.mean() + prior).to(output.dtype)

    def posterior(self, output: Tensor, batch: Tensor | Ratings) -> Tensor:
        """The truth given the output and the ratings: [batch, classes], or its mean [batch]."""
        return self._infer(output, batch)[0].to(output.dtype)

    def _infer(self, output: Tensor, batch: Tensor | Ratings) -> tuple[Tensor, Tensor]:
        ratings = self._ratings_of(batch).to(output.device)
        output = output.to(ratings.count.dtype)
        size = len(ratings)
        if isinstance(self.raters, GaussianRaters):
            _check_shape(output, (size,), (size, 1))
            pooled = self.raters(ratings)
            # Otherwise the biases would take up the offset of an untrained network, and keep it.
            offset = self.raters.shared_bias()
            belief = Normal(output.reshape(size) - offset, self.log_residual.exp())
            return pooled.posterior(belief).mean + offset, pooled.log_evidence(belief)
        _check_shape(output, (size, ratings.class_count))
        if self.raters.fixed:
            return self.raters.infer(ratings, output.log_softmax(-1))
        terms = self.raters.rating_terms(ratings.annotator, ratings.value)[0]
        terms = (terms * ratings.count[:, None]).to(output)
        log_joint = output.log_softmax(-1).index_add(0, ratings.item, terms)
        return log_joint.softmax(-1), log_joint.logsumexp(-1)

    def _ratings_of(self, batch: Tensor | Ratings) -> Ratings:
        if isinstance(batch, Ratings):
            same_classes = np.array_equal(self.classes, batch.classes)  # type: ignore[arg-type]
            if not (same_classes and self._ratings.annotators.equals(batch.annotators)):
                raise InputError(
                    "The batch has other raters or classes than the training ratings. Slice both "
                    "from one set."
                )
            return discount_retests(batch, self._retest_correlation)
        positions = torch.as_tensor(batch, device="cpu")
        if positions.ndim != 1 or positions.is_floating_point() or positions.dtype == torch.bool:
            raise InputError(
                "The batch must be the items' positions, as a vector of integers, or Ratings."
            )
        return self._ratings[positions]


def _check_shape(output: Tensor, *allowed: tuple[int, ...]) -> None:
    if output.shape not in allowed:
        raise InputError(
            f"The network's output has the shape {tuple(output.shape)}, but this batch needs "
            f"{allowed[0]}."
        )
