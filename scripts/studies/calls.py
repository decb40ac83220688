"""Evolve on half of the finch's songs, and run the parrot paper's protocol on the other half.

Usage: scripts/study calls [SEED ...]
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from benchmarks.harness import data_set

import torchcrowd
from torchcrowd.data.audio import Clip
from torchcrowd.evolve.formulas.protocol import FEATURE_COUNTS, mfcc_statistics, tree_protocol
from torchcrowd.features.formulas.formula_set import FormulaSet, call_list


def study(folder: Path, seed: int, scratch: Path) -> dict[str, float]:
    """Odd seeds swap the halves."""
    calls = pd.read_csv(folder / "manifest.csv")
    calls["path"] = [folder.absolute() / path for path in calls.path]
    seen = calls.group.isin(sorted(calls.group.unique())[seed % 2 :: 2])
    calls[seen].to_csv(scratch / "seen.csv", index=False)
    start = time.perf_counter()
    formulas = FormulaSet.read(
        torchcrowd.run("evolve", audio=scratch / "seen.csv", seed=seed, out=scratch / "run")
    )
    seconds = time.perf_counter() - start

    clips = [Clip(call.item, call.path, call.start, call.end) for call in calls[~seen].itertuples()]
    classes, labels = np.unique(calls.label[~seen], return_inverse=True)
    values = formulas.evaluate(clips).to_numpy()
    sets = {f"{count} formulas": values[:, :count] for count in FEATURE_COUNTS}
    sets["20 MFCC statistics"] = mfcc_statistics(call_list(clips, formulas.rate), formulas.rate)
    scores = {
        name: tree_protocol(features, labels, len(classes)).macro_f.mean()
        for name, features in sets.items()
    }
    return {"seed": seed, **scores, "seconds": seconds}


if __name__ == "__main__":
    rows = []
    for seed in map(int, sys.argv[1:] or "012"):
        with tempfile.TemporaryDirectory() as scratch:
            rows.append(study(data_set("finch"), seed, Path(scratch)))
    print(pd.DataFrame(rows).round(3).to_string(index=False))
