"""Report sections on ratings: the audit, scores against gold, and a listening test's systems."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from torchcrowd.data.audio import Clip
from torchcrowd.data.ratings import Ratings
from torchcrowd.data.spans import span_clips
from torchcrowd.errors import listing, number_of
from torchcrowd.evaluation.metrics import format_score
from torchcrowd.events.marks import TimeMarks
from torchcrowd.raters.audit import FAULTS, AnswerAudit, Audit
from torchcrowd.raters.dependence import first_ratings, has_unlike
from torchcrowd.raters.systems import Comparison
from torchcrowd.report.excerpts import Spectrogram
from torchcrowd.report.figures import Picture, calibration_picture, interval_figure
from torchcrowd.report.page import Block, Card, Heatmap, Section, format_cell
from torchcrowd.report.spans import MAX_STRETCH, STRETCHES_DRAWN

MAX_CARDS = 24
MAX_HEATMAP_CLASSES = 12
MAX_REVIEWED = 12
MAX_ANSWERS_SHOWN = 8
MAX_NAMED = 3
MAX_CONTRASTS = 30
EVENTS_A_STRETCH, MAX_PICTURES = 12, 6

LISTEN = "\n  torchcrowd listen $RUN --audio RECORDINGS --out $RUN-page"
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
# By a column of the raters' table.
LEGENDS = {
    "noise": "Bias is a rater's offset from the average rater on the same items. Slope is how far "
    "their answers move when the consensus moves by 1, and noise is their SD about that line.",
    "keenness": "Keenness is 1 for a typical rater, 0 for one who guesses, and negative for one "
    "who reverses the question.",
    "side": "Side is the log odds of choosing the left of two equal items.",
}
# Each with the plain rule that it is set against.
LEADING_SCORES = {
    "accuracy": "the plain vote",
    "rmse": "the plain mean",
    "rank_correlation": "the share of wins",
    "word_error": "the first transcript",
}


def rater_sections(audit: Audit, ratings: Ratings, clips: Sequence[Clip] = ()) -> list[Section]:
    """Plain labels have no audit, and vote counts no cards.

    Any `clips` [items] give the disputed items a player.
    """
    if ratings.anonymous and ratings.totals().max() <= 1:
        finding = "Each item has one label and no named rater, so there is nothing to compare."
        advice = f"To measure the labels' quality, have some items rated by two people:{LISTEN}"
        return [Section("Agreement", [finding], finding, advice)]
    legends = list(audit.notes)
    if ratings.classes is not None and ratings.class_count == 2:
        legends.append(f"Sensitivity is the accuracy on the class {ratings.classes[1]}.")
    advice = f"Take the labels from consensus.csv. To have the most doubtful rated again:{LISTEN}"
    return [
        _agreement_section(audit, len(ratings), advice),
        *_raters_section(audit.annotators, legends, audit.counts, ratings.classes),
        _review_section(audit, ratings, clips),
    ]


def answer_sections(audit: AnswerAudit) -> list[Section]:
    """For preferences or transcripts."""
    table, legends = audit.review, []
    advice = "Take the results from consensus.csv. More answers help most at the top of review.csv."
    if "marked" in table:
        legend = "A word in doubt is in braces, before its rivals. An empty place means no word."
        result = Section("Most in doubt", [legend, table.head(MAX_REVIEWED)])
        legends.append("Accuracy is the share of words that agree with the consensus.")
    else:
        ranking = table.sort_values([*table.filter(["group"]), "expected"], ascending=False)
        legend = "The most preferred come first. The score is expected, and sd is its error."
        result = Section("Ranking", [*audit.notes, legend, ranking])
    agreement = _agreement_section(audit, len(table), advice)
    return [result, agreement, *_raters_section(audit.annotators, legends)]


def marks_sections(fit: TimeMarks) -> list[Section]:
    """Of `aggregate` on time marks."""
    audit = fit.audit()
    finding = (
        f"The marks give {len(fit.consensus_):,} events, and {len(fit.rejected_):,} more are "
        "rejected. Event F between annotators: "
        f"{_format_agreement(audit.agreement['pairwise_event_f'])}."
    )
    advice = (
        "Check the most disputed stretches in the report, and take the events from consensus.csv. "
        "To learn a detector from them:\n"
        "  torchcrowd train --audio $RUN/consensus.csv --detect true"
    )
    legend = (
        "Event F is the chance that an event marked by one annotator is marked by another. The "
        "others measure agreement on its label."
    )
    of_annotators = (
        "Recall allows for the events that everyone missed. Offsets are in seconds, and positive "
        "is late. confusions.csv shows which labels each annotator mixes up."
    )

    events = audit.review.sort_index()
    seconds = min(EVENTS_A_STRETCH * fit.width_, MAX_STRETCH)
    stretches = events.doubt.groupby([events.path, events.start // seconds * seconds]).sum()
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
        cards.append(Card(Path(path).name, [*pictures, stretch, table]))
    return [
        Section("Agreement", [legend, _agreement_table(audit)], finding, advice),
        Section("Annotators", [of_annotators, audit.annotators]),
        Section("The most disputed stretches", cards),
    ]


def gold_section(gold: dict[str, Any], reliability: pd.DataFrame | None) -> Section:
    name = next(name for name in LEADING_SCORES if name in gold["scores"])
    rule = LEADING_SCORES[name]
    table = pd.DataFrame({"consensus": gold["scores"], rule: gold["plain"]}).map(format_score)
    finding = (
        f"On {number_of(gold['items'], 'items')} with a known answer, the "
        f"{name.replace('_', ' ')} of the consensus is {table.consensus[name]}, and that of "
        f"{rule} is {table[rule][name]}."
    )
    blocks: list[Block] = [
        f"{number_of(gold['items'], 'items have', 'item has')} gold, which the fit never saw. The "
        "intervals are 95%.",
        table.reset_index(names="metric"),
    ]
    if reliability is not None:
        blocks += [
            "Confidence should equal accuracy. The mean gap is "
            f"{format_cell(gold['calibration_error'])}; the log loss is "
            f"{format_cell(gold['log_loss'])}.",
            calibration_picture(reliability, "calibration"),
            reliability,
        ]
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
        f"The items are paired by {group}: "
        f"{number_of(comparison.paired, 'groups have', 'group has')} more than one {column}."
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
    blocks: list[Block] = [method, picture, means]
    ranked = means[estimate].set_axis(names)
    finding = (
        f"By {keys[0]}, the {estimate} is highest for {ranked.idxmax()} ({ranked.max():.3g}) and "
        f"lowest for {ranked.idxmin()} ({ranked.min():.3g})."
    )
    if ranked.nunique() == 1:
        finding = f"By {keys[0]}, the {estimate} is {ranked.max():.3g} for {listing(names)}."
    if len(contrasts):
        clear = f"{(contrasts['p_holm'] < 0.05).sum():,} of {len(contrasts):,}"
        finding += f" {clear} pairs differ by more than chance would explain."
        legend = f"{clear} differences have p_holm under 0.05. Each interval is for one pair."
        if len(contrasts) > MAX_CONTRASTS:
            contrasts = contrasts.drop_duplicates(keys)
            legend += " Here each is set against the next; the file of contrasts has all pairs."
        p_values = contrasts[["p", "p_holm"]].map(lambda p: "<0.001" if p < 0.001 else p)
        blocks += [legend, contrasts.assign(**p_values)]
    advice = "Before you rank a pair, check in the report that its p_holm is under 0.05."
    return Section(f"By {keys[0]}", blocks, finding, advice)


def _format_agreement(statistic: dict[str, Any]) -> str:
    return statistic.get("reason") or format_score(statistic)


def _agreement_table(audit: Audit | AnswerAudit) -> pd.DataFrame:
    values = pd.Series(audit.agreement, name="value (95% interval)").map(_format_agreement)
    return values.rename(AGREEMENT_NAMES).rename_axis("statistic").reset_index()


def _agreement_section(audit: Audit | AnswerAudit, items: int, advice: str) -> Section:
    legend = "1 is perfect agreement and 0 is chance. Between raters, retests are left out."
    alpha = audit.agreement["krippendorff_alpha"]
    finding = f"{number_of(items, 'items have', 'item has')} a consensus. The raters' agreement "
    if "reason" in alpha:
        finding += "cannot be measured."
    else:
        finding += (
            f"is {format_score(alpha)} by Krippendorff's alpha, where 1 is perfect and 0 is chance."
        )
    if len(raters := audit.annotators):
        flagged = raters[raters.verdict.isin(FAULTS)].sort_values("ratings", ascending=False)
        names = listing(map("{} ({})".format, flagged.annotator, flagged.verdict), MAX_NAMED)
        finding += (
            f" {len(flagged):,} of {len(raters):,} raters are flagged as unreliable"
            f"{names and ': '}{names}."
        )
    return Section("Agreement", [legend, _agreement_table(audit)], finding, advice)


def _raters_section(
    table: pd.DataFrame, legends: list[str], counts: np.ndarray | None = None, classes: Any = None
) -> list[Section]:
    """Nothing if the raters have no names. `counts` is [annotators, truth, observed], or None."""
    if table.empty:
        return []
    table = table.assign(flagged=table.verdict.isin(FAULTS))
    tally = table.verdict.value_counts().items()
    verdicts = ", ".join(f"{count:,} {verdict}" for verdict, count in tally)
    blocks: list[Block] = [
        f"Verdicts: {verdicts}. Raters are measured against the consensus, with 95% intervals.",
        *legends,
        *(LEGENDS[column] for column in table.filter(LEGENDS)),
    ]
    charted = ["noise", "bias"] if "noise" in table else ["accuracy", "keenness"]
    for column in table.filter(charted):
        ranked = table.sort_values(column, ascending=column == "accuracy")
        caption = f"The {len(table):,} raters, by {column}. The flagged are red."
        chart = interval_figure(ranked, ranked.annotator, column)
        blocks.append(Picture(chart, caption, f"all raters {column}"))
    legend = "Each card is a rater."
    if len(table) > MAX_CARDS:
        flagged, others = table[table.flagged], table[~table.flagged]
        flagged = flagged.nlargest(max(MAX_CARDS // 2, MAX_CARDS - len(others)), "ratings")
        table = pd.concat([flagged, others.nlargest(MAX_CARDS - len(flagged), "ratings")])
        legend = "The busiest of the flagged raters, then of the others. annotators.csv has all."
    blocks.append(legend)
    for row, rater in table.iterrows():
        lines = _describe_rater(rater)
        if counts is not None and len(classes) <= MAX_HEATMAP_CLASSES and counts[row].any():
            lines.append(Heatmap(counts[row], classes, "consensus", "said"))
        blocks.append(Card(str(rater.annotator), lines, rater.verdict, rater.flagged))
    return [Section("Raters", blocks)]


def _describe_rater(rater: pd.Series) -> list[Block]:
    detail = f"; {rater.detail}" if rater.detail else ""
    lines: list[Block] = [f"{number_of(rater.ratings, 'ratings')}{detail}"]
    for name in WITH_INTERVALS.split():
        if pd.notna(low := rater.get(f"{name}_low")):
            score = {"value": rater[name], "low": low, "high": rater[f"{name}_high"]}
            lines.append(f"{name.capitalize()} {format_score(score)}")
    if rater.get("retests"):
        parts = [
            f"{name} {format_cell(value)}"
            for name in ("alpha", "agreement", "SD")
            if pd.notna(value := rater.get(f"retest_{name.lower()}"))
        ]
        lines.append(f"{number_of(rater.retests, 'retests')}: {', '.join(parts)}")
    return lines


def _review_section(audit: Audit, ratings: Ratings, clips: Sequence[Clip]) -> Section:
    first = first_ratings(ratings.to("cpu"))
    is_disputed = has_unlike(first.item, first.value, len(ratings))
    if not is_disputed.any():
        return Section("Most disputed items", ["No two raters differ on any item."])
    table = audit.review[is_disputed[ratings.items.get_indexer(audit.review["item"])]]
    table = table.head(MAX_REVIEWED).drop(columns=["priority", "disagreement", "doubt"])
    rows = ratings.items.get_indexer(table["item"])
    given = ratings[rows].to_frame()
    table["answers"] = table["item"].map(given.groupby("item").apply(_answers))
    if clips:
        table["listen"] = [clips[row] for row in rows]
    legend = (
        f"Raters differ on {number_of(is_disputed.sum(), 'items')}, and another rating would help "
        "these most. review.csv ranks all items, disputed or not."
    )
    return Section("Most disputed items", [legend, table])


def _answers(given: pd.DataFrame) -> str:
    """The commonest first."""
    totals = given.assign(count=given.get("count", 1)).groupby("label")["count"].sum()
    totals = totals.sort_values(ascending=False, kind="stable")
    parts = [
        format_cell(label) if total == 1 else f"{format_cell(label)} (×{total:g})"
        for label, total in totals.items()
    ]
    return listing(parts, MAX_ANSWERS_SHOWN)
