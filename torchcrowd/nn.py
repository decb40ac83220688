"""The torch modules that the estimators are made of, for your own training loop.

A predictor maps features to a belief about the truth, and a rater model gives the likelihood of the
ratings for each possible truth. `CrowdLoss` holds a rater model, and scores any predictor's output
against the ratings. `CallDetector` is a predictor for each frame of a waveform.
"""

from torchcrowd.events.network import CallDetector
from torchcrowd.models.crowd_loss import CrowdLoss
from torchcrowd.models.gp.likelihood import CrowdMarginalLogLikelihood, RaterLikelihood
from torchcrowd.models.gp.model import PriorGP
from torchcrowd.models.gp.posterior import PosteriorGP
from torchcrowd.models.predictors import KernelSoftmax, LinearSoftmax
from torchcrowd.models.preferences import PreferenceRaters
from torchcrowd.models.transcripts import TranscriptRaters
from torchcrowd.raters.base import RaterModel
from torchcrowd.raters.categorical import ExactLabels, Glad, Mace, OneCoin
from torchcrowd.raters.confusion import MarkRaters, OrdinalRaters, PlainConfusion, ShrunkConfusion
from torchcrowd.raters.gaussian import GaussianRaters

__all__ = [
    "CallDetector",
    "CrowdLoss",
    "CrowdMarginalLogLikelihood",
    "ExactLabels",
    "GaussianRaters",
    "Glad",
    "KernelSoftmax",
    "LinearSoftmax",
    "Mace",
    "MarkRaters",
    "OneCoin",
    "OrdinalRaters",
    "PlainConfusion",
    "PosteriorGP",
    "PreferenceRaters",
    "PriorGP",
    "RaterLikelihood",
    "RaterModel",
    "ShrunkConfusion",
    "TranscriptRaters",
]
