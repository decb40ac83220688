"""The contract of every rater model for classes, and the sparse products of which their EM steps
are made.
"""

import math
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import ClassVar, TypeVar

import torch
from scipy import sparse
from torch import Tensor, nn

from torchcrowd.data.ratings import Ratings

# What is assumed of a rater before any evidence: worth two ratings, of which 70% are right.
PRIOR_ACCURACY = 0.7
PRIOR_STRENGTH = 2.0
BITS_PER_NAT = math.log2(math.e)
UNDERFLOW = -600.0
ROWS_AT_ONCE = 64

Value = TypeVar("Value")


class RaterModel(nn.Module, ABC):
    """The likelihood of ratings for each possible truth. Every parameter and buffer is float64 and
    leads with `fits`.

    EM maximises `(weight * evidence).sum(-1) + log_prior()`, where `weight` [fits, items] is a
    fold's 0/1 mask and `evidence` comes from `infer`. A `fixed` model has nothing to learn, and its
    posterior needs no iteration.
    """

    name: ClassVar[str]
    fixed: ClassVar[bool] = False

    def __init__(self, annotators: int, classes: int, fits: int = 1) -> None:
        super().__init__()
        self.annotators, self.classes, self.fits = annotators, classes, fits

    @abstractmethod
    def forward(self, ratings: Ratings) -> Tensor:
        """[fits, items, classes]: the log-likelihood of all of an item's ratings; 0 for an unrated
        item.
        """

    @abstractmethod
    def rating_terms(self, annotator: Tensor, observed: Tensor) -> Tensor:
        """[fits, ratings, classes]: the log-likelihood of single ratings, each taken alone."""

    @abstractmethod
    def update(self, ratings: Ratings, posterior: Tensor, adapt: bool = False) -> None:
        """The M-step, in place. `posterior` [fits, items, classes] is already times the fold's
        weight.

        It never lowers the objective, unless `adapt` first re-learns the prior from the crowd,
        which redefines it.
        """

    @abstractmethod
    def log_prior(self) -> Tensor:
        """[fits], up to a constant."""

    def infer(self, ratings: Ratings, log_prob: Tensor) -> tuple[Tensor, Tensor]:
        """The E-step: from a belief `log_prob` [fits, items, classes], the posterior and log
        evidence [fits, items].
        """
        return normalise(self(ratings) + log_prob)

    def confusion(self) -> Tensor:
        """[fits, annotators, truth, observed]: the probability of each answer."""
        cell = torch.arange(self.annotators * self.classes, device=self.log_prior().device)
        terms = self.rating_terms(cell // self.classes, cell % self.classes)
        return terms.exp().unflatten(1, (self.annotators, self.classes)).mT

    def recall(self) -> Tensor:
        """[fits, annotators, truth]: the diagonal of `confusion`."""
        return self.confusion().diagonal(dim1=-2, dim2=-1)


def normalise(log_joint: Tensor) -> tuple[Tensor, Tensor]:
    """Softmax and logsumexp of the last axis.

    On a short axis this is four times faster than torch's own.
    """
    top = log_joint.detach().amax(-1, keepdim=True)
    weights = (log_joint - top).exp_()
    total = weights.sum(-1, keepdim=True)
    probabilities = weights / total if weights.requires_grad else weights.div_(total)
    return probabilities, (total.log() + top).squeeze(-1)


def softmax_(log_joint: Tensor) -> Tensor:
    """`normalise`'s softmax, in place.

    For many items, paging in a fresh array takes longer than the arithmetic.
    """
    # Log probabilities cannot overflow, so the slow shift is needed only against underflow. A GPU
    # would wait to ask.
    if not (log_joint.is_cpu and log_joint.numel() and log_joint.amin() > UNDERFLOW):
        log_joint.sub_(log_joint.amax(-1, keepdim=True))
    weights = log_joint.mul_(BITS_PER_NAT).exp2_()  # thrice as fast as exp
    return weights.mul_(weights.sum(-1, keepdim=True).reciprocal_())


def add_to_rows_(matrix: Tensor, row: Tensor) -> Tensor:
    """`matrix += row`, many rows at a time: torch does not vectorise a short last axis."""
    matrix = matrix.contiguous()
    whole = len(matrix) // ROWS_AT_ONCE * ROWS_AT_ONCE
    matrix[:whole].view(-1, ROWS_AT_ONCE * len(row)).add_(row.repeat(ROWS_AT_ONCE))
    matrix[whole:].add_(row)
    return matrix


def finite_log(probabilities: Tensor) -> Tensor:
    """Never -inf, so that a weight of 0 can switch a term off."""
    return probabilities.clamp_min(torch.finfo(probabilities.dtype).tiny).log()


def vote_shares(ratings: Ratings) -> Tensor:
    """[items, classes]: the share of an item's ratings that each class got; zeros for an unrated
    item.
    """
    votes = ratings.votes()
    return votes.div_(votes.sum(-1, keepdim=True).clamp_min(torch.finfo(votes.dtype).tiny))


def filled(value: float, *shape: int) -> Tensor:
    return torch.full(shape, value, dtype=torch.float64)


class Tally:
    """Counts with a column per (annotator, observed class), and a row per item or, `by_class`, per
    (item, class).
    """

    def __init__(self, ratings: Ratings, by_class: bool) -> None:
        classes = ratings.class_count
        item, annotator, observed = (
            index.int() for index in (ratings.item, ratings.annotator, ratings.value)
        )
        rows = ratings.item * classes + observed if by_class else item
        columns = annotator * classes + observed
        self._shape = (
            len(ratings) * (classes if by_class else 1),
            len(ratings.annotators) * classes,
        )
        self._entries = (ratings.count, rows, columns)
        self._classes = classes

    @cached_property
    def matrix(self) -> Tensor:
        return sparse_matrix(*self._entries, self._shape)

    @cached_property
    def transposed(self) -> Tensor:
        counts, rows, columns = self._entries
        return sparse_matrix(counts, columns, rows, self._shape[::-1])

    @cached_property
    def by_rater(self) -> Tensor:
        """`matrix` with one column per annotator."""
        counts, rows, columns = self._entries
        return sparse_matrix(
            counts,
            rows,
            columns // self._classes,
            (self._shape[0], self._shape[1] // self._classes),
        )


def tally(ratings: Ratings, by_class: bool = False) -> Tally:
    return cached(
        ratings, "tally by class" if by_class else "tally", lambda: Tally(ratings, by_class)
    )


def cached(ratings: Ratings, name: str, compute: Callable[[], Value]) -> Value:
    """`compute()`, kept on the ratings as a `cached_property` would be.

    They are frozen, so it cannot go stale.
    """
    cache = vars(ratings).setdefault("_cache", _Cache())
    if name not in cache:
        cache[name] = compute()
    return cache[name]


class _Cache(dict):
    def __reduce__(self) -> tuple:
        """A pickle or a deep copy of the ratings starts with none of it."""
        return _Cache, ()


def multiply(matrix: Tensor, values: Tensor) -> Tensor:
    """A sparse [rows, columns] times [fits, columns, width], as one product for all fits:
    [fits, rows, width].
    """
    fits, columns, width = values.shape
    flat = values.to(matrix.dtype).transpose(0, 1).reshape(columns, fits * width).contiguous()
    # `matrix @ flat` fills and copies its result once more, which doubles the time.
    product = flat.new_empty(len(matrix), fits * width).addmm_(matrix, flat, beta=0)
    return product.view(-1, fits, width).transpose(0, 1)


def confusion_counts(ratings: Ratings, posterior: Tensor) -> Tensor:
    """Expected counts [fits, annotators, truth, observed] under a [fits, items, classes]."""
    counts = multiply(tally(ratings).transposed, posterior)
    return counts.unflatten(1, (len(ratings.annotators), ratings.class_count)).mT.contiguous()


def mean_over_raters(ratings: Ratings, values: Tensor) -> Tensor:
    """From [annotators, width] to [items, width]: the mean over each item's ratings; 0 for an
    unrated item.
    """
    sums = multiply(tally(ratings).by_rater, values[None])[0]
    return sums / ratings.totals().clamp_min(1)[:, None]


def true_class_totals(ratings: Ratings, posterior: Tensor) -> Tensor:
    """`confusion_counts` summed over the observed class, [fits, annotators, truth], without the
    matrices.
    """
    rated = sparse_matrix(
        ratings.count, ratings.annotator, ratings.item, (len(ratings.annotators), len(ratings))
    )
    return multiply(rated, posterior)


def sparse_matrix(counts: Tensor, rows: Tensor, columns: Tensor, shape: tuple[int, int]) -> Tensor:
    """A CSR matrix on the counts' device. Counts of one cell add up."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)")
        if counts.is_cuda:
            cells = torch.stack([rows, columns]).long()
            return (
                torch.sparse_coo_tensor(cells, counts, shape, check_invariants=False)
                .coalesce()
                .to_sparse_csr()
            )
        # On a CPU, SciPy's counting sort is linear, and several times faster than torch's
        # coalescing.
        matrix = sparse.csr_array((counts.numpy(), (rows.numpy(), columns.numpy())), shape)
        starts, places, values = (
            torch.from_numpy(part) for part in (matrix.indptr, matrix.indices, matrix.data)
        )
        return torch.sparse_csr_tensor(
            starts, places, values, shape, device=counts.device, check_invariants=False
        )
