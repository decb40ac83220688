"""A simulated listener for the tutorials: python answer.py FOLDER_OF_LISTEN_HTML SAVED.csv

It answers every question from truth.csv in the current folder, and writes the file that the page
would save.
"""

import json
import re
import sys
from datetime import UTC, datetime
from pathlib import Path

import pandas as pd


def form_of(folder):
    page = Path(folder, "listen.html").read_text(encoding="utf-8")
    return json.loads(re.search(r'id="form">(.*?)</script>', page)[1])


def heard(span, truth):
    """The label of the sound that shares half of its union with this span, or else a blank."""
    start, end, path = float(span["start"]), float(span["end"]), Path(span["path"]).resolve()
    sounds = truth[[Path(other).resolve() == path for other in truth.path]]
    shared = sounds.end.clip(upper=end) - sounds.start.clip(lower=start)
    union = sounds.end.clip(lower=end) - sounds.start.clip(upper=start)
    return next(iter(sounds.label[shared >= union / 2]), "")


def rate(rows, truth):
    return [row | {"label": truth.set_index("item").label[row["item"]]} for row in rows]


def judge(rows, truth):
    (row,) = rows
    is_right = heard(row, truth) == row["query"]
    return [row | {"label": row["query"] * is_right, "verdict": "yes" if is_right else "no"}]


def name(rows, truth):
    """A cluster is named after its commonest sound, and any other sound is struck out."""
    labels = pd.Series([heard(row, truth) for row in rows])
    common = labels.mode()[0]
    return [
        row | {"label": common, "verdict": "yes"}
        if label and label == common
        else row | {"label": "", "verdict": "no"}
        for row, label in zip(rows, labels, strict=True)
    ]


def main(folder, saved):
    form, truth = form_of(folder), pd.read_csv("truth.csv")
    answer = {"ratings": rate, "verdicts": judge, "names": name}[form["mode"]]
    rows = [row for card in form["cards"] for row in answer(card["rows"], truth)]
    listener = form["annotator"] or "simulated"
    table = pd.DataFrame(rows).assign(
        annotator=listener,
        heard_by=listener,
        listen_page=form["id"],
        timestamp=datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.000Z"),
    )
    table.reindex(columns=form["columns"]).to_csv(saved, index=False)
    print(f"A simulated listener gave {len(form['cards'])} answers, which are in {saved}.")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
