"""Event F of `train --detect true`, trained on every second recording and scored on the others.

With --five, it and `search` are given only the first five marks of a class. BIRDNET_MODEL adds
BirdNET for `soundscape`.

Usage: scripts/study detector [--five] [SET ...]
"""

import os
import sys
import tempfile
from pathlib import Path

import pandas as pd
from benchmarks.harness import data_set
from sklearn.metrics import average_precision_score

import torchcrowd
from torchcrowd.events.learning import FIELD_IOU
from torchcrowd.events.scoring import MIN_IOU, match_events

SETS = ["soundscape", "meerkat", "finch", "canary", "hermit", "bats"]
CLEAN = ("finch", "canary")  # their marks are exact


def study(name: str, five: bool, scratch: Path, **flags) -> dict[str, float]:
    folder = data_set(name)
    marks = pd.read_csv(folder / "manifest.csv", dtype={"label": str})
    marks = marks.assign(path=[str(folder / path) for path in marks.path])
    marks = marks.assign(label=marks.get("label", "call"))[["path", "start", "end", "label"]]
    is_seen = marks.path.isin(sorted(marks.path.unique(), key=lambda path: Path(path).stem)[::2])
    seen, truth = marks[is_seen], marks[~is_seen].dropna(subset="start")
    if five:
        seen = seen.sort_values(["path", "start"]).groupby("label").head(5)
    seen.to_csv(scratch / "seen.csv", index=False)
    marks.loc[~is_seen, ["path"]].drop_duplicates().to_csv(scratch / "new.csv", index=False)

    def event_f(run: Path, *keys: str) -> float:
        events = pd.read_csv(run / "events.csv", dtype={"label": str})
        match = match_events(
            events, truth, ["path", *keys], MIN_IOU if name in CLEAN else FIELD_IOU
        )
        return 2 * (match >= 0).sum() / (len(events) + len(truth))

    new = {"audio": scratch / "new.csv"}
    model = torchcrowd.run(
        "train", audio=scratch / "seen.csv", detect=True, folds=0, out=scratch / "model", **flags
    )
    scan = torchcrowd.run("predict", run=model, detect=True, out=scratch / "scan", **new)
    scores = {"F": event_f(scan), "labelled F": event_f(scan, "label")}
    if five:
        search = torchcrowd.run("search", queries=scratch / "seen.csv", out=scratch / "hits", **new)
        return scores | {"search F": event_f(search), "search labelled F": event_f(search, "label")}
    recordings = pd.read_csv(scan / "recordings.csv")
    paths = pd.read_csv(scratch / "new.csv").path
    precisions = [
        average_precision_score(paths.isin(held.path), recordings[f"p_{label}"])
        for label, held in truth.groupby("label")
        if f"p_{label}" in recordings
    ]
    return scores | {"recordings' mean average precision": sum(precisions) / len(precisions)}


if __name__ == "__main__":
    five = "--five" in sys.argv
    runs = [(name, {}) for name in [word for word in sys.argv[1:] if word != "--five"] or SETS]
    if ("soundscape", {}) in runs and (birdnet := os.environ.get("BIRDNET_MODEL")):
        runs.append(("soundscape", {"encoder": birdnet}))
    for name, flags in runs:
        with tempfile.TemporaryDirectory() as scratch:
            scores = study(name, five, Path(scratch), **flags)
        figures = ", ".join(f"{measure} {value:.3f}" for measure, value in scores.items())
        print(f"{name}{' with BirdNET' if flags else ''}: {figures}", flush=True)
