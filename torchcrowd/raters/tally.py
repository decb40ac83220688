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
        self._entries, self._shape = (ratings.count, rows, columns), shape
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
        return sparse_matrix(counts, rows, columns // self._classes, (self._shape[0], self._shape[1] // self._classes))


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


def mean_over_raters(ratings: Ratings, values: Tensor) -> Tensor:
    """From [annotators, width] to [items, width]: the mean over each item's ratings; 0 for an unrated item."""
    sums = multiply(tally(ratings).by_rater, values[None])[0]
    return sums / ratings.totals().clamp_min(1)[:, None]


def true_class_totals(ratings: Ratings, posterior: Tensor) -> Tensor:
    """`confusion_counts` summed over what was said, [fits, annotators, truth], without building the matrices."""
    rated = sparse_matrix(ratings.count, ratings.annotator, ratings.item, (len(ratings.annotators), len(ratings)))
    return multiply(rated, posterior)


def sparse_matrix(counts: Tensor, rows: Tensor, columns: Tensor, shape: tuple[int, int]) -> Tensor:
    """A CSR matrix on the counts' device. Counts of one cell add up."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)")
        if counts.is_cuda:
            cells = torch.stack([rows, columns]).long()
            return torch.sparse_coo_tensor(cells, counts, shape, check_invariants=False).coalesce().to_sparse_csr()
        # On a CPU, SciPy's counting sort is linear, and several times faster than torch's coalescing.
        matrix = sparse.csr_array((counts.numpy(), (rows.numpy(), columns.numpy())), shape)
        starts, places, values = (torch.from_numpy(part) for part in (matrix.indptr, matrix.indices, matrix.data))
        return torch.sparse_csr_tensor(starts, places, values, shape, device=counts.device, check_invariants=False)
