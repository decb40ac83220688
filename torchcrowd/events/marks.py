"""The consensus of several annotators' time marks.

Marks are matched into candidate events. EM then learns who misses, invents and mislabels events.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torchcrowd.data.manifest import are_clips, read_annotators
from torchcrowd.data.options import DatasetOptions
from torchcrowd.data.ratings import Ratings
from torchcrowd.data.sheets.spellings import twins_among
from torchcrowd.data.spans import BOX_COLUMNS, as_manifest, overlaps
from torchcrowd.data.tables import write_table
from torchcrowd.errors import InputError, Say, listing, number_of
from torchcrowd.events.scoring import MIN_IOU, UNHEARD, best_pairs, middles, score_events
from torchcrowd.options import changed_flags
from torchcrowd.raters.agreement import measure_agreement, ratio_score
from torchcrowd.raters.audit import AnswerAudit
from torchcrowd.raters.base import confusion_counts, softmax_, tally, to_shares_, vote_shares
from torchcrowd.raters.confusion import PLACE_SHARES, MarkRaters, ShrunkConfusion

Flags = TypeVar("Flags", bound=DatasetOptions)

EDGES = ["start", "end"]
SAME_LABEL_BONUS = 0.2  # to the intersection over union of two marks
# An event with more marks draws more. Else one that a stray mark began beside it would take half.
SUPPORT_POWER = 0.25
MAX_INSTANT_WIDTH = 1.0  # seconds
ROUNDS, MARK_ROUNDS = 15, 6  # of EM on the labels, and on the marks within each of those
MAX_CELLS, BLOCK = 100_000_000, 10_000
MAX_LUCK = 1e-6  # of missing every event at one end of a recording
ANCHOR = -1  # the true marks are matched as one more rater's
MIN_ANCHORED = 10  # fewer true marks than this cannot show a lateness that all raters share
MATCHED_FILE = "matched.csv"


class TimeMarks:
    """The events that annotators marked, with each annotator weighted by what EM learns of them.

    After `fit`, `consensus_`, `rejected_` and `confusions_` are the tables of `aggregate`, with
    channels from 0. `marks_` has each mark's event as its `item`, and `raters_` is the fitted
    `MarkRaters`.
    """

    def __init__(self, options: DatasetOptions | None = None, **flags: Any) -> None:
        """The `flags` say how files are read, such as `audio` and `tier`."""
        self.options = options or DatasetOptions(**flags)

    def fit(self, marks: Any, *, anchors: Any = None) -> Self:
        """`marks` is a DataFrame with `path`, `start`, `end`, `label` and `annotator`, or files.

        `anchors` are the true marks of some recordings, which stay fixed and steer the rest.
        """
        return self.fit_rows(self._read(marks), anchors)

    def fit_predict(self, marks: Any, *, anchors: Any = None) -> pd.DataFrame:
        return self.fit(marks, anchors=anchors).consensus_

    def audit(self) -> AnswerAudit:
        """The annotators' figures, their agreement, warnings, and the candidates by doubt."""
        return self.audit_

    def score(self, gold: Any) -> dict[str, float]:
        """Against the true marks of some recordings, leaving out those that were anchors."""
        truth = self._known(gold)
        truth = truth[~truth.path.isin(self.anchored_)]
        found = self.consensus_[self.consensus_.path.isin(truth.path)]
        sides = [
            widened(spans.filter([*EDGES, "label"]).assign(item=spans.path), self.width_)
            for spans in (found, truth.dropna(subset="end"))
        ]
        labelled = score_events(*sides, labelled=truth.label.any())["event_f"]
        return score_events(*sides) | {"labelled_event_f": labelled}

    def fit_rows(self, rows: pd.DataFrame, anchors: Any = None) -> Self:
        """`rows` are as `read_annotators` gives them."""
        recording, self.paths_ = pd.factorize(rows.path)
        rows = rows.assign(item=recording)
        truth = rows[:0] if anchors is None else self._known(anchors)
        for column in "annotator", "label":
            twins = twins_among(pd.concat([rows[column], truth[column]]).unique())
            if twins and not self.options.ignore_case:
                raise InputError(
                    f"The {column}s {listing(twins.popitem())} differ only in case or typing. Join "
                    "them with --ignore_case true, or rename one."
                )
            rows, truth = rows.replace({column: twins}), truth.replace({column: twins})
        rows["rater"], names = pd.factorize(rows.annotator, sort=True)
        self.anchored_ = truth.path.unique()
        marks = pd.concat([truth.assign(rater=ANCHOR), rows]).drop(columns="path")
        marks = marks[marks.end.notna() & (marks.label != UNHEARD)]
        marks = marks.drop_duplicates(["item", "rater", *EDGES, "label"], ignore_index=True)
        if (marks.rater == ANCHOR).all():
            raise InputError("Nothing is marked. Check the files, and --tier.")
        if not marks.label[marks.rater != ANCHOR].any():
            marks["label"] = "call"
        self.width_ = _instant_width(marks)
        marks, events, habits = _match(marks, self.width_)
        events.insert(1, "path", self.paths_[events["item"]])
        known = marks[marks.rater == ANCHOR].set_index("event").label.reindex(events.index)
        classes = pd.Index(sorted(set(marks.label.unique()) - {""}))
        if max(len(events), len(names) * len(classes)) * len(classes) > MAX_CELLS:
            raise InputError(
                f"{len(classes):,} labels are too many for {len(marks):,} marks. Split the "
                "recordings, or see --label_column."
            )

        marks = marks[marks.rater != ANCHOR]
        answers = _answers(rows, marks, events)
        marked, labels = (
            Ratings.from_frame(
                table.assign(item=table.event, annotator=table.rater),
                classes=choices,
                items=events.index,
                annotators=names,
            )
            for table, choices in ((answers, [0, 1]), (marks, list(classes)))
        )
        anchor = known.notna().astype(float).where(events.path.isin(self.anchored_))
        columns = events["item"].to_numpy(), anchor.to_numpy(), classes.get_indexer(known)
        self.raters_, real, belief = _fit(marked, labels, *map(torch.tensor, columns))
        events = events.assign(
            label=classes[belief.argmax(1).numpy()],
            confidence=(real * belief.amax(1)).numpy(),
            p_event=real.numpy(),
            marks=marked.votes()[:, 1].int().numpy(),
            annotators=marked.totals().int().numpy(),
        )
        is_undisputed = (events.marks == events.annotators) & anchor.isna()
        is_kept = (events.p_event >= 0.5) | is_undisputed

        counts = confusion_counts(labels, belief.mul_(real[:, None])[None])[0].numpy()
        del belief
        who, true, given = np.nonzero(counts.round(2))
        cells = {"annotator": names[who], "truth": classes[true], "label": classes[given]}
        self.confusions_ = pd.DataFrame(cells).assign(count=counts[who, true, given].round(2))
        figures = pd.DataFrame({"recall": self.raters_.recall()[0, :, 1].detach()}).assign(
            precision=events.p_event[marks.event].groupby(marks.rater.to_numpy()).mean(),
            label_accuracy=pd.Series(counts.trace(axis1=1, axis2=2)) / counts.sum((1, 2)),
        )
        is_compared = ((events.annotators > 1) | anchor.notna()).to_numpy()[answers.event]
        annotators = pd.DataFrame({"annotator": names}).assign(
            recordings=rows.groupby("rater")["item"].nunique(),
            marks=np.bincount(marks.rater, minlength=len(names)),
            **figures.join(habits).loc[answers.rater[is_compared].unique()],
        )

        pairs = events.marks * (events.marks - 1), events.marks * (events.annotators - 1)
        agreement = {"pairwise_event_f": ratio_score(*pairs, events["item"].to_numpy())}
        agreement |= measure_agreement(labels)
        doubts = _doubts(answers[is_kept.to_numpy()[answers.event]], events, annotators)

        stems = events.path.map(lambda path: Path(path).stem)
        numbers = events.groupby(stems).cumcount() + 1
        events["item"] = stems + "#event" + numbers.astype(str)
        self.marks_ = marks.drop(columns="item").join(events[["item", "path"]], on="event")
        self.consensus_, self.rejected_ = events[is_kept], events[~is_kept]
        events["doubt"] = 1 - np.maximum(events.confidence, 1 - events.p_event)
        review = events.sort_values("doubt", ascending=False)
        self.audit_ = AnswerAudit(annotators, review, agreement, doubts)
        return self

    def _read(self, source: Any) -> pd.DataFrame:
        rows = read_annotators(source, self.options, [], named=False)
        if rows is None:
            raise InputError(
                "Time marks are annotation files, or a table with path, start, end and label."
            )
        return rows

    def _known(self, source: Any) -> pd.DataFrame:
        """One set of true marks, in the recordings that the annotators marked."""
        rows = self._read(source)
        rows = rows[rows.path.isin(self.paths_)]
        if rows.empty or rows.groupby("path").annotator.nunique().max() > 1:
            raise InputError(
                "Known marks must be one set, of recordings that the annotators marked "
                f"({listing(self.paths_, 3)}). Check the paths."
            )
        return rows.assign(item=self.paths_.get_indexer(rows.path))


