"""The audit as report sections: agreement, a card per rater, the items to review, and scores
against gold.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch

from torchcrowd.data.audio import Clip
from torchcrowd.data.ratings import Ratings
from torchcrowd.errors import listing
from torchcrowd.evaluation.metrics import format_score
from torchcrowd.raters.audit import Audit
from torchcrowd.report.charts import calibration_chart, interval_chart
from torchcrowd.report.page import Block, Card, Drawing, Heatmap, Section, Tabular, format_cell

MAX_CARDS = 24
MAX_HEATMAP_CLASSES = 12
MAX_REVIEWED = 12
MAX_ANSWERS_SHOWN = 8
MAX_NAMED = 3

AGREEMENT_NAMES = {
    "krippendorff_alpha": "Krippendorff's alpha",
    "fleiss_kappa": "Fleiss' kappa",
    "icc1": "ICC(1,1): one rater",
    "icc1k": "ICC(1,k): the raters' mean",
    "icc2": "ICC(2,1): one rater",
    "icc2k": "ICC(2,k): the raters' mean",
    "icc3": "ICC(3,1): one of these raters, bias aside",
    "icc3k": "ICC(3,k): these raters' mean, bias aside",
    "retest_alpha": "Intra-rater alpha: each rater with their own retests",
}
WITH_INTERVALS = ("accuracy", "sensitivity", "specificity", "noise", "bias", "slope")
LEADING_SCORES = ("accuracy", "rmse")


def rater_sections(
    audit: Audit, ratings: Ratings, clips: Mapping[Any, Clip] | None = None
) -> list[Section]:
    """Nothing for plain labels, and no cards for vote counts.

    `clips`, by item id, give the disputed items a player.
    """
    if ratings.anonymous and ratings.totals().max() <= 1:
        return []
    cards = [] if ratings.anonymous else [_raters_section(audit, ratings)]
    return [_agreement_section(audit), *cards, _review_section(audit, ratings, clips)]


def summary_table(metrics: dict[str, dict[str, Any]]) -> pd.DataFrame:
    """A column for each entry of `metrics`, which holds one trait's."""
    columns = {name: _summary(found) for name, found in metrics.items()}
    return pd.DataFrame(columns).rename_axis("result").reset_index()


def gold_section(gold: dict[str, Any], reliability: pd.DataFrame | None) -> Section:
    rows = [
        {
            "metric": name,
            "consensus": format_score(score),
            "plain vote or mean": format_score(gold["plain"][name]),
        }
        for name, score in gold["scores"].items()
    ]
    blocks: list[Block] = [
        f"{gold['items']:,} items have gold, which the fit never saw. The intervals are 95%.",
        Tabular(pd.DataFrame(rows)),
    ]
    if reliability is not None:
        error, loss = format_cell(gold["calibration_error"]), format_cell(gold["log_loss"])
        legend = (
            f"Confidence should equal accuracy. The mean gap is {error}; the log loss is {loss}."
        )
        blocks += [
            legend,
            Drawing(calibration_chart(reliability), "calibration", "Larger dots hold more items."),
            Tabular(reliability),
        ]
    return Section("Against gold", blocks)


def _agreement_section(audit: Audit) -> Section:
    rows = [
        {
            "statistic": AGREEMENT_NAMES[name],
            "value (95% interval)": found.get("reason") or format_score(found),
        }
        for name, found in audit.agreement.items()
    ]
    legend = "1 is perfect agreement and 0 is chance. Between raters, retests are left out."
    return Section("Agreement", [legend, Tabular(pd.DataFrame(rows))])


