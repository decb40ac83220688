import numpy as np
import pytest
from sklearn.metrics import log_loss

from torchcrowd.evaluation.metrics import calibration_scores


def test_scores_on_a_worked_example():
    chances, truth = (
        np.array([[0.65, 0.35], [0.35, 0.65], [0.08, 0.92], [0.0, 1.0]]),
        np.array([0, 0, 1, 1]),
    )
    wanted = {"log_loss": log_loss(truth, chances), "calibration_error": (0.15 + 0.04) / 2}
    assert calibration_scores(chances, truth) == pytest.approx(wanted)
