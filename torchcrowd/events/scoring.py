"""Scoring found events against annotated marks. Both are span tables.

An event is right if its intersection over union with a mark is a half or more. Each mark makes only
one event right.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from torchcrowd.data.audio import AudioInfo, Clip
from torchcrowd.data.locating import Recordings
from torchcrowd.data.manifest import read_marks
from torchcrowd.data.options import AudioOptions
from torchcrowd.data.spans import overlaps, span_table
from torchcrowd.errors import Finding, InputError, listing, number_of
from torchcrowd.options import subset
from torchcrowd.parallel import PLAIN_RUNTIME, Runtime

MIN_IOU = 0.5
# BirdNET's classes that are no event, and the names that Praat and aligners give to pauses.
BACKGROUND = ("background", "noise", "other", "silence", "nocall", "silent", "sil")
UNHEARD = "unheard"  # the label of a stretch that its annotator did not listen to
MAX_REPEATED = 0.05  # of the marks; in field recordings of birds, 2 of 5,480 do
INSTANT = 1e-9  # seconds


class Gold:
    """The marks that a manifest or annotation files put in `clips`.

    Each annotator is scored against on the clips that they checked. `marks` is a span table with
    `annotator` and `label`, and `checked` has `item` and `annotator`. A mark also applies to an
    exact copy of its recording that has the same name. If its recording is gone, it applies to the
    one clip of that name.
    """

    def __init__(
        self,
        path: str | Path,
        clips: Sequence[Clip],
        infos: Sequence[AudioInfo],
        options: AudioOptions | None = None,
        background: Sequence[str] | None = None,
        runtime: Runtime = PLAIN_RUNTIME,
    ) -> None:
        self.say, self.warn = runtime.say, runtime.warn
        names = BACKGROUND if background is None else background
        self.background = [name.casefold() for name in names]
        options = subset(options, AudioOptions)
        # An annotation file's recording is also sought in the folder of the clips.
        if not (options.audio and options.audio.is_dir()):
            options = replace(options, audio=clips[0].path.parent)
        marks, notes = read_marks(Path(path), options)
        for note in notes:
            self.say(note)
        files = Recordings(clip.path for clip in clips).match(map(Path, marks.path.unique()))
        marks["path"] = marks.path.map({str(listed): str(file) for listed, file in files.items()})
        scanned = span_table(replace(clip, path=clip.path.resolve()) for clip in clips)
        scanned["seconds"] = [info.seconds for info in infos]

        # Any row of a recording, inside a clip or not, shows that its annotator checked the clip.
        rows = _in_clips(marks, marks.assign(start=0, end=np.nan), scanned)
        if rows.empty:
            raise InputError(f"{path}: no span lies in a recording of --audio. Check the paths.")
        late = rows["item"][rows.start > rows.seconds]
        if len(late):
            raise InputError(
                f"{path}: "
                f"{number_of(len(late), 'marks start after their', 'mark starts after its')} "
                f"recording's end ({listing(late.unique(), 5)}). To name their unit, see --rename."
            )
        self.checked = rows[["item", "annotator"]].drop_duplicates()

        marks = marks.dropna(subset="start")
        marks = self._without_background(_in_clips(marks, middles(marks), scanned), "marks")
        pairs = _matching(marks, marks, ["item", "annotator", "label", "channel"])
        repeated = marks["item"].iloc[pairs["first"][pairs["first"] < pairs.second].unique()]
        if len(repeated) > MAX_REPEATED * len(marks):
            raise InputError(
                f"{path}: {len(repeated):,} sounds are marked twice, as by two annotators "
                f"({listing(repeated.unique(), 5)}). Give one annotator's files, or a manifest "
                "that names them: see --rename '{its_name: annotator}'."
            )
        # Raven lists a selection once for each channel.
        self.marks = marks.drop_duplicates(["item", "annotator", "start", "end", "label"])
        self.unheard = marks[marks.label == UNHEARD]
        if len(annotators := rows.annotator.unique()) > 1:
            self.say(f"Scores pool the counts against each annotator ({listing(annotators)}).")
        if unchecked := sorted(set(scanned["item"]) - set(rows["item"])):
            self.say(
                f"{number_of(len(unchecked), 'recordings are', 'recording is')} not in --gold, "
                f"and so not scored ({listing(unchecked, 5)}). If they hold no sound, give each a "
                "row of blank times."
            )

    def seek(self, labels: pd.Series) -> bool:
        """Keep only the marks that have these labels, if any has."""
        sought = self.marks.label.isin(labels)
        if sought.any():
            self.marks = self.marks[sought]
            return True
        if self.marks.label.any():
            others = listing(self.marks.label.unique())
            self.warn(f"No label of --gold ({others}) is a query's: only times are scored.")
        return False

    def score(
        self, events: pd.DataFrame, *, labelled: bool = False, examples: pd.DataFrame | None = None
    ) -> dict[str, float]:
        """The scores of `score_events`, and with `labelled` also `labelled_event_f`.

        A search's `examples` find themselves, so what lies in them is left out on both sides, as
        is what lies in an unheard stretch.
        """
        events = self._without_background(events, "found sounds").merge(self.checked, on="item")
        left_out = pd.concat([self.unheard, examples])
        events, marks = (
            spans.drop(spans.index[overlaps(middles(spans), left_out)["first"]])
            for spans in (events, self.marks)
        )
        scores = score_events(events, marks)
        summary = "event F is {event_f:.3f} (precision {precision:.3f}, recall {recall:.3f})"
        if labelled and marks.label.any():
            scores["labelled_event_f"] = score_events(events, marks, labelled=True)["event_f"]
            summary += ", and {labelled_event_f:.3f} with the labels"
            if unmarked := sorted(set(events.label) - set(self.marks.label)):
                self.warn(
                    f"--gold marks no {listing(unmarked)}, so sounds of these classes count as "
                    "errors. If a class is background, name it with --background."
                )
        summary = summary.format(**scores).replace("nan", "undefined")
        self.say(Finding(f"Against the annotations, {summary}."))
        return scores

    def _without_background(self, spans: pd.DataFrame, noun: str) -> pd.DataFrame:
        background = spans.label.astype(str).str.casefold().isin(self.background)
        if background.any():
            self.say(
                f"{background.sum():,} {noun} are background "
                f"({listing(spans.label[background].unique())}), and are not scored."
            )
        return spans[~background]


def score_events(
    events: pd.DataFrame, marks: pd.DataFrame, *, labelled: bool = False
) -> dict[str, float]:
    """`precision`, `recall` and `event_f`; NaN where there is nothing to count.

    If both tables have the column `annotator`, it must agree; with `labelled`, so must `label`.
    """
    keys = ["item", "label"] if labelled else ["item"]
    if "annotator" in events and "annotator" in marks:
        keys.append("annotator")
    right = int((match_events(events, marks, keys) >= 0).sum())
    totals = {
        "precision": len(events),
        "recall": len(marks),
        "event_f": (len(events) + len(marks)) / 2,
    }
    return {name: right / total if total else np.nan for name, total in totals.items()}


def match_events(
    events: pd.DataFrame, marks: pd.DataFrame, keys: Sequence[str] = ("item",), iou: float = MIN_IOU
) -> np.ndarray:
    """[events]: the position of each one's mark, or -1. The best overlaps are matched first."""
    return best_pairs(_matching(events, marks, keys, iou), "iou", len(events))