def with_matched_marks(options: Flags, folder: Path, say: Say, *, detect: bool = False) -> Flags:
    """Where `labels` or `audio` are raw marks, options that read a manifest made in `folder`.

    It has a row for each mark of an event, at the consensus edges. With `detect` it has a row for
    each event and each stretch that nobody heard, and a blank one for each recording without any.
    """
    notes: list[str] = []
    rows = read_annotators(options.labels or [], options, notes)
    in_labels = rows is not None
    may_be_audio = not in_labels and (detect or not options.labels)
    if may_be_audio and options.audio and options.audio.is_file():
        # A detector needs instants widened even if nobody is named, as in a consensus.
        needs_names = not detect or options.audio.suffix != ".csv"
        rows = read_annotators(options.audio, options, notes, named=needs_names)
    if rows is None:
        return options
    is_shared = rows.groupby("path").annotator.nunique().max() > 1
    is_usable_as_it_is = ("item" in rows or not in_labels) and not (detect and is_shared)
    if is_usable_as_it_is and are_clips(rows):
        return options
    if {"gold", "anchors"} & set(changed_flags(options)):
        raise InputError(
            "Raw marks have no items for --gold or --anchors to name. Give all of them to "
            "aggregate, and train on its consensus.csv."
        )
    fit = TimeMarks(options).fit_rows(rows)
    notes += f"The marks match into {number_of(len(fit.consensus_), 'events')}.", *fit.audit_.notes
    for note in notes:
        say(note)
    events = fit.consensus_.filter(["item", "path", *EDGES, "channel", *BOX_COLUMNS, "label"])
    events = widened(events, fit.width_)
    others = rows.columns.difference(events.columns)  # such as the speaker
    if detect:
        recordings = rows.groupby("path")[others].first().drop(columns="annotator").reset_index()
        is_checked = recordings.path.isin(rows.path[rows.start.isna()])
        spans = pd.concat([events.drop(columns="item"), _heard_by_nobody(rows)])
        table = recordings.merge(spans, how="left")
        table = pd.concat([table, recordings[is_checked]]).drop_duplicates()
    else:
        table = events.drop(columns="label").merge(fit.marks_[["item", "label", *others]])
    write_table(as_manifest(table), folder / MATCHED_FILE)
    flags: Any = dict.fromkeys(["rename", "label_column", "annotator_column", "item_column"])
    flags["labels"] = None if in_labels else options.labels
    return replace(options, **flags, audio=folder / MATCHED_FILE, encoding="utf-8", decimal="auto")


