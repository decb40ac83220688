"""The store of listeners' answers about spans of recordings, and what `search` keeps in it.

An answer table is a span table (data/spans.py) with a row for each `answer` that a `listener` gave
to a `question`, the oldest first. Ids change from run to run and spans do not, so an answer belongs
to its span. `read_rows` reads one from a run's table or a saved page, and `merge_answers` keeps the
latest. None of those files names its listener, so `listener` is blank.

In a search, the question is the query and the answer is a verdict. A run keeps what it was given in
examples.csv and verdicts.csv; new verdicts are written in its hits.csv or review.csv, or come in a
table of their own. review/clusters.py has the questions about clusters.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from os.path import realpath
from pathlib import Path

import numpy as np
import pandas as pd

from torchcrowd.data.annotations.reading import find_reader
from torchcrowd.data.audio import Clip
from torchcrowd.data.cells import Table
from torchcrowd.data.frames import is_frame_file
from torchcrowd.data.locating import Recordings
from torchcrowd.data.manifest import label_column, read_manifest, table_manifest
from torchcrowd.data.options import AudioOptions
from torchcrowd.data.sheets.answers import as_paths
from torchcrowd.data.spans import SPAN_COLUMNS, as_manifest, latest, span_table
from torchcrowd.data.tables import TABLE_SUFFIXES, open_table, write_table
from torchcrowd.errors import InputError
from torchcrowd.retrieval.spans import NO, UNSURE, YES, is_among
from torchcrowd.review.study import read_config
from torchcrowd.runs.context import Context
from torchcrowd.runs.folder import VERDICTS, command_of
from torchcrowd.runs.schema import SearchConfig

EXAMPLES = "examples.csv"
VERDICT_TABLES = VERDICTS, "hits.csv", "review.csv"
EXAMPLE = "example"  # the answer in a row that is one of a query's examples
FILE_SPAN = SPAN_COLUMNS[1:]  # without the id
SPELLINGS = (
    dict.fromkeys(("yes", "y", "true", "1", "1.0", "x", "ok"), YES)
    | dict.fromkeys(("no", "n", "false", "0", "0.0"), NO)
    | {"?": UNSURE, "": ""}
)


def answer_table(clips: Sequence[Clip] = (), **columns: object) -> pd.DataFrame:
    """Columns that are not given are blank. The question is the `label`, or else the `item`."""
    blanks = dict.fromkeys(("listener", "answer", "label", "cluster", "own"), "")
    rows = span_table(clips).assign(**blanks | columns)
    return rows.assign(question=rows.label.mask(rows.label == "", rows["item"]))


def read_rows(table: Table) -> pd.DataFrame:
    """A manifest, which may repeat an id, with each row's verdict as its answer.

    Its `label`, `cluster`, `own` and any `group` go along.
    """
    numbered = table.cells.drop_columns({"item"} & set(table.columns))
    numbered = numbered.append_column("item", [np.arange(len(table)).astype(str)])
    options = AudioOptions(rename=getattr(table.options, "rename", None))
    clips = table_manifest(replace(table, cells=numbered), options).clips
    columns = {name: table.find([name]) for name in ("cluster", "group", "own")}
    columns["item"] = table.find_item_column()
    columns["label"] = table.find(["query"]) or label_column(table)
    columns["answer"] = table.find(["verdict"])
    texts = {name: table.text(column) for name, column in columns.items() if column}
    rows = answer_table(clips, **{"item": ""} | texts)
    verdicts = rows.answer.str.lower().map(SPELLINGS)
    if verdicts.hasnans:
        unclear = verdicts.isna().argmax()
        raise InputError(
            f"{table.place(unclear, columns['answer'])}: {rows.answer[unclear]!r} is not a "
            "verdict. Write yes or no, or leave it blank."
        )
    return rows.assign(answer=verdicts)


def read_run_table(path: Path, only_with: str | None = None) -> pd.DataFrame:
    """No rows if the table is missing or empty, or lacks the column `only_with`."""
    if path.is_file() and len(path.read_bytes().strip().splitlines()) > 1:
        table = open_table(path, AudioOptions(decimal="point"))
        if only_with is None or table.find([only_with]):
            return read_rows(table)
    return answer_table()


def write_rows(rows: pd.DataFrame, columns: list[str], path: Path) -> None:
    write_table(as_manifest(rows[columns]).rename(columns={"answer": "verdict"}), path)


def merge_answers(answers: pd.DataFrame, on: Sequence[str] = ()) -> pd.DataFrame:
    """Each listener's latest answer to each question about a span. A blank withdraws the earlier.

    Two spans are the same if they share half of the shorter, and agree `on` any further columns.
    """
    answers = _with_recordings(answers.reset_index(drop=True))
    current = latest(answers, ["recording", "channel", "listener", "question", *on])
    return current[current.answer != ""].reset_index(drop=True)


def follow_moves(rows: pd.DataFrame, clips: Sequence[Clip]) -> pd.DataFrame:
    """With each file that is gone replaced by the one among `clips` that it has become."""
    matches = Recordings(clip.path for clip in clips).match(map(Path, rows.path.unique()))
    moved = {str(old): str(new) for old, new in matches.items() if not old.exists()}
    return rows.assign(path=rows.path.map(moved).astype("str").fillna(rows.path))


def _with_recordings(rows: pd.DataFrame) -> pd.DataFrame:
    """A `recording` is known by its real path."""
    return rows.assign(recording=rows.path.map(cache(realpath)))


def recall_search(
    config: SearchConfig, clips: Sequence[Clip], context: Context
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The examples and verdicts of --queries, and of the run that is being replaced.

    Both are span tables with a `label`. Examples have their `query`, and verdicts their `verdict`.
    The new run keeps them for the next.
    """
    rows = _read_queries(config, context.say)
    if config.out and command_of(config.out) == "search":
        rows = pd.concat([_continued(read_search(config.out), rows), rows])
    examples = follow_moves(examples_in(rows), clips)
    verdicts = follow_moves(verdicts_in(rows), clips)
    # "Cannot tell" gives way to any other verdict.
    verdicts = merge_answers(verdicts.iloc[np.argsort(verdicts.answer != UNSURE, kind="stable")])
    verdicts["label"] = verdicts.question

    # A query that comes without its examples starts from its first confirmed hit.
    orphans = verdicts[~verdicts.question.isin(examples.question)]
    firsts = orphans[orphans.answer == YES].drop_duplicates("question")
    examples = _with_recordings(pd.concat([examples, firsts.assign(item=firsts.label + "#1")]))
    examples = examples.drop_duplicates(
        ["recording", *FILE_SPAN[1:], "question"], ignore_index=True
    )
    if examples.empty:
        raise InputError(
            "--queries: no row is confirmed, and there is no example. Write yes in the verdict "
            "column of the hits that are right, or list the run that found them too, as in "
            "--queries '[runs/hits,verdicts.csv]'."
        )
    if len(orphans):
        context.say(
            f"{orphans.question.nunique():,} queries have verdicts but no example, so only those "
            "with a confirmed hit are sought. To keep the examples, list the run that found the "
            "hits in --queries too."
        )
    columns = [*SPAN_COLUMNS, "label"]
    write_rows(examples, columns, context.folder / EXAMPLES)
    if len(verdicts):
        write_rows(verdicts, [*FILE_SPAN, "label", "answer"], context.folder / VERDICTS)
    return (
        examples[columns].assign(query=examples.question),
        verdicts[columns].assign(verdict=verdicts.answer),
    )


