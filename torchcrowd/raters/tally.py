"""Ratings as sparse matrices, so that each half of an EM round is one sparse product."""

import warnings
from functools import cached_property
from weakref import WeakKeyDictionary

import torch
from scipy import sparse
from torch import Tensor

from torchcrowd.data.ratings import Ratings


class Tally:
    """Counts with a column per (annotator, class said), and a row per item or, `by_class`, per (item, class said)."""

    def __init__(self, ratings: Ratings, by_class: bool) -> None:
        classes = ratings.class_count
        item, annotator, said = (index.int() for index in (ratings.item, ratings.annotator, ratings.value))
        rows = ratings.item * classes + said if by_class else item
        columns = annotator * classes + said
        shape = (len(ratings) * (classes if by_class else 1), len(ratings.annotators) * classes)
        # SciPy's counting sort is linear, and several times faster than torch's coalescing.
        self._counts = sparse.csr_array(
            (ratings.count.cpu().numpy(), (rows.cpu().numpy(), columns.cpu().numpy())), shape
        )
        self._device = ratings.device

    @cached_property
    def matrix(self) -> Tensor:
        return _to_torch(self._counts, self._device)

    @cached_property
    def transposed(self) -> Tensor:
        return _to_torch(self._counts.T.tocsr(), self._device)


_TALLIES: WeakKeyDictionary[Ratings, dict[bool, Tally]] = WeakKeyDictionary()


def tally(ratings: Ratings, by_class: bool = False) -> Tally:
    """Built once, and kept for as long as `ratings` lives."""
    known = _TALLIES.setdefault(ratings, {})
    if by_class not in known:
        known[by_class] = Tally(ratings, by_class)
    return known[by_class]


def multiply(matrix: Tensor, values: Tensor) -> Tensor:
    """A sparse [rows, columns] times [fits, columns, width], as one product for all fits: [fits, rows, width]."""
    fits, columns, width = values.shape
    flat = values.to(matrix.dtype).transpose(0, 1).reshape(columns, fits * width).contiguous()
    # `matrix @ flat` fills and copies its result once more, which doubles the time.
    product = flat.new_empty(len(matrix), fits * width).addmm_(matrix, flat, beta=0)
    return product.view(-1, fits, width).transpose(0, 1)


def confusion_counts(ratings: Ratings, posterior: Tensor) -> Tensor:
    """Expected counts [fits, annotators, truth, said] under `posterior` [fits, items, classes]."""
    counts = multiply(tally(ratings).transposed, posterior)
    return counts.unflatten(1, (len(ratings.annotators), ratings.class_count)).mT.contiguous()


def true_class_totals(ratings: Ratings, posterior: Tensor) -> Tensor:
    """`confusion_counts` summed over what was said, [fits, annotators, truth], without building the matrices."""
    pairs = (ratings.annotator.cpu().numpy(), ratings.item.cpu().numpy())
    rated = sparse.csr_array((ratings.count.cpu().numpy(), pairs), (len(ratings.annotators), len(ratings)))
    return multiply(_to_torch(rated, ratings.device), posterior)


def _to_torch(counts: sparse.csr_array, device: torch.device) -> Tensor:
    starts, columns, values = (torch.from_numpy(part) for part in (counts.indptr, counts.indices, counts.data))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)")
        return torch.sparse_csr_tensor(starts, columns, values, counts.shape, device=device, check_invariants=False)