def best_pairs(pairs: pd.DataFrame, merit: str, count: int) -> np.ndarray:
    """[count]: the `second` of each `first`, or -1. Each is used once, highest `merit` first."""
    pairs = pairs.sort_values(merit, ascending=False, kind="stable")
    matches = one_to_one(zip(pairs["first"], pairs.second, strict=True))
    return np.array([matches.get(first, -1) for first in range(count)], int)


def one_to_one(pairs: Iterable) -> dict:
    """Greedily, from pairs that come best first."""
    matches, taken = {}, set()
    for first, second in pairs:
        if first not in matches and second not in taken:
            matches[first] = second
            taken.add(second)
    return matches


def _matching(
    first: pd.DataFrame, second: pd.DataFrame, keys: Sequence[str], iou: float = MIN_IOU
) -> pd.DataFrame:
    pairs = overlaps(first, second, keys)
    pairs["iou"] = pairs.shared / pairs.union
    return pairs[pairs.iou >= iou]


def middles(spans: pd.DataFrame) -> pd.DataFrame:
    middle = (spans.start + spans.end) / 2
    return spans.assign(start=middle, end=middle + INSTANT)


def _in_clips(marks: pd.DataFrame, reach: pd.DataFrame, clips: pd.DataFrame) -> pd.DataFrame:
    """A row for each mark and each clip that its `reach` overlaps, under the clip's `item`."""
    pairs = overlaps(reach, clips, ["path", "channel"])
    items = clips[["item", "seconds"]].iloc[pairs.second].reset_index(drop=True)
    return marks.iloc[pairs["first"]].reset_index(drop=True).join(items)