def widened(spans: pd.DataFrame, width: float) -> pd.DataFrame:
    """With a span of this `width` around each instant."""
    margin = (spans.start == spans.end) * width / 2
    return spans.assign(start=(spans.start - margin).clip(0), end=spans.end + margin)


def _heard_by_nobody(rows: pd.DataFrame) -> pd.DataFrame:
    """The stretches that all of a recording's annotators labelled `unheard`."""
    rows = rows.assign(panel=rows.groupby("path").annotator.transform("nunique"))
    edges = rows[rows.label == UNHEARD].melt(["path", "panel"], EDGES).sort_values("value")
    absent = (2 * (edges.variable == "start") - 1).groupby(edges.path).cumsum()
    following = edges.groupby("path").value.shift(-1)
    stretches = edges[["path"]].assign(start=edges.value, end=following, label=UNHEARD)
    return stretches[absent >= edges.panel].query("start < end")


def _instant_width(marks: pd.DataFrame) -> float:
    """A typical span's length, or else a short gap between one annotator's instants."""
    lengths = marks.end - marks.start
    if lengths.any():
        return lengths[lengths > 0].median()
    gaps = marks.sort_values("start").groupby(["item", "rater"]).start.diff()
    return np.fmin(gaps[gaps > 0].quantile(0.1), MAX_INSTANT_WIDTH)


