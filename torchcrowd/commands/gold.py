"""Scoring the sounds that `segment`, `predict --detect` and `search` find against --gold."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from torchcrowd.data.audio import AudioInfo, Clip
from torchcrowd.data.locating import Recordings
from torchcrowd.data.manifest import read_marks
from torchcrowd.data.options import AudioOptions
from torchcrowd.errors import InputError, listing
from torchcrowd.events.scoring import repeated_marks, score_events
from torchcrowd.options import subset
from torchcrowd.runs.context import Context
from torchcrowd.runs.schema import EventOptions

# BirdNET's classes that are no event, and the names that Praat and aligners give to pauses.
BACKGROUND = ("background", "noise", "other", "silence", "nocall", "silent", "sil")
MAX_REPEATED = 0.05  # of the marks; in field recordings of birds, 2 of 5,480 do


class Gold:
    """The marks in `clips`. Each annotator is scored against on the clips that they checked.

    `marks` has item, annotator, start, end and label; `checked` has item and annotator.
    """

    def __init__(
        self,
        config: EventOptions,
        clips: Sequence[Clip],
        infos: Sequence[AudioInfo],
        context: Context,
    ) -> None:
        self.context = context
        names = BACKGROUND if config.background is None else config.background
        self.background = [name.casefold() for name in names]
        rows = _rows_of_clips(config, clips, context)
        seconds = {clip.item: info.seconds for clip, info in zip(clips, infos, strict=True)}
        if len(late := rows[rows.start > rows["item"].map(seconds)]):
            raise InputError(
                f"{config.gold}: {len(late):,} marks start after their recording's end "
                f"({listing(late['item'].unique(), 5)}). To name their unit, see --rename."
            )
        self.checked = rows[["item", "annotator"]].drop_duplicates()
        marks = self._without_background(rows[rows.inside], "marks")
        repeated = repeated_marks(marks, ["item", "annotator", "channel", "label"])
        if repeated.mean() > MAX_REPEATED:
            raise InputError(
                f"{config.gold}: {repeated.sum():,} sounds are marked twice, as by two annotators "
                f"({listing(marks['item'][repeated].unique(), 5)}). Give one annotator's "
                "files, or a manifest that names them: see --rename '{its_name: annotator}'."
            )
        # Raven lists a selection once for each channel.
        self.marks = marks.drop_duplicates(["item", "annotator", "start", "end", "label"])
        if len(annotators := self.checked.annotator.unique()) > 1:
            context.say(f"Scores pool the counts against each annotator ({listing(annotators)}).")
        if len(bare := pd.Index([clip.item for clip in clips]).difference(rows["item"])):
            context.say(
                f"{len(bare):,} recordings are not in --gold, and are not scored "
                f"({listing(bare, 5)}). If they hold no sound, give each a row of blank times."
            )

    def seek(self, labels: pd.Series) -> bool:
        """Keep only the marks that have these labels, if any has."""
        sought = self.marks.label.isin(labels)
        if sought.any():
            self.marks = self.marks[sought]
        elif (self.marks.label != "").any():
            others = listing(self.marks.label.unique())
            self.context.warn(f"No label of --gold ({others}) is a query's: only times are scored.")
        return bool(sought.any())

    def score(
        self,
        found: pd.DataFrame,
        *,
        labelled: bool,
        examples: pd.DataFrame | None = None,
    ) -> dict[str, float]:
        """`examples` find themselves, so their places are left out on both sides."""
        found = self._without_background(found, "found sounds").merge(self.checked, on="item")
        marks = self.marks
        if examples is not None:
            found, marks = _outside(found, examples), _outside(marks, examples)
        scores = score_events(found, marks)
        summary = "event F is {event_f:.3f} (precision {precision:.3f}, recall {recall:.3f})"
        if labelled and (marks.label != "").any():
            scores["labelled_event_f"] = score_events(found, marks, labelled=True)["event_f"]
            summary += ", and {labelled_event_f:.3f} with the labels"
            if unmarked := sorted(set(found.label) - set(self.marks.label)):
                self.context.warn(
                    f"--gold marks no {listing(unmarked)}, so sounds of these classes count as "
                    "errors. If a class is background, name it with --background."
                )
        summary = summary.format(**scores).replace("nan", "undefined")
        self.context.say(f"Against the annotations, {summary}.")
        return scores

    def _without_background(self, spans: pd.DataFrame, noun: str) -> pd.DataFrame:
        background = spans.label.astype(str).str.casefold().isin(self.background)
        if background.any():
            self.context.say(
                f"{background.sum():,} {noun} are background "
                f"({listing(spans.label[background].unique())}), and are not scored."
            )
        return spans[~background]


def _rows_of_clips(config: EventOptions, clips: Sequence[Clip], context: Context) -> pd.DataFrame:
    """Each clip with all rows of its recording. A mark is `inside` the clip if its middle is."""
    assert config.gold is not None
    # An annotation file's recording is also sought in this folder.
    folder = config.audio if config.audio and config.audio.is_dir() else clips[0].path.parent
    rows, notes = read_marks(config.gold, replace(subset(config, AudioOptions), audio=folder))
    for note in notes:
        context.say(note)
    recordings = Recordings(clip.path for clip in clips).match(rows.path)
    parts = pd.DataFrame(
        [(c.item, c.path.resolve(), c.start or 0, c.end or np.inf, c.channel) for c in clips],
        columns=["item", "path", "first", "last", "heard"],
    )
    rows = rows.assign(path=rows.path.map(recordings.get).astype(object)).merge(parts, on="path")
    rows = rows[rows.heard.isna() | rows.channel.isna() | (rows.heard == rows.channel)]
    if rows.empty:
        raise InputError(f"{config.gold}: no span lies in a recording of --audio. Check the paths.")
    middles = (rows.start + rows.end) / 2
    return rows.assign(inside=middles.between(rows["first"], rows["last"], inclusive="left"))


def _outside(spans: pd.DataFrame, places: pd.DataFrame) -> pd.DataFrame:
    """The spans whose middle is in none of the places."""
    middles = spans[["item"]].assign(middle=(spans.start + spans.end) / 2)
    joined = middles.reset_index().merge(places, on="item")
    return spans.drop(index=joined["index"][joined.middle.between(joined.start, joined.end)])
