"""Whether confidence means what it says, judged against known classes."""

import numpy as np
import pandas as pd

BINS = 10
LEAST_PROBABILITY = 1e-12


def reliability_table(probabilities: np.ndarray, truth: np.ndarray) -> pd.DataFrame:
    """By tenth of confidence: the number of `items`, their mean `confidence`, and their `accuracy`."""
    answers = pd.DataFrame({"confidence": probabilities.max(1), "accuracy": probabilities.argmax(1) == truth})
    bins = answers.groupby(np.minimum(answers["confidence"] * BINS, BINS - 1).astype(int).to_numpy())
    return bins.mean().assign(items=bins.size())[["items", "confidence", "accuracy"]]


def calibration_scores(probabilities: np.ndarray, truth: np.ndarray) -> dict[str, float]:
    """Log loss and expected calibration error of `probabilities` [items, classes], given class positions [items]."""
    table = reliability_table(probabilities, truth)
    of_truth = probabilities[np.arange(len(truth)), truth]
    return {
        "log_loss": float(-np.log(of_truth.clip(LEAST_PROBABILITY)).mean()),
        "calibration_error": float(np.average((table["confidence"] - table["accuracy"]).abs(), weights=table["items"])),
    }
