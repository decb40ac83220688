"""How each rater turns the GP's forecast into a grade.

Raters seldom cut the scale halfway between the grades.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from torchcrowd.data.ratings import Ratings
from torchcrowd.models.gp.fit import Steps, maximise
from torchcrowd.raters.confusion import cumulative_logit
from torchcrowd.raters.gaussian import Normal, midpoints

LOGISTIC_SD = math.pi / math.sqrt(3)
CROWD_SD, RATER_SD = 1.0, 0.25  # of the priors on the departures
MARGIN = 0.2  # of the gap between two grades
MAX_FITS = 5
MAX_ITER = 30


class CutPoints(nn.Module):
    """A cumulative logit on the Gaussian forecast of each rating, for a batch of fits.

    `crowd` [fits, 1, classes] and `own` [fits, annotators, classes] add up to a rater's departures
    from rounding: a shift in grades, the logs of the inner grades' widths, and the log of the
    inverse temperature.
    """

    def __init__(self, ratings: Ratings, fits: int = 1) -> None:
        super().__init__()
        self.crowd = nn.Parameter(ratings.count.new_zeros(fits, 1, ratings.class_count))
        self.own = nn.Parameter(
            ratings.count.new_zeros(fits, len(ratings.annotators), ratings.class_count)
        )

    def forward(self, ratings: Ratings, forecast: Normal) -> Tensor:
        """[fits, ratings]: each rating's log probability, times its count.

        `forecast` is [ratings].
        """
        departure = self.crowd + self.own
        cuts = _cuts(departure, ratings.levels)
        inverse_temperature = departure[..., -1].exp()[:, ratings.annotator]
        slope = inverse_temperature * LOGISTIC_SD * forecast.variance.rsqrt()
        cell = ratings.annotator * ratings.class_count + ratings.value
        lower = pad(cuts, (1, 0)).flatten(1)[:, cell] * slope
        upper = pad(cuts, (0, 1)).flatten(1)[:, cell] * slope
        # The open ends go in after the product, whose gradient would be NaN at infinity.
        lower = lower.where(ratings.value > 0, -math.inf)
        upper = upper.where(ratings.value < ratings.class_count - 1, math.inf)
        return ratings.count * cumulative_logit(lower, upper, forecast.mean * slope)

    def of_crowd(self, levels: Tensor) -> Tensor:
        """[classes - 1]: the first fit's typical cut points, each kept between the two grades that
        it parts.
        """
        margin = MARGIN * levels.diff()
        return _cuts(self.crowd.detach()[0, 0], levels).clamp(
            levels[:-1] + margin, levels[1:] - margin
        )

    def fit(
        self, ratings: Ratings, forecast: Normal, training: Tensor | bool = True
    ) -> "CutPoints":
        """`forecast` must not have seen these ratings.

        `training` [fits, ratings] masks each fit's ratings.
        """
        counts = (
            ratings.annotator.bincount(ratings.count, len(ratings.annotators))[:, None]
            / ratings.class_count
        )

        def objective() -> Tensor:
            prior = (self.crowd / CROWD_SD).square().sum() + (self.own / RATER_SD).square().sum()
            return (self(ratings, forecast) * training).sum() - prior / 2

        steps: Steps = {
            self.crowd: (counts.sum() + CROWD_SD**-2).rsqrt(),
            self.own: (counts + RATER_SD**-2).rsqrt(),
        }
        maximise(objective, steps, MAX_ITER)
        return self


def held_out_grades(ratings: Ratings, forecast: Normal, fold: Tensor) -> Tensor:
    """[ratings]: log probabilities under cut points that were learnt without the item's `fold`
    [items].
    """
    left_out = (fold % MAX_FITS)[ratings.item]
    fits = torch.arange(int(left_out.max()) + 1, device=fold.device)[:, None]
    cut_points = CutPoints(ratings, len(fits)).fit(ratings, forecast, left_out != fits)
    return cut_points(ratings, forecast).gather(0, left_out[None])[0]


def _cuts(departure: Tensor, levels: Tensor) -> Tensor:
    middle = midpoints(levels)
    cuts = pad(middle.diff() * departure[..., 1:-1].exp(), (1, 0)).cumsum(-1)
    return (
        cuts
        - cuts.mean(-1, keepdim=True)
        + middle.mean()
        + departure[..., :1] * levels.diff().mean()
    )
