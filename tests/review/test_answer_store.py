"""The store's rule, against a plain dictionary, over random sequences of what people do.

`Page` writes what the browser would. The sounds are files of random bytes, which are never decoded.
"""

import itertools
import shutil
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from torchcrowd.data.audio import Clip
from torchcrowd.data.locating import span_digest, with_digests
from torchcrowd.data.options import DatasetOptions
from torchcrowd.data.sheets.labels import read_labels
from torchcrowd.data.spans import span_table
from torchcrowd.review.answers import recall_search
from torchcrowd.review.clusters import carry_over, recall_clusters
from torchcrowd.runs.folder import writing_run
from torchcrowd.runs.schema import DiscoverConfig, SearchConfig, SegmentConfig

SOUNDS, SECONDS, LISTENERS = range(3), range(2), ["ann", "ben"]
SPANS = list(itertools.product(SOUNDS, SECONDS))
ACTIONS = ["answer"] * 8 + ["undo"] * 3 + ["save"] * 3 + ["reload", "copy", "move", "round", "page"]


class Page:
    def __init__(self, name, listener, clips):
        self.name, self.listener, self.clips = name, listener, clips
        self.digests = {span: span_digest(clip) for span, clip in clips.items()}
        self.rows = with_digests(span_table(clips.values())).to_dict("records")
        self.answers, self.undo_steps = {}, []  # by span: the answer or None, and its time

    def answer(self, span, value, time):
        self.undo_steps.append((span, self.answers.get(span, [None])[0]))
        self.answers[span] = value, time

    def undo(self, time):
        if self.undo_steps:
            span, value = self.undo_steps.pop()
            self.answers[span] = value, time


class Study:
    """`said` is the plain dictionary: by page, listener and span, what has been saved."""

    def __init__(self, folder, rng):
        self.folder, self.rng, self.numbers = folder, rng, itertools.count()
        self.files, self.said, self.saved, self.run = {}, {}, [], None
        for sound in SOUNDS:
            self.files[sound] = folder / f"{sound}.wav"
            self.files[sound].write_bytes(rng.bytes(20))

    def clips(self):
        files = self.files
        return {(s, t): Clip(f"{files[s].stem}_{t}", files[s], t, t + 0.9) for s, t in SPANS}

    def new_page(self):
        return Page(f"page-{next(self.numbers)}", self.rng.choice(LISTENERS), self.clips())

    def relocate(self, keep):
        """The files change folder and swap names. Other sounds may take their old places."""
        (new := self.folder / f"audio{next(self.numbers)}").mkdir()
        for sound, name in zip(SOUNDS, self.rng.permutation(SOUNDS), strict=True):
            old = self.files[sound]
            self.files[sound] = shutil.copy(old, new / f"{name}.wav")
            if not keep:
                old.unlink() if self.rng.random() < 0.5 else old.write_bytes(self.rng.bytes(20))

    def save(self, page):
        rows = []
        for span, row in zip(SPANS, page.rows, strict=True):
            value, time = page.answers.get(span, (None, ""))
            if time:
                self.said[page.name, page.listener, span] = value, time
            if time or self.saves_every_row:
                origin = {"listen_page": page.name, "timestamp": time}
                rows.append(origin | self.row(page, span, row, value))
        if page.answers:
            self.saved.append(self.folder / f"saved{next(self.numbers)}.csv")
            pd.DataFrame(rows).to_csv(self.saved[-1], index=False)

    def another_round(self):
        """On the last run and the new files, in any order, with some of the old ones again."""
        files = [self.saved[k] for k in self.rng.permutation(len(self.saved))]
        out = self.folder / f"run{next(self.numbers)}"
        with writing_run(out, "", overwrite=False, inputs=[], warn=pytest.fail) as (folder, _):
            context = SimpleNamespace(folder=folder, say=print, warn=pytest.fail)
            (folder / "config.yaml").write_text(f"job: {self.job}")
            found = self.recall(files, context)
        assert found == self.expected()
        self.run = out
        if self.job != "train":  # which is given all the files each time
            self.saved = [file for file in files if self.rng.random() < 0.4]

    def in_order(self):
        standing = [(time, *key[1:], value) for key, (value, time) in self.said.items() if value]
        return [row[1:] for row in sorted(standing)]

    def span_of(self, row):
        (sound,) = (sound for sound in SOUNDS if str(self.files[sound]) == row.path)
        return sound, round(row.start)