def read_search(run: Path) -> pd.DataFrame:
    """What a search was given, and the verdicts that have been written in its tables since."""
    given = read_run_table(run / EXAMPLES).assign(answer=EXAMPLE)
    if given.empty:  # release 0.1.0 kept only the path of its queries
        with suppress(InputError, RecursionError):
            given = _read_queries(read_config(run), lambda _: None)
    rows = pd.concat([given, *(read_run_table(run / name, "verdict") for name in VERDICT_TABLES)])
    # A confirmed hit stands in all three tables, and may have been rejected in just one.
    return rows.iloc[np.argsort(rows.answer == NO, kind="stable")]


def examples_in(rows: pd.DataFrame) -> pd.DataFrame:
    return rows[rows.answer == EXAMPLE]


def verdicts_in(rows: pd.DataFrame) -> pd.DataFrame:
    """In these files a blank is a hit that is not yet judged, and withdraws nothing."""
    return rows[rows.answer.isin([YES, NO, UNSURE])]


def _read_queries(config: SearchConfig, say: Callable[[str], None]) -> pd.DataFrame:
    """A table of verdicts that lies in a run brings that run with it."""
    options = replace(config, tier=config.query_tier or config.tier)
    parts, runs = [answer_table()], set()
    for path in as_paths(config.queries):
        table = _verdict_table(path, options)
        run = path if table is None else path.parent
        is_search = command_of(run) == "search"
        if is_search and run.resolve() not in runs:
            runs.add(run.resolve())
            parts.append(read_search(run))
        if table is None and not is_search:
            manifest = read_manifest(path, options)
            for note in manifest.notes:
                say(note)
            labels = manifest.table["label"].array if "label" in manifest.table else ""
            parts.append(answer_table(manifest.clips, label=labels, answer=EXAMPLE))
        elif table is not None and not (is_search and path.name in VERDICT_TABLES):
            verdicts = verdicts_in(read_rows(table))
            nameless = verdicts.index[verdicts.question == ""]
            if len(nameless):
                raise InputError(
                    f"{table.place(nameless[0])}: the verdict names no query. Give it in a column "
                    "called label."
                )
            parts.append(verdicts)
    return pd.concat(parts)


def _verdict_table(path: Path, options: AudioOptions) -> Table | None:
    is_table = path.is_file() and path.suffix.lower() in TABLE_SUFFIXES
    if not is_table or find_reader(path, options) or is_frame_file(path):
        return None
    table = open_table(path, options)
    return table if table.find(["verdict"]) else None


def _continued(replaced: pd.DataFrame, rows: pd.DataFrame) -> pd.DataFrame:
    """The part of a replaced run that `rows` go on with. A query's name may now be another's."""
    before, now = examples_in(replaced), examples_in(rows)
    if now.empty:
        return replaced
    same_queries = before.question[is_among(before, now, ["question"])]
    return verdicts_in(replaced[replaced.question.isin(same_queries)])
