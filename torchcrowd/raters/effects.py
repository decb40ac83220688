"""Rater effects by least squares: rating = the item's effect + the rater's.

Every item has a free effect, so raters are compared only on the items that they share. Whoever rates the more severe
cases is no harsher for it.
"""

from torch import Tensor

from torchcrowd.data.ratings import Ratings

MOST_STEPS = 200


def rater_effects(
    ratings: Ratings,
    weight: Tensor,
    ridge: Tensor | float,
    anchors: Tensor | None = None,
    start: Tensor | None = None,
    tol: float = 1e-11,
) -> Tensor:
    """[annotators]: the b that minimises Σ weight (rating - item effect - b)² + ridge Σ b², by conjugate gradients.

    `weight` is [ratings]. `anchors` is [items]: the item's effect where it is known, else NaN.
    """
    item, annotator, numbers = ratings.item, ratings.annotator, ratings.numbers
    share = _item_share(ratings, weight, anchors)
    if anchors is not None:
        numbers = numbers - anchors.nan_to_num()[item]

    def by_rater(values: Tensor) -> Tensor:
        return values.new_zeros(len(ratings.annotators)).index_add_(0, annotator, weight * values)

    def within_items(values: Tensor) -> Tensor:
        means = values.new_zeros(len(ratings)).index_add_(0, item, share * values)
        return by_rater(values - means.index_select(0, item))

    effects = weight.new_zeros(len(ratings.annotators)) if start is None else start.clone()
    scale = by_rater(1 - share) + ridge
    residual = within_items(numbers) - within_items(effects[annotator]) - ridge * effects
    direction = residual / scale
    size = residual @ direction
    enough = tol**2 * (weight.sum() * numbers.var(correction=0) + 1e-12)
    for _ in range(MOST_STEPS):
        if size <= enough:
            break
        product = within_items(direction.index_select(0, annotator)) + ridge * direction
        step = size / (direction @ product)
        effects, residual = effects + step * direction, residual - step * product
        previous, size = size, residual @ (residual / scale)
        direction = residual / scale + size / previous * direction
    return effects


def comparisons(ratings: Ratings, weight: Tensor, times: Tensor | int, anchors: Tensor | None = None) -> Tensor:
    """[annotators]: the part of each one's `weight` that is set against other raters or anchors.

    `times` [ratings] is how often that rater rated that item.
    """
    compared = weight * (1 - times * _item_share(ratings, weight, anchors))
    return weight.new_zeros(len(ratings.annotators)).index_add_(0, ratings.annotator, compared)


def _item_share(ratings: Ratings, weight: Tensor, anchors: Tensor | None) -> Tensor:
    """[ratings]: each one's share in its item's effect."""
    share = weight / weight.new_zeros(len(ratings)).index_add_(0, ratings.item, weight)[ratings.item]
    return share if anchors is None else share * anchors.isnan()[ratings.item]
