"""How much each rater's numbers vary, beside other raters' on the same items. No model is used."""

from typing import NamedTuple, Self

from torch import Tensor

from torchcrowd.data.ratings import Ratings
from torchcrowd.raters.effects import sum_by_item, sum_by_rater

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