def _raters_section(audit: Audit, ratings: Ratings) -> Section:
    table = audit.annotators
    verdicts = ", ".join(
        f"{count:,} {verdict}" for verdict, count in table["verdict"].value_counts().items()
    )
    blocks: list[Block] = [
        f"Verdicts: {verdicts}. Raters are measured against the consensus, with 95% intervals."
    ]
    blocks += audit.notes
    if ratings.scale != "nominal":
        blocks.append(
            "Bias is a rater's offset from the average rater on the same items. Slope is how far "
            "their answers move when the consensus moves by 1, and noise is their SD about that "
            "line."
        )
    if ratings.class_count == 2:
        blocks.append(f"Sensitivity is the accuracy on the class {ratings.classes[1]}.")  # type: ignore[index]
    blocks += _all_raters(audit)
    if len(table) > MAX_CARDS:
        flagged = table["verdict"].isin(audit.alerts)
        others = table[~flagged]
        alerts = table[flagged].nlargest(max(MAX_CARDS // 2, MAX_CARDS - len(others)), "ratings")
        table = pd.concat([alerts, others.nlargest(MAX_CARDS - len(alerts), "ratings")])
        blocks.append(
            "The busiest of the flagged raters, then of the others. annotators.csv lists them all."
        )
    cards = [
        _card(rater, _confusion(audit, row, ratings), audit.alerts)
        for row, rater in table.iterrows()
    ]
    return Section("Raters", [*blocks, *cards])


def _all_raters(audit: Audit) -> list[Block]:
    table = audit.annotators
    if "noise" in table:
        panels, table = ["noise", "bias"], table.sort_values("noise", ascending=False)
    elif "accuracy" in table:
        panels, table = ["accuracy"], table.sort_values("accuracy")
    else:
        return []
    chart = interval_chart(
        table, table["annotator"].tolist(), panels, table["verdict"].isin(audit.alerts).tolist()
    )
    caption = f"All {len(table):,} raters, the worst in {panels[0]} first. The flagged are red."
    # The sentence below the plot also starts the cards on a new row.
    return [Drawing(chart, "all raters", caption), "Each card is a rater."]


def _card(rater: pd.Series, confusion: list[Block], alerts: tuple[str, ...]) -> Card:
    lines = [f"{rater['ratings']:,} ratings" + (f"; {rater['detail']}" if rater["detail"] else "")]
    for name in WITH_INTERVALS:
        if pd.notna(rater.get(f"{name}_low")):
            value, low, high = _numbers(*(rater[name + suffix] for suffix in ("", "_low", "_high")))
            lines.append(f"{name.capitalize()} {value} ({low} to {high})")
    if rater.get("retests"):
        found = {name: rater.get(f"retest_{name.lower()}") for name in ("alpha", "agreement", "SD")}
        parts = [f"{name} {_numbers(value)[0]}" for name, value in found.items() if pd.notna(value)]
        lines.append(f"{rater['retests']:,} retests: {', '.join(parts)}")
    return Card(
        str(rater["annotator"]), [*lines, *confusion], rater["verdict"], rater["verdict"] in alerts
    )


def _numbers(*values: float) -> list[str]:
    """All to the same decimal place, which gives the largest two or three digits."""
    largest = max(map(abs, values))
    digits = int(np.floor(np.log10(largest))) if 0 < largest < np.inf else 0
    return [f"{value:z.{max(0, (1 if digits < 0 else 2) - digits)}f}" for value in values]


def _confusion(audit: Audit, row: int, ratings: Ratings) -> list[Block]:
    if (
        audit.counts is None
        or ratings.class_count > MAX_HEATMAP_CLASSES
        or not audit.counts[row].any()
    ):
        return []
    return [
        Heatmap(
            pd.DataFrame(audit.counts[row], ratings.classes, ratings.classes), "consensus", "said"
        )
    ]


def _review_section(audit: Audit, ratings: Ratings, clips: Mapping[Any, Clip] | None) -> Section:
    table = audit.review.head(MAX_REVIEWED).drop(columns=["priority", "disagreement", "doubt"])
    shown = ratings.to("cpu")
    rows = ratings.items.get_indexer(table["item"])
    given = shown.where(torch.isin(shown.item, torch.tensor(rows))).to_frame()
    answers = {
        item: _answers(part, ratings.classes is None)
        for item, part in given.groupby("item", sort=False)
    }
    table = table.assign(answers=[answers.get(item, "") for item in table["item"]])
    if clips is not None:
        table["listen"] = [clips.get(item) for item in table["item"]]
    legend = "Another rating would help these most. review.csv ranks them all."
    return Section("Most disputed items", [legend, Tabular(table)])


def _answers(given: pd.DataFrame, numbers: bool) -> str:
    counts = given["count"] if "count" in given else pd.Series(1, given.index)
    totals = counts.groupby(given["label"]).sum()
    totals = totals if numbers else totals.sort_values(ascending=False, kind="stable")
    parts = [
        format_cell(label) + (f" (×{total:g})" if total != 1 else "")
        for label, total in totals.items()
    ]
    return listing(parts, MAX_ANSWERS_SHOWN)


def _summary(metrics: dict[str, Any]) -> dict[str, str]:
    alpha = metrics["agreement"]["krippendorff_alpha"]
    gold = metrics.get("gold", {"scores": {}})
    rows = {
        "model": metrics["model"],
        "Krippendorff's alpha": "undefined" if "reason" in alpha else format_score(alpha),
    }
    if metrics["raters"]:
        flagged = [f"{rater} ({verdict})" for rater, verdict in metrics["flagged"].items()]
        names = f": {listing(flagged, MAX_NAMED)}" if flagged else ""
        rows["raters flagged"] = f"{len(flagged):,} of {metrics['raters']:,}{names}"
    for name in LEADING_SCORES:
        if name in gold["scores"]:
            rows[f"{name} on gold"] = format_score(gold["scores"][name])
            rows[f"{name} of the plain {'vote' if name == 'accuracy' else 'mean'}"] = format_score(
                gold["plain"][name]
            )
    return rows
