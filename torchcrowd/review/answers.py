"""The store of listeners' answers about spans of recordings, and what `search` keeps in it.

An answer table is a span table (data/spans.py) with a row for each `answer` to a `question`.
Ids, names and paths change, so an answer belongs to its span of the recording with its `digest`.
An answer from a page also says who it was `heard_by`, on which `listen_page`, and its `timestamp`.

For a hit or a detection, the question is its query or class, and the answer is a verdict. Beside a
no, `label` may say what it is instead. A run keeps what it was given in examples.csv and
verdicts.csv. review/clusters.py has the answers about clusters.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from torchcrowd.data.annotations.reading import find_reader
from torchcrowd.data.audio import Clip
from torchcrowd.data.cells import Table
from torchcrowd.data.frames import is_frame_file
from torchcrowd.data.locating import with_digests
from torchcrowd.data.manifest import label_column, read_manifest, table_manifest
from torchcrowd.data.options import AudioOptions
from torchcrowd.data.paths import as_paths
from torchcrowd.data.sheets.answers import NO, SPELLINGS, UNSURE, YES
from torchcrowd.data.spans import SPAN_COLUMNS, as_manifest, overlaps, span_table
from torchcrowd.data.tables import TABLE_SUFFIXES, open_table, write_table
from torchcrowd.errors import InputError, Say, listing, number_of
from torchcrowd.runs.config import read_config
from torchcrowd.runs.context import Context
from torchcrowd.runs.folder import VERDICTS, command_of, is_edited
from torchcrowd.runs.schema import SearchConfig

EXAMPLES = "examples.csv"
HIT_TABLES = "hits.csv", "review.csv"
EXAMPLE = "example"  # the answer in a row that is one of a query's examples
FILE_SPAN = [*SPAN_COLUMNS[1:], "digest"]  # without the id
ORIGIN = ["heard_by", "listen_page", "timestamp"]
CARRIED = ["digest", "query", "cluster", "said", "overruled", "own", "score", "confidence", *ORIGIN]


def answer_table(clips: Sequence[Clip] = (), **columns: object) -> pd.DataFrame:
    """Columns that are not given are blank. The question is the `query`, `label` or `item`.

    A row without a `digest` is about the file that is at its path now.
    """
    rows = span_table(clips).assign(**dict.fromkeys(["answer", "label", *CARRIED], "") | columns)
    rows.update(with_digests(rows[rows.digest == ""]).digest)
    return rows.assign(question=_or_else(rows["query"], _or_else(rows.label, rows["item"])))


def read_rows(table: Table) -> pd.DataFrame:
    """A manifest, which may repeat an id and name lost files, with each verdict as its answer."""
    columns = {name: table.find([name]) for name in ("group", *CARRIED)}
    columns.update(
        item=table.find_item_column(), label=label_column(table), answer=table.find(["verdict"])
    )
    spans = table.without(["item", columns["digest"]]).cells
    spans = spans.append_column("item", [np.arange(len(table)).astype(str)])
    options = AudioOptions(rename=getattr(table.options, "rename", None))
    clips = table_manifest(replace(table, cells=spans), options).clips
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


def read_run_table(path: Path) -> pd.DataFrame:
    """No rows if the table is missing or empty, or has no paths, as in release 0.1.0."""
    if path.is_file() and len(path.read_bytes().strip().splitlines()) > 1:
        table = open_table(path, AudioOptions(decimal="point"))
        if "path" in table:
            return read_rows(table)
    return answer_table()


def write_rows(rows: pd.DataFrame, columns: list[str], path: Path) -> None:
    write_table(as_manifest(rows[columns]).rename(columns={"answer": "verdict"}), path)


def same_sounds(first: pd.DataFrame, second: pd.DataFrame, *on: str) -> pd.DataFrame:
    """The `overlaps` in one recording that `share` half of the longer span.

    So a phrase is not the word that it holds. A lost file without a digest is known by its path.
    """
    first, second = (rows.assign(file=_or_else(rows.digest, rows.path)) for rows in (first, second))
    pairs = overlaps(first, second, ["file", "channel", *on])
    return pairs.assign(share=pairs.shared / pairs.longer).query("share >= 0.5")


def is_among(rows: pd.DataFrame, others: pd.DataFrame) -> np.ndarray:
    """Which rows have the span and the question of one of the others."""
    return np.isin(range(len(rows)), same_sounds(rows, others, "question")["first"])


def in_time_order(rows: pd.DataFrame) -> pd.DataFrame:
    """An answer without a time, such as a typed one, is later than all the rows before it."""
    times = _or_else(rows.timestamp, rows.timestamp.cummax())
    rows = rows.assign(timestamp=times, is_typed=rows.listen_page == "")
    return rows.sort_values(["timestamp", "is_typed"], ignore_index=True)


def standing(history: pd.DataFrame) -> pd.DataFrame:
    """The one verdict that counts on each span and question, which is also its `label`.

    A blank was undone. "Cannot tell" withdraws its listener's verdict or, if it names no listener,
    anybody's. Another label is a yes for that label.
    """
    said = _latest(history[history.answer != ""], "heard_by")
    others = said[(said.answer == NO) & (said.label != said.question)]
    said = pd.concat([said, others.assign(question=others.label, answer=YES)])
    is_binding = (said.answer != UNSURE) | (said.heard_by == "")
    verdicts = _latest(said.iloc[np.lexsort((said.index, is_binding))])
    return verdicts.assign(label=verdicts.question)


def follow_moves(rows: pd.DataFrame, clips: Sequence[Clip]) -> pd.DataFrame:
    """With the path of the clip that has each row's recording, if one has."""
    files = _files(clips)
    stays = rows.path.isin(files.path) & is_found(rows)
    moved = rows.digest.map(dict(zip(files.digest, files.path, strict=True))).astype("str")
    return rows.assign(path=moved.mask(stays).fillna(rows.path))


