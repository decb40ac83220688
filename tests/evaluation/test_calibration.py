import numpy as np
import pytest
from sklearn.metrics import log_loss

from torchcrowd.evaluation.metrics import calibration_scores


def test_scores_on_a_worked_example():
    probabilities, truth = (
        np.array([[0.65, 0.35], [0.35, 0.65], [0.08, 0.92], [0.0, 1.0]]),
        np.array([0, 0, 1, 1]),
    )
    wanted = {"log_loss": log_loss(truth, probabilities), "calibration_error": (0.15 + 0.04) / 2}
    assert calibration_scores(probabilities, truth) == pytest.approx(wanted)
