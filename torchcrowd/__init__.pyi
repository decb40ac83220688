from . import dtw as dtw
from . import nn as nn
from .data.ratings import Ratings as Ratings
from .dtw.discovery import discover as discover
from .dtw.searching import search as search
from .errors import InputError as InputError
from .events.repertoire import segment as segment
from .evolve.ensemble import ParetoEnsemble as ParetoEnsemble
from .evolve.formulas.transformer import FormulaEvolver as FormulaEvolver
from .evolve.selector import GeneticSelector as GeneticSelector
from .grading.grader import load as load
from .models.crowd_loss import CrowdLoss as CrowdLoss
from .models.dawid_skene import DawidSkene as DawidSkene
from .models.gp.estimators import CrowdGP as CrowdGP
from .models.gp.estimators import MultiTaskGP as MultiTaskGP
from .models.lda import CrowdDiscriminant as CrowdDiscriminant
from .models.logistic.estimators import CrowdSoftmax as CrowdSoftmax
from .models.logistic.estimators import KernelLogistic as KernelLogistic
from .models.logistic.estimators import MajorityLogistic as MajorityLogistic
from .raters.audit import audit_raters as audit_raters
from .raters.simulate import simulate_ratings as simulate_ratings
from .raters.systems import compare_systems as compare_systems
from .review.queue import first_items as first_items
from .review.queue import next_items as next_items
from .runs.launch import run as run

__version__: str
