"""Report sections on ratings: the audit, scores against gold, and a listening test's systems."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from torchcrowd.data.audio import Clip
from torchcrowd.data.ratings import Ratings
from torchcrowd.data.spans import span_clips
from torchcrowd.errors import listing
from torchcrowd.evaluation.metrics import format_score
from torchcrowd.events.marks import TimeMarks
from torchcrowd.raters.audit import FAULTS, AnswerAudit, Audit
from torchcrowd.raters.dependence import first_ratings
from torchcrowd.raters.systems import Comparison
from torchcrowd.report.excerpts import Spectrogram
from torchcrowd.report.figures import Picture, calibration_picture, interval_figure
from torchcrowd.report.page import Block, Card, Heatmap, Section, Tabular, format_cell
from torchcrowd.report.spans import MAX_STRETCH, STRETCHES_DRAWN

MAX_CARDS = 24
MAX_HEATMAP_CLASSES = 12
MAX_REVIEWED = 12
MAX_ANSWERS_SHOWN = 8
MAX_NAMED = 3
MAX_CONTRASTS = 30
EVENTS_A_STRETCH, MAX_PICTURES = 12, 6

AGREEMENT_NAMES = {
    "pairwise_event_f": "Event F",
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
WITH_INTERVALS = "accuracy sensitivity specificity noise bias slope keenness side"
# Each with the plain rule that it is set against.
LEADING_SCORES = {
    "accuracy": "vote",
    "rmse": "mean",
    "rank_correlation": "share of wins",
    "word_error": "first transcript",
}


def rater_sections(
    audit: Audit, ratings: Ratings, clips: Mapping[Any, Clip] | None = None
) -> list[Section]:
    """Plain labels have no audit, and vote counts no cards.

    `clips`, by item id, give the disputed items a player.
    """
    if ratings.anonymous and ratings.totals().max() <= 1:
        finding = "Each item has one label and no named rater, so there is nothing to compare."
        advice = "To measure the labels' quality, have some items rated by two people."
        return [Section("Agreement", [finding], finding, advice)]
    cards = [] if ratings.anonymous else [_raters_section(audit, ratings)]
    return [_agreement_section(audit, len(ratings)), *cards, _review_section(audit, ratings, clips)]


def answer_sections(
    audit: AnswerAudit, items: int, review_legend: str, rater_legend: str, charted: list[str]
) -> list[Section]:
    """For answers that are no ratings. `charted` are columns of the raters' table."""
    sections = [
        _agreement_section(audit, items),
        Section("Most in doubt", [review_legend, Tabular(audit.review.head(MAX_REVIEWED))]),
    ]
    if len(audit.annotators):
        sections.append(_verdicts_section(audit.annotators, [rater_legend], charted))
    return sections