class Hits(Study):
    job, values, saves_every_row = "search", ["yes", "no", "?", "other"], False

    def row(self, page, span, row, value):
        label = {"yes": "word", "other": "other"}.get(value)
        verdict = {"other": "no"}.get(value, value)
        return row | {
            "query": "word",
            "label": label,
            "verdict": verdict,
            "heard_by": page.listener,
        }

    def recall(self, files, context):
        (example := self.folder / "word.wav").write_bytes(b"word")
        config = SearchConfig(queries=[self.run or example, *files])
        examples, verdicts = recall_search(config, list(self.clips().values()), context)
        assert ("other" in set(examples["query"])) == ("other" in set(verdicts.label))
        settled = verdicts[verdicts.verdict != "?"].itertuples()
        return sorted(((self.span_of(row), row.label), row.verdict) for row in settled)

    def expected(self):
        last = {}
        for listener, span, value in self.in_order():
            last.pop((listener, span), None)
            last[listener, span] = value
        verdicts = {}
        for (_, span), value in last.items():
            if value == "other":
                verdicts |= {(span, "word"): "no", (span, "other"): "yes"}
            elif value != "?":
                verdicts[span, "word"] = value
        return sorted(verdicts.items())


class Names(Study):
    """Each span is a cluster of its own, so a no drops a cluster."""

    job, values, saves_every_row = "segment", ["007", "7", "a;b", "no", "?"], True

    def row(self, page, span, row, value):
        is_name = value not in (None, "no", "?")
        answer = {"label": value, "verdict": "yes"} if is_name else {"label": "", "verdict": value}
        return row | answer | {"heard_by": page.listener}

    def recall(self, files, context):
        clips = list(self.clips().values())
        config = SegmentConfig(names=[*filter(None, [self.run]), *files])
        spans = span_table(clips).assign(label=[f"type{k + 1:02d}" for k in range(len(clips))])
        known = recall_clusters("segment", config, clips)
        kept = carry_over(spans, known, "segment", context.folder, context)
        kept.to_csv(context.folder / "segments.csv", index=False)
        names = kept.label.mask(kept.label == kept.cluster, "?")
        return dict(zip(map(self.span_of, kept.itertuples()), names, strict=True))

    def expected(self):
        names = dict.fromkeys(SPANS, "?") | {span: value for _, span, value in self.in_order()}
        return {span: name for span, name in names.items() if name != "no"}


class Ratings(Study):
    """Another page is a retest, so its rating counts as well."""

    job, values, saves_every_row = "train", ["low", "high", "?"], False

    def row(self, page, span, row, value):
        answer = {"label": None if value == "?" else value, "undone": None if value else "yes"}
        return {
            "item": row["item"],
            "annotator": page.listener,
            "digest": page.digests[span],
        } | answer

    def recall(self, files, context):
        clips = self.clips()
        span_table(clips.values()).to_csv(audio := self.folder / "clips.csv", index=False)
        (old := self.folder / "old.csv").write_text("item,annotator,label\nx,cy,low\ny,cy,high\n")
        ratings = read_labels([old, *files], DatasetOptions(audio=audio)).traits["label"].to_frame()
        span_of = {clip.item: span for span, clip in clips.items()}
        heard = ratings[ratings.annotator != "cy"]
        return sorted(
            zip(heard.annotator, map(span_of.get, heard["item"]), heard.label, strict=True)
        )

    def expected(self):
        return sorted(rating for rating in self.in_order() if rating[2] != "?")


@pytest.mark.parametrize("seed", [0, 13])
@pytest.mark.parametrize("kind", [Hits, Names, Ratings])
def test_no_sequence_of_actions_loses_changes_or_misplaces_an_answer(kind, seed, tmp_path):
    rng = np.random.default_rng(seed)
    study = kind(tmp_path, rng)
    pages = [study.new_page(), study.new_page()]
    for step, action in enumerate([*rng.choice(ACTIONS, 90), "round"]):
        page, time = rng.choice(pages[-3:]), f"2030-01-01T10:00:00.{step:03d}Z"
        if action == "answer":
            page.answer(SPANS[rng.integers(len(SPANS))], str(rng.choice(study.values)), time)
        elif action == "undo":
            page.undo(time)
        elif action == "reload":
            page.undo_steps.clear()
        elif action == "save":
            study.save(page)
        elif action in ("copy", "move"):
            study.relocate(keep=action == "copy")
        elif action == "page":
            pages.append(study.new_page())
        else:
            study.another_round()


def test_members_that_overlap_keep_their_own_latest_names(tmp_path):
    spans = {"path": tmp_path / "a.wav", "start": [1.0, 1.1], "end": [2.0, 2.1]}
    first = pd.DataFrame(spans).assign(cluster=["term0001", "term0002"], label=["cat", "cats"])
    first.to_csv(tmp_path / "first.csv", index=False)
    first[:1].assign(label="hat").to_csv(tmp_path / "second.csv", index=False)
    first[1:].assign(label="", verdict="no").to_csv(tmp_path / "third.csv", index=False)
    pages = [tmp_path / f"{name}.csv" for name in ("first", "second", "third")]
    known = recall_clusters("discover", DiscoverConfig(names=pages[:2]), [])
    assert list(known.label) == ["hat", "cats"]
    assert list(recall_clusters("discover", DiscoverConfig(names=pages), []).answer) == ["", "no"]
