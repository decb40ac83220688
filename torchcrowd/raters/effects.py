"""Rater effects by least squares: rating = the item's effect x the rater's slope + the rater's
effect.

Every item has a free effect, so raters are compared only on the items that they share. Whoever
rates the more severe cases is no harsher for it.
"""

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