def marks_sections(fit: TimeMarks) -> list[Section]:
    """Of `aggregate` on time marks."""
    scores = {
        AGREEMENT_NAMES[name]: score.get("reason") or format_score(score)
        for name, score in fit.agreement_.items()
    }
    finding = (
        f"The marks give {len(fit.consensus_):,} events, and {len(fit.rejected_):,} more are "
        f"rejected. Event F between annotators: {scores['Event F']}."
    )
    advice = "Take the events from consensus.csv. Check the most disputed stretches, below."
    agreement: list[Block] = [
        "Event F is the chance that an event marked by one annotator is marked by another. The "
        "others measure agreement on its label. The intervals are 95%.",
        Tabular(pd.DataFrame(scores.items(), columns=["statistic", "value"])),
    ]
    mistakes = fit.confusions_.query("truth != label and count >= 1").nlargest(
        MAX_REVIEWED, "count"
    )
    annotators: list[Block] = [
        "Recall allows for the events that everyone missed. Offsets are in seconds, and positive "
        "is late.",
        Tabular(fit.annotators_),
    ]
    if len(mistakes):
        annotators.append(Tabular(mistakes, "The commonest confusions"))

    events = pd.concat([fit.consensus_, fit.rejected_]).sort_index()
    seconds = min(EVENTS_A_STRETCH * fit.width_, MAX_STRETCH)
    doubt = 1 - np.maximum(events.confidence, 1 - events.p_event)
    stretches = doubt.groupby([events.path, events.start // seconds * seconds]).sum()
    cards = []
    for path, start in stretches.nlargest(STRETCHES_DRAWN).index:
        stretch = Clip("", Path(path), max(start - seconds / 4, 0), start + 1.25 * seconds)
        marks, found, candidates = (
            spans[(spans.path == path) & (spans.end >= stretch.start) & (spans.start < stretch.end)]
            for spans in (fit.marks_, fit.consensus_, events)
        )
        pictures = [
            Spectrogram(stretch, span_clips(spans.assign(item=spans.label)), name)
            for name, spans in [("Consensus", found), *marks.groupby("annotator")][:MAX_PICTURES]
        ]
        table = candidates[["start", "end", "label", "confidence", "marks", "annotators"]]
        cards.append(Card(Path(path).name, [*pictures, stretch, Tabular(table)]))
    return [
        Section("Agreement", agreement, finding, advice),
        Section("Annotators", annotators),
        Section("The most disputed stretches", cards),
    ]


def summary_table(metrics: dict[str, dict[str, Any]]) -> pd.DataFrame:
    """A column for each entry of `metrics`, which holds one trait's."""
    columns = {name: _summary(trait) for name, trait in metrics.items()}
    return pd.DataFrame(columns).rename_axis("result").reset_index()


def gold_section(gold: dict[str, Any], reliability: pd.DataFrame | None) -> Section:
    rows = [
        (name, format_score(score), format_score(gold["plain"][name]))
        for name, score in gold["scores"].items()
    ]
    blocks: list[Block] = [
        f"{gold['items']:,} items have gold, which the fit never saw. The intervals are 95%.",
        Tabular(pd.DataFrame(rows, columns=["metric", "consensus", "plain vote or mean"])),
    ]
    if reliability is not None:
        blocks += [
            "Confidence should equal accuracy. The mean gap is "
            f"{format_cell(gold['calibration_error'])}; the log loss is "
            f"{format_cell(gold['log_loss'])}.",
            calibration_picture(reliability, "calibration"),
            Tabular(reliability),
        ]
    name = next(name for name in LEADING_SCORES if name in gold["scores"])
    finding = (
        f"On {gold['items']:,} items with a known answer, the {name} of the consensus is "
        f"{format_score(gold['scores'][name])}, and that of the plain {LEADING_SCORES[name]} is "
        f"{gold['plain'][name]['value']:.3f}."
    )
    return Section("Against gold", blocks, finding)


def describe_pairing(comparison: Comparison) -> str:
    column, group = comparison.means.columns[0], comparison.group
    if group is None:
        return "No items are paired: each is taken to be unrelated to the others."
    if not comparison.paired:
        return (
            f"The items are grouped by {group}, and not paired: each group has a single {column}."
        )
    return (
        f"The items are paired by {group}: {comparison.paired:,} groups have more than one "
        f"{column}."
    )


def describe_comparison(comparison: Comparison) -> str:
    """As a paper would."""
    estimates = "means" if "mean" in comparison.means else "shares"
    samples = " and ".join(f"{count:,} {name}" for name, count in comparison.samples.items())
    return (
        f"{describe_pairing(comparison)} The {estimates} by {comparison.means.columns[0]} come "
        f"from a linear mixed model with random intercepts for the {samples}. Their 95% intervals "
        "are cluster-robust over those, with Satterthwaite's degrees of freedom. The p-values of "
        "the pairwise differences are adjusted by Holm's method."
    )


def systems_section(comparison: Comparison, method: str) -> Section:
    means, contrasts = comparison.means, comparison.contrasts
    keys = [means.columns[0], *means.filter(["class"])]
    estimate = "mean" if "mean" in means else "share"
    names = means[keys].astype(str).agg(": ".join, axis=1)
    chart = interval_figure(means.filter(like=estimate), names, estimate)
    picture = Picture(chart, "With 95% intervals.", f"{estimate}s")
    blocks: list[Block] = [method, picture, Tabular(means)]
    ranked = means[estimate].set_axis(names)
    finding = (
        f"By {keys[0]}, the {estimate} is highest for {ranked.idxmax()} ({ranked.max():.3g}) and "
        f"lowest for {ranked.idxmin()} ({ranked.min():.3g})."
    )
    if len(contrasts):
        clear = f"{(contrasts['p_holm'] < 0.05).sum():,} of {len(contrasts):,}"
        finding += f" {clear} pairs differ by more than chance would explain."
        legend = f"{clear} differences have p_holm under 0.05. Each interval is for one pair."
        if len(contrasts) > MAX_CONTRASTS:
            contrasts = contrasts.drop_duplicates(keys)
            legend += " Here each is set against the next; the file of contrasts has all pairs."
        p_values = contrasts[["p", "p_holm"]].map(lambda p: "<0.001" if p < 0.001 else p)
        blocks += [legend, Tabular(contrasts.assign(**p_values))]
    advice = "Before you rank two of them, check below that their p_holm is under 0.05."
    return Section(f"By {keys[0]}", blocks, finding, advice)


def _agreement_section(audit: Audit | AnswerAudit, items: int) -> Section:
    rows = [
        (AGREEMENT_NAMES[name], statistic.get("reason") or format_score(statistic))
        for name, statistic in audit.agreement.items()
    ]
    table = pd.DataFrame(rows, columns=["statistic", "value (95% interval)"])
    legend = "1 is perfect agreement and 0 is chance. Between raters, retests are left out."
    alpha = audit.agreement["krippendorff_alpha"]
    finding = f"The raters' agreement on {items:,} items "
    if "reason" in alpha:
        finding += "cannot be measured."
    else:
        finding += f"is {alpha['value']:.2f} (Krippendorff's alpha: 1 is perfect, 0 is chance)."
    if len(audit.annotators):
        flagged = audit.annotators["verdict"].isin(FAULTS)
        finding += f" Flagged as unreliable: {flagged.sum():,} of {len(flagged):,} raters."
    advice = "Take the labels from consensus.csv. More ratings help most at the top of review.csv."
    return Section("Agreement", [legend, Tabular(table)], finding, advice)


def _raters_section(audit: Audit, ratings: Ratings) -> Section:
    legends = list(audit.notes)
    if ratings.scale != "nominal":
        legends.append(
            "Bias is a rater's offset from the average rater on the same items. Slope is how far "
            "their answers move when the consensus moves by 1, and noise is their SD about that "
            "line."
        )
    if ratings.classes is not None and ratings.class_count == 2:
        legends.append(f"Sensitivity is the accuracy on the class {ratings.classes[1]}.")
    charted = ["noise", "bias"] if "noise" in audit.annotators else ["accuracy"]
    confusion = partial(_confusion, audit, ratings)
    return _verdicts_section(audit.annotators, legends, charted, confusion)


def _verdicts_section(
    table: pd.DataFrame,
    legends: list[str],
    charted: list[str],
    confusion: Callable[[int], list[Block]] = lambda row: [],
) -> Section:
    table = table.assign(flagged=table["verdict"].isin(FAULTS))
    counts = table["verdict"].value_counts()
    verdicts = ", ".join(f"{count:,} {verdict}" for verdict, count in counts.items())
    blocks: list[Block] = [
        f"Verdicts: {verdicts}. Raters are measured against the consensus, with 95% intervals.",
        *legends,
    ]
    for column in table.filter(charted):
        ranked = table.sort_values(column, ascending=column == "accuracy")
        caption = f"The {len(table):,} raters, by {column}. The flagged are red."
        chart = interval_figure(ranked, ranked["annotator"], column)
        blocks.append(Picture(chart, caption, f"all raters {column}"))
    legend = "Each card is a rater."
    if len(table) > MAX_CARDS:
        flagged, others = table[table.flagged], table[~table.flagged]
        flagged = flagged.nlargest(max(MAX_CARDS // 2, MAX_CARDS - len(others)), "ratings")
        table = pd.concat([flagged, others.nlargest(MAX_CARDS - len(flagged), "ratings")])
        legend = "The busiest of the flagged raters, then of the others. annotators.csv has all."
    blocks.append(legend)
    blocks += [_card(rater, confusion(row)) for row, rater in table.iterrows()]
    return Section("Raters", blocks)


def _card(rater: pd.Series, confusion: list[Block]) -> Card:
    detail = f"; {rater['detail']}" if rater["detail"] else ""
    lines = [f"{rater['ratings']:,} ratings{detail}"]
    for name in WITH_INTERVALS.split():
        if pd.notna(rater.get(f"{name}_low")):
            score = {
                "value": rater[name],
                "low": rater[f"{name}_low"],
                "high": rater[f"{name}_high"],
            }
            lines.append(f"{name.capitalize()} {format_score(score)}")
    if rater.get("retests"):
        parts = [
            f"{name} {format_cell(value)}"
            for name in ("alpha", "agreement", "SD")
            if pd.notna(value := rater.get(f"retest_{name.lower()}"))
        ]
        lines.append(f"{rater['retests']:,} retests: {', '.join(parts)}")
    return Card(str(rater["annotator"]), [*lines, *confusion], rater["verdict"], rater["flagged"])


def _confusion(audit: Audit, ratings: Ratings, row: int) -> list[Block]:
    if audit.counts is None or ratings.class_count > MAX_HEATMAP_CLASSES:
        return []
    counts = pd.DataFrame(audit.counts[row], ratings.classes, ratings.classes)
    return [Heatmap(counts, "consensus", "said")] if audit.counts[row].any() else []


def _review_section(audit: Audit, ratings: Ratings, clips: Mapping[Any, Clip] | None) -> Section:
    first = first_ratings(ratings.to("cpu"))
    item, value = first.item.numpy(), first.value.numpy()
    any_answer = np.zeros(len(ratings))
    any_answer[item] = value
    is_disputed = np.bincount(item, value != any_answer[item], len(ratings)) > 0
    if not is_disputed.any():
        return Section("Most disputed items", ["No two raters differ on any item."])
    table = audit.review[is_disputed[ratings.items.get_indexer(audit.review["item"])]]
    table = table.head(MAX_REVIEWED).drop(columns=["priority", "disagreement", "doubt"])
    given = ratings[ratings.items.get_indexer(table["item"])].to_frame()
    table["answers"] = table["item"].map(given.groupby("item").apply(_answers))
    if clips is not None:
        table["listen"] = [clips.get(item) for item in table["item"]]
    legend = (
        f"Raters differ on {is_disputed.sum():,} items, and another rating would help these most. "
        "review.csv ranks all items, disputed or not."
    )
    return Section("Most disputed items", [legend, Tabular(table)])


def _answers(given: pd.DataFrame) -> str:
    """The commonest first."""
    totals = given.assign(count=given.get("count", 1)).groupby("label")["count"].sum()
    totals = totals.sort_values(ascending=False, kind="stable")
    parts = [
        format_cell(label) if total == 1 else f"{format_cell(label)} (×{total:g})"
        for label, total in totals.items()
    ]
    return listing(parts, MAX_ANSWERS_SHOWN)


def _summary(metrics: dict[str, Any]) -> dict[str, str]:
    alpha = metrics["agreement"]["krippendorff_alpha"]
    rows = {
        "model": metrics["model"],
        "Krippendorff's alpha": "undefined" if "reason" in alpha else format_score(alpha),
    }
    if metrics["raters"]:
        flagged = [f"{rater} ({verdict})" for rater, verdict in metrics["flagged"].items()]
        names = f": {listing(flagged, MAX_NAMED)}" if flagged else ""
        rows["raters flagged"] = f"{len(flagged):,} of {metrics['raters']:,}{names}"
    gold = metrics.get("gold", {"scores": {}})
    for name, rule in LEADING_SCORES.items():
        if name in gold["scores"]:
            rows[f"{name} on gold"] = format_score(gold["scores"][name])
            rows[f"{name} of the plain {rule}"] = format_score(gold["plain"][name])
    return rows
