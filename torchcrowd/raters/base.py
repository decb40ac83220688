"""The contract of every rater model for classes, and the sums of which EM's steps are made."""

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import wraps
from typing import Any, ClassVar, Literal, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn
from torch.nn.functional import embedding_bag, one_hot

from torchcrowd.data.ratings import Ratings

# What is assumed of a rater before any evidence: worth two ratings, of which 70% are right.
PRIOR_ACCURACY = 0.7
PRIOR_STRENGTH = 2.0
BITS_PER_NAT = math.log2(math.e)
# The least log weights whose products stay clear of denormal numbers, which are slow.
UNDERFLOW = {torch.float64: -600.0, torch.float32: -65.0}
ROWS_AT_ONCE = 64

# A decorator for statistics that may lack data, such as those of an idle rater, and are then NaN.
may_be_undefined = np.errstate(divide="ignore", invalid="ignore")

Value = TypeVar("Value")
Axis = Literal["item", "rater", "item x class", "rater x class"]


class RaterModel(nn.Module, ABC):
    """The likelihood of ratings for each possible truth.

    Every parameter and buffer is float64, and its first axis is `fits`.

    EM maximises `(weight * evidence).sum(-1) + log_prior()`, where `weight` [fits, items] is a
    fold's 0/1 mask and `evidence` comes from `infer`. A `fixed` model has nothing to learn, and its
    posterior needs no iteration.
    """

    name: ClassVar[str]
    fixed: ClassVar[bool] = False

    def __init__(self, annotators: int, classes: int, fits: int = 1) -> None:
        super().__init__()
        self.annotators, self.classes, self.fits = annotators, classes, fits
        self._start()

    def _start(self) -> None:
        """Make the parameters and buffers, at their starting values."""

    def _per_rater(self, value: float, *shape: int) -> nn.Parameter:
        """[fits, annotators, *shape]."""
        return nn.Parameter(filled(value, self.fits, self.annotators, *shape))

    @abstractmethod
    def forward(self, ratings: Ratings) -> Tensor:
        """[fits, items, classes]: the log-likelihood of all of an item's ratings; 0 if unrated."""

    @abstractmethod
    def rating_terms(self, annotator: Tensor, observed: Tensor) -> Tensor:
        """[fits, ratings, classes]: the log-likelihood of single ratings, each taken alone."""

    @abstractmethod
    def update(self, ratings: Ratings, posterior: Tensor, adapt: bool = False) -> None:
        """The M-step, in place, from a `posterior` [fits, items, classes] times the fold's weight.

        It never lowers the objective, unless `adapt` first re-learns the prior from the crowd,
        which redefines it.
        """

    @abstractmethod
    def log_prior(self) -> Tensor:
        """[fits], up to a constant."""

    def infer(self, ratings: Ratings, log_prob: Tensor) -> tuple[Tensor, Tensor]:
        """The E-step: the posterior and the log evidence [fits, items].

        `log_prob` [fits, items, classes] is the belief before the ratings.
        """
        log_joint = self(ratings) + log_prob
        top = log_joint.detach().amax(-1, keepdim=True)
        weights = (log_joint - top).exp_()  # once; `logsumexp` and `softmax` take thrice as long
        total = weights.sum(-1, keepdim=True)
        return weights / total, (total.log() + top).squeeze(-1)

    def confusion(self) -> Tensor:
        """[fits, annotators, truth, observed]: the probability of each answer."""
        cell = torch.arange(self.annotators * self.classes, device=self.log_prior().device)
        terms = self.rating_terms(cell // self.classes, cell % self.classes)
        return terms.exp().unflatten(1, (self.annotators, self.classes)).mT

    def recall(self) -> Tensor:
        """[fits, annotators, truth]: the diagonal of `confusion`."""
        return torch.linalg.diagonal(self.confusion())


def softmax_(log_joint: Tensor) -> Tensor:
    """The softmax of the last axis, in place: on 200,000 x 4 it takes 1 ms, and torch's 10 ms."""
    # Log probabilities cannot overflow, so the shift (0.9 ms more) only guards against underflow.
    # A GPU would wait to ask.
    least = UNDERFLOW[log_joint.dtype]
    if not (log_joint.is_cpu and log_joint.numel() and log_joint.amin() > least):
        log_joint.sub_(log_joint.amax(-1, keepdim=True)).clamp_min_(least)
    weights = log_joint.mul_(BITS_PER_NAT).exp2_()  # 0.4 ms, where `exp_` takes 1.1
    return weights.mul_(row_sums(weights).reciprocal_()[..., None])


def row_sums(values: Tensor) -> Tensor:
    """`values.sum(-1)`, which takes 3 to 25 times as long on two to four columns."""
    return values @ values.new_ones(values.shape[-1])


def sum_by_fit(values: Tensor) -> Tensor:
    """From [fits, ...] to [fits]."""
    return values.flatten(1).sum(1)


def even_confusion(accuracy: float, classes: int) -> np.ndarray:
    """[truth, observed], of a rater whose errors fall evenly on the other classes."""
    return np.where(np.eye(classes), accuracy, (1 - accuracy) / max(classes - 1, 1))


def to_shares_(weights: Tensor) -> Tensor:
    """Make the last axis sum to 1, in place. Zeros stay zeros."""
    return weights.div_(row_sums(weights).clamp_min_(torch.finfo(weights.dtype).tiny)[..., None])


def add_to_rows_(matrix: Tensor, row: Tensor) -> Tensor:
    """`matrix += row`, in blocks: on 200,000 rows of 2 to 10, it saves 0.2 to 1 ms a round."""
    matrix = matrix.contiguous()
    whole = len(matrix) // ROWS_AT_ONCE * ROWS_AT_ONCE
    matrix[:whole].view(-1, ROWS_AT_ONCE * len(row)).add_(row.repeat(ROWS_AT_ONCE))
    matrix[whole:].add_(row)
    return matrix


def vote_shares(ratings: Ratings) -> Tensor:
    """[items, classes]: the share of an item's ratings that each class got; zeros if unrated."""
    return to_shares_(ratings.votes())


def pin_anchors_(posterior: Tensor, anchors: Tensor | None) -> Tensor:
    """Make `posterior` [items, classes] certain wherever `anchors` [items] names a class."""
    if anchors is None:
        return posterior
    rows = anchors.isfinite().nonzero()[:, 0]
    certain = one_hot(anchors[rows].long(), posterior.shape[1])
    return posterior.index_copy_(0, rows, certain.to(posterior))


def is_labelled(ratings: Ratings, anchors: Tensor | None) -> Tensor:
    """[items]: whether an item has a rating or an anchor."""
    rated = ratings.totals() > 0
    return rated if anchors is None else rated | anchors.isfinite()


def anchor_numbers(ratings: Ratings, anchors: Tensor) -> Tensor:
    """`anchors` [items], with class positions turned into the numbers that they stand for."""
    if ratings.classes is None:
        return anchors
    return ratings.levels[anchors.nan_to_num().long()].where(anchors.isfinite(), anchors)


def finite_log(probabilities: Tensor) -> Tensor:
    """Never -inf, so that a weight of 0 can switch a term off."""
    return probabilities.clamp_min(torch.finfo(probabilities.dtype).tiny).log()


def filled(value: float, *shape: int) -> Tensor:
    return torch.full(shape, value, dtype=torch.float64)


def cached(compute: Callable[..., Value]) -> Callable[..., Value]:
    """Keep the results of `compute(ratings, *options)` for as long as those ratings live.

    Ratings are frozen, so a result cannot go stale. It must not refer to them.
    """
    by_ratings: WeakKeyDictionary = WeakKeyDictionary()

    @wraps(compute)
    def lookup(ratings: Ratings, *options: Any) -> Value:
        results = by_ratings.setdefault(ratings, {})
        if options not in results:
            results[options] = compute(ratings, *options)
        return results[options]

    return lookup


def confusion_counts(ratings: Ratings, posterior: Tensor) -> Tensor:
    """[fits, annotators, truth, observed]: expected counts, given [fits, items, classes]."""
    counts = sparse_sum(ratings, "rater x class", "item", posterior)
    return counts.unflatten(1, (-1, ratings.class_count)).mT.contiguous()


def sparse_sum(ratings: Ratings, rows: Axis, columns: Axis, values: Tensor) -> Tensor:
    """[fits, rows, width]: over each row's ratings, the sum of `values` [fits, columns, width]."""
    matrix = _tally_as(ratings, rows, columns, torch.promote_types(values.dtype, torch.float32))
    fits, _, width = values.shape
    flat = values.to(matrix.dtype).transpose(0, 1).flatten(1).contiguous()
    if flat.is_cpu and flat.dtype == torch.float32:  # this is then twice as fast, and else slower
        starts, weights = matrix.crow_indices()[:-1], matrix.values()
        product = embedding_bag(
            matrix.col_indices(), flat, starts, mode="sum", per_sample_weights=weights
        )
    else:
        # `matrix @ flat` fills and copies its result once more, which doubles the time.
        product = flat.new_empty(len(matrix), fits * width).addmm_(matrix, flat, beta=0)
    return product.view(-1, fits, width).transpose(0, 1)


@cached
def _tally_as(ratings: Ratings, rows: Axis, columns: Axis, dtype: torch.dtype) -> Tensor:
    return tally(ratings, rows, columns).to(dtype)


@cached
def tally(ratings: Ratings, rows: Axis, columns: Axis) -> Tensor:
    """The ratings' counts, as a CSR matrix on their device."""
    row, height = _positions(ratings, rows)
    column, width = _positions(ratings, columns)
    shape = height, width
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)")
        if row.is_cuda:
            cells = torch.stack([row, column]).long()
            entries = torch.sparse_coo_tensor(cells, ratings.count, shape, check_invariants=False)
            return entries.coalesce().to_sparse_csr()
        # SciPy's counting sort is linear, and several times faster than torch's coalescing.
        matrix = sparse.csr_array((ratings.count.numpy(), (row.numpy(), column.numpy())), shape)
        starts, indices, counts = map(
            torch.from_numpy, (matrix.indptr, matrix.indices, matrix.data)
        )
        return torch.sparse_csr_tensor(
            starts, indices, counts, shape, device=row.device, check_invariants=False
        )


@cached
def _positions(ratings: Ratings, axis: Axis) -> tuple[Tensor, int]:
    """Each rating's position on the axis, and its length. The class is the one that was given.

    Products take 40% less time with int32 than with int64.
    """
    if axis.startswith("item"):
        position, length = ratings.item.int(), len(ratings)
    else:
        position, length = ratings.annotator.int(), len(ratings.annotators)
    if axis.endswith("class"):
        position = ratings.value.int().add_(position, alpha=ratings.class_count)
        length *= ratings.class_count
    return position, length
