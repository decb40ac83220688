"""A belief about each item's truth, from any model, and the table that users get of it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

import numpy as np
import pandas as pd

from torchcrowd.data.ratings import Scale, class_levels


@dataclass(frozen=True, kw_only=True)
class Prediction:
    """`probabilities` is [items, classes], or None on a continuous scale. `expected` and `sd` are [items], or None on
    a nominal scale. `log_likelihood` is [items]: the summed log probability (or density) of the item's ratings, each
    taken alone and given only the features; None if no ratings were given.
    """

    probabilities: np.ndarray | None = None
    expected: np.ndarray | None = None
    sd: np.ndarray | None = None
    log_likelihood: np.ndarray | None = None

    @classmethod
    def of_classes(
        cls, probabilities: np.ndarray, classes: pd.Index, scale: Scale, log_likelihood: np.ndarray | None = None
    ) -> Prediction:
        """On an ordinal scale, `expected` and `sd` are the moments of the class probabilities."""
        prediction = cls(probabilities=probabilities, log_likelihood=log_likelihood)
        if scale != "ordinal":
            return prediction
        levels = class_levels(classes)
        expected = probabilities @ levels
        variance = (probabilities * (levels - expected[:, None]) ** 2).sum(1)
        return replace(prediction, expected=expected, sd=np.sqrt(variance))

    @classmethod
    def merge(cls, parts: Sequence[Prediction], rows: Sequence[np.ndarray]) -> Prediction:
        """Put together predictions for disjoint sets of rows, given as positions, in the order of the positions."""
        order = np.argsort(np.concatenate(rows))
        return cls(
            **{name: np.concatenate([part._arrays()[name] for part in parts])[order] for name in parts[0]._arrays()}
        )

    def __getitem__(self, rows: np.ndarray | slice) -> Prediction:
        return Prediction(**{name: values[rows] for name, values in self._arrays().items()})

    def to_frame(self, items: pd.Index, classes: pd.Index | None) -> pd.DataFrame:
        """The columns that consensus.csv, held_out.csv and predictions.csv share."""
        columns: dict[str, object] = {"item": items, "label": self.expected}
        parts = []
        if classes is not None and self.probabilities is not None:
            best = self.probabilities.argmax(1)
            columns["label"], columns["confidence"] = classes[best], self.probabilities[np.arange(len(best)), best]
            parts.append(pd.DataFrame(self.probabilities.copy(), columns=[f"p_{name}" for name in classes], copy=False))
        if self.expected is not None:
            parts.append(pd.DataFrame({"expected": self.expected, "sd": self.sd}))
        return pd.concat([pd.DataFrame(columns), *parts], axis=1)

    def _arrays(self) -> dict[str, np.ndarray]:
        return {
            entry.name: getattr(self, entry.name) for entry in fields(self) if getattr(self, entry.name) is not None
        }