def _match(marks: pd.DataFrame, width: float) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame]:
    """The marks with their `event`, the events in order of time, and each rater's habits in time.

    Marks are matched twice: loosely, and then without each rater's earliness or lateness.
    """
    raw, kind = marks[EDGES], pd.factorize(marks.label)[0]
    spans = marks[["item", "rater", *EDGES, "channel", *BOX_COLUMNS]].assign(kind=kind, marks=1)
    last = raw.end.groupby(marks["item"]).transform("max")
    for margin in width, 0:
        wide = widened(spans, width)
        wide[EDGES] += [-margin, margin]
        event = _link(wide)
        is_shared = event.duplicated(keep=False)
        anchored = is_shared[marks.rater == ANCHOR].sum()
        for _ in range(4):  # one rater's offset shows in the others' residuals
            centres = spans[EDGES].groupby(event).transform("mean")
            offsets = (raw - centres).where(is_shared, axis=0).groupby(marks.rater).median()
            offsets -= offsets.median()
            if anchored >= MIN_ANCHORED:
                offsets -= offsets.loc[ANCHOR]
            offsets = offsets.round(6).drop(ANCHOR, errors="ignore")
            moved = raw - offsets.reindex(marks.rater).fillna(0).to_numpy()
            moved["end"] = moved.end.mask(raw.start == raw.end, moved.start)
            # What an offset would reverse, or push out of the recording, stays as it was marked.
            fits = (moved.start >= 0) & (moved.start <= moved.end) & (moved.end <= last)
            spans[EDGES] = moved.where(fits, raw, axis=0)
    error = (spans[EDGES] - centres).abs().mean(axis=1).where(is_shared).groupby(marks.rater).mean()
    weight = marks.rater.map((error.fillna(error.max()).fillna(0) + 1e-6) ** -2)
    weight[marks.rater == ANCHOR] = 1e24
    weight /= weight.groupby(event).transform("sum")
    spans[EDGES] = spans[EDGES].mul(weight, axis=0)
    summary = {"item": "first", "start": "sum", "end": "sum", "channel": "first"}
    events = spans.groupby(event).agg(summary | dict.fromkeys(BOX_COLUMNS, "median"))
    events = events.round(6).sort_values(["item", "start"])
    habits = offsets.add_suffix("_offset").assign(edge_error=error)
    marks = marks.assign(event=events.index.get_indexer(event))
    return marks, events.reset_index(drop=True), habits


def _link(spans: pd.DataFrame) -> pd.Series:
    """Each mark's event. A recording's raters take turns to join those that earlier ones began."""
    event = np.arange(len(spans))
    turn = spans.groupby("item").rater.rank(method="dense")
    summary = dict.fromkeys(spans, "first") | dict.fromkeys([*EDGES, "marks"], "sum")
    earlier = spans[:0]
    for _, own in spans.groupby(turn):
        earlier = earlier[earlier["item"].isin(own["item"])]
        begun = earlier.groupby(event[earlier.index]).agg(summary)
        earlier = pd.concat([begun, own])
        begun[EDGES] = begun[EDGES].div(begun.marks, axis=0)
        pairs = overlaps(own, begun, ["item", "channel"])
        ours = own.iloc[pairs["first"]].set_axis(pairs.index)
        theirs = begun.iloc[pairs.second].set_axis(pairs.index)
        pairs["merit"] = pairs.shared / pairs.union + SAME_LABEL_BONUS * (ours.kind == theirs.kind)
        bands_apart = (ours.low_hz > theirs.high_hz) | (theirs.low_hz > ours.high_hz)
        pairs["pull"] = pairs.merit * theirs.marks**SUPPORT_POWER
        match = best_pairs(pairs[(pairs.merit >= MIN_IOU) & ~bands_apart], "pull", len(own))
        event[own.index[match >= 0]] = begun.index[match[match >= 0]]
    return pd.Series(event)


def _answers(rows: pd.DataFrame, marks: pd.DataFrame, events: pd.DataFrame) -> pd.DataFrame:
    """A row for each event and each rater who heard it, whose `label` is 1 if they marked it."""
    keys = ["event", "rater"]
    panels = rows[["item", "rater"]].drop_duplicates()
    answers = events[["item"]].reset_index(names="event").merge(panels)
    unheard = rows[rows.label == UNHEARD]
    pairs = overlaps(middles(events), unheard)
    skipped = pd.DataFrame({"event": pairs["first"], "rater": unheard.rater.array[pairs.second]})
    said = pd.concat([marks[keys].assign(label=1), skipped.assign(label=-1)]).drop_duplicates(keys)
    return answers.merge(said, how="left").fillna(0).query("label >= 0")


