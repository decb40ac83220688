"""Accuracy against the size of the training set."""

import pandas as pd

from torchcrowd.report.page import Picture
from torchcrowd.report.plots import new_figure

NAMES = {"klr": "KLR", "svm": "SVM", "logistic": "logistic regression"}


def learning_curves(curve: pd.DataFrame) -> Picture:
    """A panel per kernel, with logistic regression in each. `curve` has model, kernel, size, accuracy and sd."""
    kernels = curve.loc[curve["model"] == "klr", "kernel"].unique()
    figure, _ = new_figure(3.2 * len(kernels), 3.2, columns=len(kernels))
    for panel, kernel in zip(figure.axes, kernels, strict=True):
        for model, name in NAMES.items():
            line = curve[(curve["model"] == model) & ((curve["kernel"] == kernel) | (model == "logistic"))]
            panel.plot(line["size"], line["accuracy"], ".-", label=name, linewidth=1.3)
            panel.fill_between(line["size"], line["accuracy"] - line["sd"], line["accuracy"] + line["sd"], alpha=0.12)
        panel.set(title=kernel, xlabel="training items per class")
        if panel is not figure.axes[0]:
            panel.sharey(figure.axes[0])
    figure.axes[0].set(ylabel="test accuracy")
    figure.axes[-1].legend(fontsize=8, frameon=False, loc="lower right")
    return Picture(figure, "Lines are means over the splits; bands are one standard deviation either way.")
