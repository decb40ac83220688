"""Cross-validate `evolve`'s tree on three small sets, on the calls as recorded and as heard from
further away.

Usage: scripts/study species [SET ...]
"""

import sys
import tempfile
import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd
import soundfile
from benchmarks.harness import data_set
from sklearn.model_selection import StratifiedKFold

import torchcrowd
from torchcrowd import FormulaEvolver
from torchcrowd.data.audio import Clip
from torchcrowd.evolve.formulas.protocol import mfcc_statistics, readable_tree
from torchcrowd.features.formulas.formula_set import call_list

FOLDS, ROUNDS = 3, 4
GAIN, SNR_DB, SHIFT = 0.1, 20, 0.1


def read_calls(folder: Path) -> pd.DataFrame:
    calls = pd.read_csv(folder / "manifest.csv", dtype={"label": str})
    if "social_scale" in calls:  # the other parakeet calls are labelled by flock or site
        calls = calls[calls.social_scale == "Individual"].reset_index(drop=True)
    return calls[["item", "start", "end", "label"]].assign(
        path=[folder.absolute() / path for path in calls.path]
    )


def distant(calls: pd.DataFrame, folder: Path) -> pd.DataFrame:
    """Each recording 20 dB down under white noise, with each end of its call moved by up to a tenth
    of the call.
    """
    rng, rows = np.random.default_rng(0), []
    for call in calls.itertuples():
        signal, rate = soundfile.read(call.path)
        noise_rms = signal[round(call.start * rate) : round(call.end * rate)].std() * 10 ** (
            -SNR_DB / 20
        )
        path = folder / f"far-{call.item}.wav"
        soundfile.write(
            path, GAIN * (signal + rng.normal(0, noise_rms, len(signal))), rate, "FLOAT"
        )
        edges = np.array([call.start, call.end]) + rng.uniform(-SHIFT, SHIFT, 2) * (
            call.end - call.start
        )
        rows.append((path.stem, *edges.clip(0, len(signal) / rate), call.label, path))
    return pd.DataFrame(rows, columns=calls.columns)


def study(folder: Path, scratch: Path) -> pd.Series:
    """Accuracy by model and condition. Every model learns from near calls only."""
    near = read_calls(folder)
    calls = pd.concat([near, distant(near, scratch)], ignore_index=True)
    clips = [Clip(call.item, call.path, call.start, call.end) for call in calls.itertuples()]
    labels, classes = pd.factorize(calls.label)
    calls.drop(columns="label").to_csv(scratch / "all.csv", index=False)
    right: dict[tuple[str, str], float] = defaultdict(float)
    for fold, (train, test) in enumerate(
        StratifiedKFold(FOLDS, shuffle=True, random_state=0).split(near, near.label)
    ):
        features = {}
        for name, robust in [("tree", True), ("tree, --robust false", False)]:
            evolver = FormulaEvolver(4, rounds=ROUNDS, robust=robust).fit(
                [clips[row] for row in train], labels[train]
            )
            features[name] = evolver.transform(clips)
        rate = evolver.formulas_.rate
        features["tree on MFCCs"] = mfcc_statistics(call_list(clips, rate), rate)
        calls.loc[train].to_csv(scratch / "train.csv", index=False)
        model = torchcrowd.run(
            "train", audio=scratch / "train.csv", folds=0, out=scratch / f"model{fold}"
        )
        said = (
            torchcrowd.load(model).predict(audio=scratch / "all.csv").label.astype(str).to_numpy()
        )
        for condition, tested in [("near", test), ("far", test + len(near))]:
            rows = np.r_[train, tested]
            for name, values in features.items():
                tree = readable_tree(
                    pd.DataFrame(values[rows]), labels[rows], classes, np.isin(rows, tested), seed=0
                )
                right[name, condition] += np.trace(tree.scores.confusion)
            right["default train", condition] += (said[tested] == calls.label[tested]).sum()
    return pd.Series(right) / len(near)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".*unlike the training data")  # the far calls are meant to be
    for name in sys.argv[1:] or ["parakeet", "hermit", "bats"]:
        with tempfile.TemporaryDirectory() as scratch:
            accuracy = study(data_set(name), Path(scratch))
        print(name, accuracy.unstack()[["near", "far"]].round(2), sep="\n", flush=True)
