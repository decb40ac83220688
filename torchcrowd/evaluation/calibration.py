"""Whether confidence means what it says, judged against known classes."""

import numpy as np
import pandas as pd

BINS = 10
LEAST_PROBABILITY = 1e-12


def reliability_table(probabilities: np.ndarray, truth: np.ndarray, said: np.ndarray | None = None) -> pd.DataFrame:
    """By tenth of confidence: the number of `items`, their mean `confidence`, and their `accuracy`.

    `said` [items] holds the labels given, by default the likeliest classes.
    """
    said = probabilities.argmax(1) if said is None else said
    answers = pd.DataFrame({"confidence": probabilities[np.arange(len(said)), said], "accuracy": said == truth})
    bins = answers.groupby(np.minimum(answers["confidence"] * BINS, BINS - 1).astype(int).to_numpy())
    return bins.mean().assign(items=bins.size())[["items", "confidence", "accuracy"]]


def calibration_scores(
    probabilities: np.ndarray, truth: np.ndarray, said: np.ndarray | None = None
) -> dict[str, float]:
    """Log loss and expected calibration error of `probabilities` [items, classes], given class positions [items]."""
    table = reliability_table(probabilities, truth, said)
    of_truth = probabilities[np.arange(len(truth)), truth]
    return {
        "log_loss": float(-np.log(of_truth.clip(LEAST_PROBABILITY)).mean()),
        "calibration_error": float(np.average((table["confidence"] - table["accuracy"]).abs(), weights=table["items"])),
    }