def is_found(rows: pd.DataFrame) -> pd.Series:
    """Whether each row's recording is at its path."""
    return (rows.digest != "") & (rows.digest == with_digests(rows).digest)


def only_found(rows: pd.DataFrame, remedy: str, skip: bool, warn: Say) -> pd.DataFrame:
    """Stop if a row's recording is gone or has changed; or else `skip` that row."""
    found = is_found(rows)
    if len(lost := rows.path[~found].unique()):
        fact = (
            f"{number_of(len(lost), 'recordings are gone, or have', 'recording is gone, or has')} "
            f"changed ({listing(lost, 3)}). {remedy}"
        )
        if not skip:
            raise InputError(fact)
        warn(fact)
    return rows[found]


def recall_verdicts(
    paths: Path | list[Path], clips: Sequence[Clip], context: Context
) -> pd.DataFrame:
    """What was said of detections: a span table with `label`, and a `verdict` of yes or no."""
    tables = [open_table(path, AudioOptions()) for path in as_paths(paths)]
    return _keep(pd.concat(map(_read_verdicts, tables)), clips, context).query("verdict != @UNSURE")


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
    verdicts = _keep(rows[rows.answer != EXAMPLE], clips, context)

    given = follow_moves(rows[rows.answer == EXAMPLE], clips)
    given = given.drop_duplicates([*FILE_SPAN, "question"])
    write_rows(given, ["item", *FILE_SPAN, "label"], context.folder / EXAMPLES)
    remedy = "They hold examples. Restore them or correct their paths, or pass --skip_bad true."
    given = only_found(given, remedy, config.skip_bad, context.warn)
    examples = with_first_hits(given, verdicts)
    if examples.empty:
        raise InputError(
            "--queries: no row is confirmed, and there is no example. Write yes in the verdict "
            "column of the hits that are right, or list the run that found them too, as in "
            "--queries '[runs/hits,verdicts.csv]'."
        )
    if len(orphans := verdicts.question[~verdicts.question.isin(given.question)].unique()):
        context.say(
            f"{number_of(len(orphans), 'labels have', 'label has')} verdicts but no example "
            f"({listing(orphans, 5)}), so each is sought from its first confirmed hit, if it has "
            "one. If they had examples, list the run that found the hits in --queries too."
        )
    columns = [*SPAN_COLUMNS, "label"]
    return examples[columns].assign(query=examples.question), verdicts[[*columns, "verdict"]]


def with_first_hits(examples: pd.DataFrame, verdicts: pd.DataFrame) -> pd.DataFrame:
    """A query that has no example starts from its first confirmed hit."""
    orphans = verdicts[(verdicts.answer == YES) & ~verdicts.question.isin(examples.question)]
    firsts = orphans.drop_duplicates("question")
    return pd.concat([examples, firsts.assign(item=firsts.label + "#1")], ignore_index=True)


