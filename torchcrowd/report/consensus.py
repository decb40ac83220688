"""What an `aggregate` run found, from its metrics: the summary, and the scores against gold."""

from typing import Any

import pandas as pd

from torchcrowd.errors import listing
from torchcrowd.evaluation.metrics import format_score
from torchcrowd.report.page import Block, Section, Table, format_cell

LEADING_SCORES = ("accuracy", "rmse")
MOST_NAMED = 3


def summary_table(metrics: dict[str, dict[str, Any]]) -> pd.DataFrame:
    """A column for each entry of `metrics`, which holds one trait's."""
    return pd.DataFrame({name: _summary(found) for name, found in metrics.items()}).rename_axis("result").reset_index()


def gold_section(gold: dict[str, Any], reliability: pd.DataFrame | None) -> Section:
    rows = [
        {"metric": name, "consensus": format_score(score), "plain vote or mean": format_score(gold["plain"][name])}
        for name, score in gold["scores"].items()
    ]
    blocks: list[Block] = [
        f"{gold['items']:,} items have gold, which the fit never saw. The intervals are 95%.",
        Table(pd.DataFrame(rows)),
    ]
    if reliability is not None:
        error, loss = format_cell(gold["calibration_error"]), format_cell(gold["log_loss"])
        blocks += [
            f"Confidence should equal accuracy. The mean gap is {error}; the log loss is {loss}.",
            Table(reliability),
        ]
    return Section("Against gold", blocks)


def _summary(metrics: dict[str, Any]) -> dict[str, str]:
    alpha, gold = metrics["agreement"]["krippendorff_alpha"], metrics.get("gold", {"scores": {}})
    rows = {
        "model": metrics["model"],
        "Krippendorff's alpha": "undefined" if "reason" in alpha else format_score(alpha),
    }
    if metrics["raters"]:
        flagged = [f"{rater} ({verdict})" for rater, verdict in metrics["flagged"].items()]
        names = f": {listing(flagged, MOST_NAMED)}" if flagged else ""
        rows["raters flagged"] = f"{len(flagged):,} of {metrics['raters']:,}{names}"
    for name in LEADING_SCORES:
        if name in gold["scores"]:
            rows[f"{name} on gold"] = format_score(gold["scores"][name])
            rows[f"{name} of the plain {'vote' if name == 'accuracy' else 'mean'}"] = format_score(gold["plain"][name])
    return rows
