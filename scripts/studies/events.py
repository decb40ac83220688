"""Event F of `segment`, `predict --detect` and `search` on whole recordings whose calls are
annotated.

Usage: scripts/study events [SET ...]
"""

import json
import sys
import tempfile
from pathlib import Path

import pandas as pd
from benchmarks.harness import data_set

import torchcrowd

SETS = ["finch", "canary", "meerkat", "hermit", "parakeet", "bats"]
EXAMPLES = 2  # of each label, for `search`


def study(folder: Path, scratch: Path) -> dict[str, float]:
    """Calls without types count as one class, which only `search` is given."""
    calls = pd.read_csv(folder / "manifest.csv", dtype={"label": str})
    if "social_scale" in calls:  # the other parakeet calls are labelled by flock or site
        calls = calls[calls.social_scale == "Individual"]
    calls = calls.assign(
        path=[folder / path for path in calls.path], label=calls.get("label", "call")
    )
    calls = calls[["item", "path", "start", "end", "label"]]

    def saved(name: str, table: pd.DataFrame) -> Path:
        table.to_csv(scratch / f"{name}.csv", index=False)
        return scratch / f"{name}.csv"

    def scores(command: str, annotated: pd.DataFrame, **flags) -> dict[str, float]:
        recordings = saved("recordings", annotated[["path"]].drop_duplicates())
        run = torchcrowd.run(
            command, audio=recordings, gold=saved("gold", annotated), out=scratch / command, **flags
        )
        return json.loads((run / "metrics.json").read_bytes())

    examples = calls.sample(frac=1, random_state=0).groupby("label").head(EXAMPLES)
    found = {
        "segment": scores("segment", calls)["event_f"],
        "search": scores("search", calls, queries=saved("examples", examples))["labelled_event_f"],
    }
    if calls.label.nunique() > 1:
        seen = calls.path.isin(sorted(calls.path.unique())[::2])
        model = torchcrowd.run(
            "train", audio=saved("seen", calls[seen]), folds=0, out=scratch / "model"
        )
        found["predict --detect"] = scores("predict", calls[~seen], run=model, detect=True)[
            "labelled_event_f"
        ]
    return found


if __name__ == "__main__":
    columns = {}
    for name in sys.argv[1:] or SETS:
        with tempfile.TemporaryDirectory() as scratch:
            columns[name] = study(data_set(name), Path(scratch))
    print(pd.DataFrame(columns).round(3).to_string(na_rep=""))