def read_search(run: Path) -> pd.DataFrame:
    """What a search was given, and the verdicts that have been typed into its tables since."""
    given = read_run_table(run / EXAMPLES).assign(answer=EXAMPLE)
    if not (run / EXAMPLES).exists():  # release 0.1.0 kept only the path of its queries
        with suppress(InputError, RecursionError):
            given = _read_queries(read_config(run), lambda _: None)
    history = _history(read_run_table(run / VERDICTS))
    edited = [read_run_table(run / name) for name in HIT_TABLES if is_edited(run / name)]
    typed = pd.concat([answer_table(), *edited], ignore_index=True)

    # The tables also list the earlier verdicts, except a no. A cell that was cleared withdraws.
    earlier = standing(history)
    pairs = same_sounds(typed, earlier, "question")
    was = pd.Series(earlier.answer.array[pairs.second], pairs["first"]).groupby(level=0).last()
    was = was.reindex(typed.index, fill_value="")
    typed.loc[(was == YES) & (typed.answer == "") & ~is_own(typed), "answer"] = UNSURE
    typed = typed[(typed.answer != "") & (typed.answer != was) & (was != NO)]
    wrong_examples = typed[is_own(typed) & (typed.answer == NO)]
    return pd.concat([given[~is_among(given, wrong_examples)], history, typed])


def is_own(hits: pd.DataFrame) -> pd.Series:
    """Which hits are their query's examples."""
    return hits.own.str.lower() == "true"


def _or_else(texts: pd.Series, others: pd.Series) -> pd.Series:
    return texts.mask(texts == "", others)


def _files(clips: Sequence[Clip]) -> pd.DataFrame:
    return with_digests(span_table(clips)[["path"]].drop_duplicates()).query("digest != ''")


def _latest(rows: pd.DataFrame, *by: str) -> pd.DataFrame:
    """Without each row that a later one about the same span and question replaces."""
    replaced = same_sounds(rows, rows, "question", *by).query("first < second")["first"]
    return rows.reset_index(drop=True).drop(index=replaced)


def _history(verdicts: pd.DataFrame) -> pd.DataFrame:
    """Each listener's last word on each page, the oldest first.

    A blank from a page is kept, since it undoes an answer in any earlier file of that page. Other
    blanks are hits that nobody has judged.
    """
    verdicts = verdicts[(verdicts.answer != "") | (verdicts.listen_page != "")]
    verdicts = verdicts.assign(
        query=verdicts.question, label=_or_else(verdicts.label, verdicts.question)
    )
    return _latest(in_time_order(verdicts), "heard_by", "listen_page")


def _keep(verdicts: pd.DataFrame, clips: Sequence[Clip], context: Context) -> pd.DataFrame:
    """Store their history in the run, and give those that count, for each copy among `clips`."""
    history = follow_moves(_history(verdicts), clips)
    if len(history):
        columns = [*FILE_SPAN, "query", "label", "answer", *ORIGIN]
        write_rows(history, columns, context.folder / VERDICTS)
    remedy = f"{VERDICTS} keeps the verdicts on them, which count once their paths are right."
    verdicts = only_found(standing(history), remedy, True, context.warn)
    copies = verdicts.merge(_files(clips), "left", "digest", suffixes=("_judged", ""))
    return copies.assign(path=copies.path.fillna(copies.path_judged), verdict=copies.answer)


def _read_queries(config: SearchConfig, say: Say) -> pd.DataFrame:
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
        elif table is not None and not (is_search and path.name in (VERDICTS, *HIT_TABLES)):
            parts.append(_read_verdicts(table))
    return pd.concat(parts)


def _verdict_table(path: Path, options: AudioOptions) -> Table | None:
    is_table = path.is_file() and path.suffix.lower() in TABLE_SUFFIXES
    if not is_table or find_reader(path, options) or is_frame_file(path):
        return None
    table = open_table(path, options)
    return table if "verdict" in table else None


def _read_verdicts(table: Table) -> pd.DataFrame:
    if "verdict" not in table:
        raise InputError(f"{table}: no column is called verdict. Give a file that `listen` saved.")
    rows = read_rows(table)
    is_nameless = (rows.question == "") & (rows.answer != "")
    table.refuse(is_nameless, "the verdict names no query. Give it in a column called label.")
    return rows


def _continued(replaced: pd.DataFrame, rows: pd.DataFrame) -> pd.DataFrame:
    """The part of a replaced run that `rows` go on with. A query's name may now be another's."""
    before, now = (table[table.answer == EXAMPLE] for table in (replaced, rows))
    if now.empty:
        return replaced
    same_queries = before.question[is_among(before, now)]
    # Labels that were given to hits have no examples, and go on with any query.
    ended = before.question if len(same_queries) else replaced.question
    goes_on = replaced.question.isin(same_queries) | ~replaced.question.isin(ended)
    return replaced[goes_on & (replaced.answer != EXAMPLE)]
