"""What `search` remembers: the original examples, and every verdict on a hit, over any number of
rounds.

A run keeps what it was given in examples.csv and verdicts.csv. New verdicts are written in its
hits.csv or review.csv, or come in a table of their own.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas as pd

from torchcrowd.data.annotations.reading import find_reader
from torchcrowd.data.audio import Clip
from torchcrowd.data.cells import Table
from torchcrowd.data.frames import is_frame_file
from torchcrowd.data.manifest import read_manifest
from torchcrowd.data.options import AudioOptions
from torchcrowd.data.tables import TABLE_SUFFIXES, open_table
from torchcrowd.errors import InputError
from torchcrowd.review.places import (
    NO,
    PLACE_COLUMNS,
    UNSURE,
    YES,
    as_list,
    clips_of,
    command_of,
    follow_moves,
    is_among,
    no_places,
    own_places,
    own_table,
    places_of,
    read_places,
    same_places,
    write_places,
)
from torchcrowd.runs.config import build_config, read_request
from torchcrowd.runs.folder import VERDICTS
from torchcrowd.runs.schema import SearchConfig

EXAMPLES = "examples.csv"
EXAMPLE_COLUMNS = ["item", *PLACE_COLUMNS, "label"]
VERDICT_COLUMNS = [*PLACE_COLUMNS, "label", "verdict"]


@dataclass(frozen=True)
class Memory:
    """Tables of places.

    An example's query is its `label`, or else its `item`; a verdict's is its `label`.
    """

    examples: pd.DataFrame = field(
        default_factory=lambda: no_places().assign(item="")[EXAMPLE_COLUMNS]
    )
    verdicts: pd.DataFrame = field(default_factory=lambda: no_places()[VERDICT_COLUMNS])
    notes: tuple[str, ...] = ()

    @property
    def queries(self) -> pd.Series:
        return self.examples.label.where(self.examples.label != "", self.examples["item"])

    def then(self, later: "Memory") -> "Memory":
        """With the `later` one's examples and verdicts too.

        Where both have judged a place, the later is right.
        """
        examples = pd.concat([self.examples, later.examples], ignore_index=True)
        real_paths = [str(Path(path).resolve()) for path in examples.path]
        keys = examples[PLACE_COLUMNS].assign(path=real_paths, query=Memory(examples).queries)
        verdicts = pd.concat([self.verdicts, later.verdicts], ignore_index=True)
        return Memory(
            examples[~keys.duplicated()].reset_index(drop=True),
            _latest(verdicts),
            self.notes + later.notes,
        )

    def write(self, folder: Path) -> None:
        write_places(self.examples, folder / EXAMPLES)
        if len(self.verdicts):
            write_places(self.verdicts, folder / VERDICTS)


def recall(config: SearchConfig, corpus: Sequence[Clip], say: Callable[[str], None]) -> Memory:
    """All that --queries holds, and what the run that is being replaced knew of the same queries."""
    memory = _read_queries(config)
    if config.out is not None and command_of(config.out) == "search":
        memory = _continued(config.out, memory).then(memory)
    memory = replace(memory, examples=follow_moves(memory.examples, corpus))
    memory = replace(memory, verdicts=_latest(follow_moves(memory.verdicts, corpus)))

    # A query that comes without its examples starts from its first confirmed hit.
    orphans = memory.verdicts[~memory.verdicts.label.isin(memory.queries)]
    firsts = orphans[orphans.verdict == YES].drop_duplicates("label")
    memory = memory.then(Memory(firsts.assign(item=firsts.label + "#1")[EXAMPLE_COLUMNS]))
    if memory.examples.empty:
        raise InputError(
            "--queries: no row is confirmed, and there is no example. Write yes in the verdict "
            "column of the hits that are right, or list the run that found them too, as in "
            "--queries '[runs/hits,verdicts.csv]'."
        )
    if len(orphans):
        say(
            f"{orphans.label.nunique():,} queries have verdicts but no example, so only those "
            "with a confirmed hit are sought. To keep the examples, list the run that found the "
            "hits in --queries too."
        )
    return memory


def hits_to_judge(run: Path) -> pd.DataFrame:
    """A finished search's hits that have no verdict: every query's best, then every query's second,
    and so on.

    Returns their places, `label` (the query), `clip`, and `example`: a clip of the query, or None
    if it is lost.
    """
    table, memory = own_table(run / "review.csv"), read_run(run)
    hits = no_places() if table is None else read_places(table)
    if table is not None and (own := table.find(["own"])):
        hits = hits[table.text(own).str.lower() != "true"]
    hits = hits[~is_among(hits, memory.verdicts, ["label"])]
    rank = hits.groupby("label").cumcount()
    order = np.argsort(rank.to_numpy(), kind="stable")
    hits, items = hits.iloc[order], (hits.label + "#" + (rank + 1).astype(str)).iloc[order]
    example_of: dict[str, Clip] = {}
    for query, clip in zip(
        memory.queries, clips_of(memory.examples, memory.examples["item"]), strict=True
    ):
        example_of.setdefault(query, clip)
    examples = [example_of.get(query) for query in hits.label]
    return (
        hits[[*PLACE_COLUMNS, "label"]]
        .assign(clip=clips_of(hits, items), example=examples)
        .reset_index(drop=True)
    )


def read_run(run: Path) -> Memory:
    """What a search was given, and the verdicts that have been written in its tables since."""
    given = _given_to(run)
    tables = [own_table(run / name) for name in ("hits.csv", "review.csv")]
    written = [
        read_places(table) for table in tables if table is not None and table.find(["verdict"])
    ]
    verdicts = pd.concat([given.verdicts, own_places(run / VERDICTS), *written], ignore_index=True)
    # A confirmed hit stands in all three tables, and may have been rejected in just one.
    return Memory(
        given.examples,
        _latest(verdicts.sort_values("verdict", key=lambda v: v == NO, kind="stable")),
    )


def _given_to(run: Path) -> Memory:
    if (table := own_table(run / EXAMPLES)) is not None:
        return Memory(read_places(table).assign(item=table.text("item"))[EXAMPLE_COLUMNS])
    # Release 0.1.0 kept only the path of its queries.
    config = build_config("search", read_request(run / "config.yaml").flags)
    assert isinstance(config, SearchConfig)
    try:
        return _read_queries(config)
    except (InputError, RecursionError):
        return Memory()


def _read_queries(config: SearchConfig) -> Memory:
    options = replace(config, tier=config.query_tier or config.tier)
    memory, runs = Memory(), set()
    for path in as_list(config.queries):
        table = _verdict_table(path, options)
        run = path if table is None else path.parent
        if is_search := command_of(run) == "search":
            if run.resolve() not in runs:
                memory = memory.then(read_run(run))
            runs.add(run.resolve())
        if table is None and not is_search:
            memory = memory.then(_read_examples(path, options))
        elif table is not None and not (
            is_search and path.name in ("hits.csv", "review.csv", VERDICTS)
        ):
            memory = memory.then(Memory(verdicts=_read_verdicts(table)))
    return memory


def _verdict_table(path: Path, options: AudioOptions) -> Table | None:
    if not path.is_file() or path.suffix.lower() not in TABLE_SUFFIXES:
        return None
    if find_reader(path, options) or is_frame_file(path):
        return None
    table = open_table(path, options)
    return table if table.find(["verdict"]) else None


def _read_verdicts(table: Table) -> pd.DataFrame:
    verdicts = read_places(table)
    if (column := table.find_item_column()) is not None:
        verdicts["label"] = verdicts.label.where(verdicts.label != "", table.text(column))
    if len(nameless := np.flatnonzero((verdicts.label == "") & (verdicts.verdict != ""))):
        raise InputError(
            f"{table.place(nameless[0])}: the verdict names no query. Give it in a column called "
            "label."
        )
    return verdicts[VERDICT_COLUMNS]


def _read_examples(path: Path, options: AudioOptions) -> Memory:
    manifest = read_manifest(path, options)
    labels = manifest.table["label"].to_numpy() if "label" in manifest.table else ""
    examples = places_of(manifest.clips).assign(item=manifest.items, label=labels)
    return Memory(examples[EXAMPLE_COLUMNS], notes=tuple(manifest.notes))


def _continued(replaced: Path, memory: Memory) -> Memory:
    """The part of a replaced run that `memory` goes on with.

    A query's name alone may now stand for another sound.
    """
    earlier = read_run(replaced)
    if memory.examples.empty:
        return earlier
    before, now = (each.examples.assign(query=each.queries) for each in (earlier, memory))
    same_queries = before["query"][is_among(before, now, ["query"])]
    return Memory(verdicts=earlier.verdicts[earlier.verdicts.label.isin(same_queries)])


def _latest(verdicts: pd.DataFrame) -> pd.DataFrame:
    """One verdict for each place of each query: the last, though "cannot tell" gives way to any
    other.
    """
    given = verdicts.loc[verdicts.verdict != "", VERDICT_COLUMNS]
    given = given.sort_values(
        "verdict", key=lambda verdict: verdict != UNSURE, kind="stable", ignore_index=True
    )
    pairs = same_places(given, given, ["label"])
    return given.drop(index=pairs["first"][pairs["first"] < pairs.second]).reset_index(drop=True)
