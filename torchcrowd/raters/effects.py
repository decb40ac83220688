"""What the items that raters share show of them: their offsets, and how much their numbers vary.

Raters are compared only on those items, so whoever rates the more severe cases is no harsher for
it.
"""

from torch import Tensor

from torchcrowd.data.ratings import Ratings
from torchcrowd.raters.base import cached
from torchcrowd.raters.dependence import TWO_RATERS, find_retests, has_retests

MAX_STEPS = 200
BARELY = 1 / 3  # of other raters' SD
ROUNDING = 1e-12  # the relative error of a mean
CLEAR = 2.5  # standard errors


# `index_select` is ten times as fast as indexing, and `scatter_add` twice as fast as `index_add`.
def of_item(ratings: Ratings, values: Tensor) -> Tensor:
    """From [items] to [ratings]."""
    return values.index_select(0, ratings.item)


def of_rater(ratings: Ratings, values: Tensor) -> Tensor:
    """From [annotators] to [ratings]."""
    return values.index_select(0, ratings.annotator)


def sum_by_item(ratings: Ratings, values: Tensor) -> Tensor:
    """From [ratings] to [items]. The ratings' counts play no part."""
    return values.new_zeros(len(ratings)).scatter_add(0, ratings.item, values)


def item_total(ratings: Ratings, values: Tensor | float) -> Tensor:
    """[ratings]: the sum over the ratings of the same item, each as often as it counts."""
    return of_item(ratings, sum_by_item(ratings, ratings.count * values))


def sum_by_rater(ratings: Ratings, values: Tensor | float) -> Tensor:
    """From [ratings] to [annotators]. Each value is taken as often as its rating counts."""
    totals = ratings.count.new_zeros(len(ratings.annotators))
    return totals.scatter_add(0, ratings.annotator, ratings.count * values)


@cached
def rater_totals(ratings: Ratings) -> Tensor:
    """[annotators]: how many ratings each gave."""
    return sum_by_rater(ratings, 1)


def centre_by_rater(ratings: Ratings, values: Tensor, weight: Tensor | float = 1.0) -> Tensor:
    """`values` [ratings], less their rater's weighted mean, if there is one."""
    mean = sum_by_rater(ratings, weight * values) / sum_by_rater(ratings, weight)
    return values - of_rater(ratings, mean.nan_to_num())


def rater_effects(
    ratings: Ratings,
    numbers: Tensor,
    slope: Tensor,
    precision: Tensor,
    ridge: Tensor,
    anchors: Tensor | None,
    effects: Tensor,
    tol: float = 1e-11,
) -> tuple[Tensor, Tensor]:
    """The b that minimise Σ precision (number - slope x item effect - b)² + Σ ridge b².

    They are found by conjugate gradients from `effects`. `numbers` is [ratings], and `anchors`
    [items] holds an item's effect where it is known, else NaN. The rest is [annotators].

    The second result is [ratings]: the share of each that is compared with other raters or with an
    anchor.
    """
    pull = ratings.count * of_rater(ratings, precision * slope)
    slope = of_rater(ratings, slope)
    item_precision = sum_by_item(ratings, pull * slope)
    is_free = item_precision > 0
    if anchors is not None:
        is_free &= anchors.isnan()
        numbers = numbers - slope * of_item(ratings, anchors.nan_to_num())
    # Each rating's coefficient in its item's effect.
    share = pull * of_item(ratings, item_precision.reciprocal().where(is_free, 0.0))
    leverage = slope * share

    def within_items(values: Tensor) -> Tensor:
        item_effect = of_item(ratings, sum_by_item(ratings, share * values))
        return precision * sum_by_rater(ratings, values - slope * item_effect)

    scale = precision * sum_by_rater(ratings, 1 - leverage) + ridge
    residual = within_items(numbers - of_rater(ratings, effects)) - ridge * effects
    direction = residual / scale
    size = residual @ direction
    total_weight = precision @ rater_totals(ratings)
    enough = tol**2 * (total_weight * numbers.var(correction=0) + 1e-12)
    for _ in range(MAX_STEPS):
        if size <= enough:
            break
        product = within_items(of_rater(ratings, direction)) + ridge * direction
        step = size / (direction @ product)
        effects, residual = effects + step * direction, residual - step * product
        previous, size = size, residual @ (residual / scale)
        direction = residual / scale + size / previous * direction

    if has_retests(ratings):  # which are not compared with each other
        leverage *= leverage.new_tensor(find_retests(ratings).times)
    return effects, (1 - leverage).clamp_min(0)


def compare_spreads(ratings: Ratings) -> tuple[Tensor, bool]:
    """Who varies far less than their co-raters, [annotators]; and whether slopes can be measured.

    Of just two raters, the one who varies more may be the steeper or the noisier. It is taken for
    noise, unless the other barely moves, or varies clearly less than the two covary.
    """
    others = (item_total(ratings, 1) - 1).round()
    is_shared = (others > 0).double()
    shared = sum_by_rater(ratings, is_shared)
    change = is_shared * centre_by_rater(ratings, ratings.numbers, is_shared)
    change = change.where(change.abs() > ROUNDING * ratings.numbers.abs(), 0.0)

    def of_others(values: Tensor) -> Tensor:
        return is_shared * (item_total(ratings, values) - values) / others.clamp_min(1)

    squares = sum_by_rater(ratings, change**2)
    their_change = of_others(change)
    offset = sum_by_rater(ratings, their_change) ** 2 / shared.clamp_min(1)
    their_squares = sum_by_rater(ratings, of_others(change**2)) - offset
    barely_moves = _far_less(squares, their_squares, shared)
    if shared.count_nonzero() > 2 or barely_moves.any():
        return barely_moves, True

    products = sum_by_rater(ratings, change * their_change)
    error = (squares * (squares + their_squares - 2 * products) / shared).sqrt()
    return barely_moves, bool((products - squares > CLEAR * error).any())


def narrow_and_alone(ratings: Ratings) -> Tensor:
    """[annotators]: whose ratings vary far less than is usual, mostly on unshared items.

    They may be lazy, or have cases that are all alike.
    """
    counts = rater_totals(ratings)
    squares = sum_by_rater(ratings, centre_by_rater(ratings, ratings.numbers) ** 2)
    usual = (counts - 1).clamp_min(0) * squares.sum() / counts.sum()
    shared = sum_by_rater(ratings, item_total(ratings, 1) > TWO_RATERS)
    return _far_less(squares, usual, counts) & (shared < counts / 2)


def _far_less(squares: Tensor, usual: Tensor, counts: Tensor) -> Tensor:
    # Half an imaginary rating clears a rater whose few answers are alike by chance.
    imaginary = squares.sum() / counts.sum().clamp_min(1) / 2
    return squares + imaginary < BARELY**2 * (usual + imaginary)
