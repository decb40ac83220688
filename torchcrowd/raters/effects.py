"""Rater effects by least squares: rating = the item's effect x the rater's slope + the rater's
effect.

Every item has a free effect, so raters are compared only on the items that they share. Whoever
rates the more severe cases is no harsher for it.
"""

from typing import NamedTuple, Self

from torch import Tensor

from torchcrowd.data.ratings import Ratings

MAX_STEPS = 200


def rater_effects(
    ratings: Ratings,
    numbers: Tensor,
    slope: Tensor | float,
    weight: Tensor,
    ridge: Tensor | float,
    anchors: Tensor | None = None,
    start: Tensor | None = None,
    tol: float = 1e-11,
) -> Tensor:
    """[annotators]: the b that minimises Σ weight (number - slope x item effect - b)² + Σ ridge b².

    It is found by conjugate gradients. `numbers`, `slope` and `weight` are [ratings]. `anchors` is
    [items]: the item's effect where it is known, else NaN.
    """
    item, annotator = ratings.item, ratings.annotator
    share = item_share(ratings, slope, weight, anchors)
    if anchors is not None:
        numbers = numbers - slope * anchors.nan_to_num()[item]

    def by_rater(values: Tensor) -> Tensor:
        return values.new_zeros(len(ratings.annotators)).index_add_(0, annotator, weight * values)

    def within_items(values: Tensor) -> Tensor:
        means = sum_by_item(ratings, share * values)
        return by_rater(values - slope * means.index_select(0, item))

    effects = weight.new_zeros(len(ratings.annotators)) if start is None else start.clone()
    scale = by_rater(1 - slope * share) + ridge
    residual = within_items(numbers) - within_items(effects[annotator]) - ridge * effects
    direction = residual / scale
    size = residual @ direction
    enough = tol**2 * (weight.sum() * numbers.var(correction=0) + 1e-12)
    for _ in range(MAX_STEPS):
        if size <= enough:
            break
        product = within_items(direction.index_select(0, annotator)) + ridge * direction
        step = size / (direction @ product)
        effects, residual = effects + step * direction, residual - step * product
        previous, size = size, residual @ (residual / scale)
        direction = residual / scale + size / previous * direction
    return effects


def item_share(
    ratings: Ratings, slope: Tensor | float, weight: Tensor, anchors: Tensor | None
) -> Tensor:
    """[ratings]: each one's coefficient in its item's effect."""
    pull = weight * slope
    precision = sum_by_item(ratings, pull * slope)
    is_free = precision > 0 if anchors is None else (precision > 0) & anchors.isnan()
    return pull * precision.reciprocal().where(is_free, 0.0).index_select(0, ratings.item)


def sum_by_item(ratings: Ratings, values: Tensor) -> Tensor:
    return values.new_zeros(len(ratings)).index_add(0, ratings.item, values)


def sum_by_rater(ratings: Ratings, values: Tensor) -> Tensor:
    """Each value is taken as often as its rating counts."""
    totals = values.new_zeros(len(ratings.annotators))
    return totals.index_add(0, ratings.annotator, ratings.count * values)


BARELY = 1 / 3  # of other raters' SD
ROUNDING = 1e-12  # the relative error of a mean
CLEAR = 2.5  # standard errors


class Spreads(NamedTuple):
    """Sums over the `shared` items, which a rater has in common with others. All are [annotators].

    `own` holds the squares of the rater's ratings about their mean, `theirs` those of the mean
    co-rater's, and `cross` the products of the two.
    """

    shared: Tensor
    own: Tensor
    theirs: Tensor
    cross: Tensor

    @classmethod
    def of(cls, ratings: Ratings) -> Self:
        others = (ratings.totals()[ratings.item] - 1).round()
        is_shared = (others > 0).double()
        shared = sum_by_rater(ratings, is_shared)
        mean = sum_by_rater(ratings, is_shared * ratings.numbers) / shared.clamp_min(1)
        change = is_shared * (ratings.numbers - mean[ratings.annotator])
        change = change.where(change.abs() > ROUNDING * ratings.numbers.abs(), 0.0)

        def of_others(values: Tensor) -> Tensor:
            rest = sum_by_item(ratings, ratings.count * values)[ratings.item] - values
            return is_shared * rest / others.clamp_min(1)

        their_change = of_others(change)
        offset = sum_by_rater(ratings, their_change) ** 2 / shared.clamp_min(1)
        theirs = sum_by_rater(ratings, of_others(change**2)) - offset
        cross = sum_by_rater(ratings, change * their_change)
        return cls(shared, sum_by_rater(ratings, change**2), theirs, cross)

    def barely_moving(self) -> Tensor:
        """[annotators]: whose ratings vary far less than the others' do."""
        return _far_less(self.own, self.theirs, self.shared)

    def show_slopes(self) -> bool:
        """Whether slopes can be told from noise.

        Of just two raters, the one who varies more may be the steeper or the noisier. It is taken
        for noise, unless the other barely moves, or varies clearly less than the two covary.
        """
        if self.shared.count_nonzero() > 2 or self.barely_moving().any():
            return True
        squared_differences = self.own + self.theirs - 2 * self.cross
        error = (self.own * squared_differences / self.shared).sqrt()
        return bool((self.cross - self.own > CLEAR * error).any())


def narrow_and_alone(ratings: Ratings) -> Tensor:
    """[annotators]: whose ratings vary far less than is usual, mostly on unshared items.

    They may be lazy, or have cases that are all alike.
    """
    counts = sum_by_rater(ratings, ratings.count.new_ones(()))
    mean = sum_by_rater(ratings, ratings.numbers) / counts.clamp_min(1)
    own = sum_by_rater(ratings, (ratings.numbers - mean[ratings.annotator]) ** 2)
    usual = (counts - 1).clamp_min(0) * own.sum() / counts.sum()
    shared = sum_by_rater(ratings, (ratings.totals()[ratings.item] > 1.5).double())
    return _far_less(own, usual, counts) & (shared < counts / 2)


def _far_less(own: Tensor, theirs: Tensor, counts: Tensor) -> Tensor:
    # Half an imaginary rating clears a rater whose few answers are alike by chance.
    imaginary = own.sum() / counts.sum().clamp_min(1) / 2
    return own + imaginary < BARELY**2 * (theirs + imaginary)
