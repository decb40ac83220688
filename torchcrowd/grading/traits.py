"""Tables of one trait, or of several under a `trait` column."""

import pandas as pd

from torchcrowd.data.sheets.layouts import ONLY_TRAIT


def stack_traits(frames: dict[str, pd.DataFrame]) -> pd.DataFrame:
    """Named traits go one below the other, with `trait` after the columns that say whose row it is."""
    if list(frames) == [ONLY_TRAIT]:
        return frames[ONLY_TRAIT]
    # As objects, whole-number grades of one trait do not turn into floats beside another's
    # measurements.
    parts = [
        frame.astype({"label": object}) if "label" in frame else frame for frame in frames.values()
    ]
    stacked = pd.concat(parts, ignore_index=True)
    names = [trait for trait, frame in frames.items() for _ in range(len(frame))]
    stacked.insert(2 if {"ratings", "importance"} & set(stacked.columns[:2]) else 1, "trait", names)
    return stacked