@torch.no_grad()
def _fit(
    marked: Ratings, labels: Ratings, recording: Tensor, anchor: Tensor, kind: Tensor
) -> tuple[MarkRaters, Tensor, Tensor]:
    """The raters, each candidate's chance of being an event, and its class [events, classes] if so.

    `anchor` is 1, 0 or NaN, and `kind` a known class or -1. A class's prior is its share of the
    recording's other events, plus `strength` events from all recordings. A false mark's label is
    drawn from that prior with the chance `local`, and otherwise at random.
    """
    count, classes = len(labels.annotators), labels.class_count
    raters, namers = MarkRaters(count), ShrunkConfusion(count, classes)
    is_seen = marked.mean() > 0  # anchors that nobody marked are among the unseen
    real, belief = is_seen.double(), vote_shares(labels)
    strength, local = real.new_tensor([3.0, 0.5])
    for _ in range(ROUNDS):
        belief *= real[:, None]
        namers.update(labels, belief[None], adapt=classes > 1)
        totals = belief.new_zeros(int(recording.max()) + 1, classes)
        overall = strength * to_shares_(totals.index_add_(0, recording, belief).sum(0) + 1)
        best = belief.argmax(1)
        # Each step is in place, so that there is only one array of events by classes.
        for rows, homes in zip(belief.split(BLOCK), recording.split(BLOCK), strict=True):
            rows.neg_().add_(totals[homes]).add_(overall)
        prior = belief
        borrowed = real @ (overall[best] / prior[torch.arange(len(best)), best])
        strength = 1 + (borrowed + 1) / ((real / prior.sum(1)).sum() + 0.1)

        likely = local * to_shares_(prior)[labels.item, labels.value]
        if_false = likely + (1 - local) / classes
        false = 1 - real[labels.item]
        local = (false @ (likely / if_false) + 1) / (false.sum() + 2)

        by_answer = namers.log_confusion()[0].mT.flatten(0, 1)
        belief = prior.log_().addmm_(tally(labels, "item", "rater x class"), by_answer)
        top = belief.amax(1)
        if_event = top - softmax_(belief).amax(1).log()
        if_nothing = torch.zeros_like(real).index_add_(0, labels.item, if_false.log())
        evidence = torch.stack([if_nothing, if_event], 1) + real.new_tensor(PLACE_SHARES).log()
        belief[kind >= 0] = torch.eye(classes).to(belief)[kind[kind >= 0]]
        for _ in range(MARK_ROUNDS):
            posterior, _ = raters.infer(marked, evidence)
            real = anchor.where(anchor.isfinite(), posterior[0, :, 1])
            raters.update(marked, (torch.stack([1 - real, real]) * is_seen).T[None])
    return raters, real, belief


def _doubts(answers: pd.DataFrame, events: pd.DataFrame, annotators: pd.DataFrame) -> list[str]:
    """`answers` are about the events that are kept, in order of time."""
    doubts = []
    if events.annotators.max() == 2:
        doubts.append(
            "With two annotators, one's miss looks like the other's false mark. Most such marks "
            "are kept, so recall and precision are rough. A third, or --anchors, would tell."
        )
    by_sitting = answers.groupby(["item", "rater"]).label
    so_far = by_sitting.cumsum()
    is_end = (answers.label == 0) & ((so_far == 0) | (so_far == by_sitting.transform("sum")))
    missed = answers[is_end].join(events[["path", *EDGES]], on="event")
    missed = missed.join(annotators.eval("luck = 1 - recall"), on="rater")
    runs = missed.groupby(["annotator", "path", so_far])
    runs = runs.agg({"start": "min", "end": "max", "luck": "prod"})
    stretches = [
        f"{name} in {Path(path).name}, {start:.1f}-{end:.1f} s"
        for (name, path, _), start, end, luck in runs.itertuples()
        if luck < MAX_LUCK
    ]
    if stretches:
        doubts.append(
            f"Some annotators mark none of the many events at one end of a recording "
            f"({listing(stretches, 5)}). These count as misses. If a stretch was not listened to, "
            f"give it a mark labelled {UNHEARD}."
        )
    return doubts
