"""What `discover` and `segment` keep from run to run: each cluster's id, name and outliers.

What was `said` of a member is yes (it has this name), no (it is an outlier) or ? (it has no name).
A new cluster is known by the spans that it shares with an earlier one. A run lists its members in
members.csv, so that the rows that were renamed in its manifest, or deleted from it, can be told.
"""

import json
from collections.abc import Sequence
from pathlib import Path
from statistics import mode

import numpy as np
import pandas as pd

from torchcrowd.data.audio import Clip
from torchcrowd.data.locating import with_digests
from torchcrowd.data.paths import as_paths
from torchcrowd.data.sheets.answers import NO, UNSURE, YES
from torchcrowd.data.tables import open_table
from torchcrowd.errors import InputError, listing
from torchcrowd.events.scoring import one_to_one
from torchcrowd.parallel import Runtime
from torchcrowd.review.answers import (
    FILE_SPAN,
    ORIGIN,
    answer_table,
    follow_moves,
    in_time_order,
    read_rows,
    read_run_table,
    same_sounds,
    write_rows,
)
from torchcrowd.runs.folder import command_of
from torchcrowd.runs.schema import NameOptions

MEMBERS = "members.csv"
# By command: its manifest, and the prefix and digits of a cluster's id.
MANIFESTS: dict = {"discover": "terms.csv", "segment": "segments.csv"}
ID_FORMATS = {"discover": ("term", 4), "segment": ("type", 2)}
# A member is in the run's manifest; or was struck out; or was found only by an earlier run.
LISTED, OUTLIER, NOT_FOUND = "", NO, UNSURE
DELETED = "deleted"  # from a manifest, which no page overrules: it may have been made before
ANSWER = ["label", "answer", "said", "overruled", *ORIGIN]
# A term that shares just one span with a named one is another word a third of the time.
MIN_MAJORITY, MIN_MATCHED = 2 / 3, 2


def recall_clusters(command: str, config: NameOptions, clips: Sequence[Clip]) -> pd.DataFrame:
    """The members that --names and the replaced run know, each with its latest name as `label`.

    The ids are those of the last run. Call it before the work, so that faults show at once.
    """
    runs, pages = _sources(as_paths(config.names))
    replaced = config.out
    # Ids alone are not worth keeping from a run that was only a try at the flags.
    if replaced and command_of(replaced) == command and _is_answered(read_members(replaced)).any():
        runs.insert(0, replaced)
    sources = [read_members(run) for run in runs] + [_read_page(page, config) for page in pages]
    if not sources:
        return answer_table()

    known = sources[max(len(runs) - 1, 0)]  # the last run, or else the first page
    answers = []
    for number, rows in enumerate(sources):
        # Members may overlap, so each answer is tied to one. An answer about another span adds it.
        member = _best_matches(rows, known)
        is_new = (member < 0) & _is_answered(rows)
        member[is_new] = len(known) + np.arange(is_new.sum())
        known = pd.concat([known, rows[is_new].assign(cluster="")], ignore_index=True)
        answers.append(rows.assign(member=member, is_saved=number >= len(runs))[member >= 0])
    latest = _latest_answers(pd.concat(answers))

    # A cluster's name reaches the members that no page held, unless they have one of their own.
    usual = known.label.groupby(known.cluster).transform(mode)
    known[ANSWER] = latest[ANSWER]
    named = known[latest.is_saved & (known.said + known.listen_page != "")]
    names = named.query("answer != @OUTLIER and cluster != ''").groupby("cluster").label.agg(mode)
    unheard = known[(known.said == "") & ((known.label == "") | (known.label == usual))]
    known.update(unheard.cluster.map(names).rename("label"))
    return follow_moves(known, clips)


def carry_over(
    spans: pd.DataFrame, known: pd.DataFrame, command: str, folder: Path | None, runtime: Runtime
) -> pd.DataFrame:
    """`spans` less the outliers, with a lasting id as `cluster` and the name or that id as `label`.

    They come with a `label` for each cluster. This writes members.csv into any `folder`.
    """
    found = with_digests(spans)
    earlier = _best_matches(found, known, one_each=False)
    before = known.reindex(earlier).set_axis(spans.index).assign(new=spans.label)
    is_kept = before.answer != OUTLIER
    before = before[is_kept]
    ids = before.new
    if len(known):
        ids = ids.map(_lasting_ids(before, known, *ID_FORMATS[command])).astype("str")
    agreed = before.new.map(_agreed_names(before)).astype("str").fillna("")
    said = before[ANSWER].fillna("")
    names = said.label.where(_is_answered(said), agreed)
    members = found[is_kept].assign(**said).assign(cluster=ids, label=names, answer=LISTED)

    # The answers about spans that are absent now must be there when those come back.
    absent = known.drop(earlier[is_kept], errors="ignore")
    absent = absent[_is_answered(absent) | ~absent.cluster.isin(ids)]
    rows = pd.concat([members, absent.replace({"answer": {LISTED: NOT_FOUND}})])
    if folder:
        write_rows(rows, [*FILE_SPAN, "cluster", *ANSWER], folder / MEMBERS)
    if len(known):
        _describe(members, known[known.answer != OUTLIER], (~is_kept).sum(), runtime)
    return spans[is_kept].assign(cluster=ids, label=names.mask(names == "", ids))


def read_members(run: Path) -> pd.DataFrame:
    """A run's members, under the names in its manifest. A row deleted from that is an outlier."""
    members, manifest = read_run_table(run / MEMBERS), run / MANIFESTS[command_of(run)]
    if not manifest.is_file():
        return members
    listed = read_run_table(manifest)
    written = members[members.answer == LISTED].reset_index(drop=True)
    # A manifest without digests means the recordings that the run read.
    digests = dict(zip(written.path, written.digest, strict=True))
    listed.update(listed.path.map(digests).rename("digest"))
    source = _best_matches(listed, written)
    before = written[["cluster", *ANSWER]].reindex(source, fill_value="").reset_index(drop=True)
    if members.empty:  # release 0.1.0 has a term's id only in those of its rows
        ids = listed["item"].str.extract(r"^(term\d+)#", expand=False)
        before["cluster"] = ids.fillna(listed.label)
    kept = ["cluster", "said", "overruled", *ORIGIN]
    listed = _as_members(listed.assign(**before[kept]))
    listed.loc[listed.answer == OUTLIER, "said"] = DELETED
    is_renamed = (listed.label != before.label) & (listed.answer == LISTED)
    listed.loc[is_renamed, ["said", *ORIGIN]] = YES, "", "", ""
    deleted = written.drop(source, errors="ignore").assign(answer=OUTLIER, said=DELETED)
    in_order = listed.iloc[np.argsort(source, kind="stable")]
    return pd.concat([in_order, deleted, members[members.answer != LISTED]], ignore_index=True)


def _sources(paths: list[Path]) -> tuple[list[Path], list[Path]]:
    """The runs and the saved pages. A table that lies in a run brings that run with it."""
    runs, pages = [], []
    for path in paths:
        run = path.parent if path.is_file() else path
        manifest = MANIFESTS.get(command_of(run))
        if manifest:
            runs.append(run)
        elif run == path:
            raise InputError(
                f"--names: {path} is neither a run of discover or segment nor a file. Give the "
                "earlier run's folder."
            )
        if not manifest or path not in (run, run / manifest, run / MEMBERS):
            pages.append(path)
    return runs, pages


def _read_page(path: Path, options: NameOptions) -> pd.DataFrame:
    rows = read_rows(open_table(path, options))
    if (rows.label + rows.answer + rows.listen_page == "").all():
        raise InputError(
            f"{path}: it has no name or verdict. Give names in the column label, and no under "
            "verdict."
        )
    members = _as_members(rows).assign(said=rows.answer)
    # A table without times, as 0.2.0 saved, cannot tell a new name from one that it only repeats.
    members.loc[(rows.listen_page + rows.answer == "") & (members.label != ""), "said"] = YES
    members.loc[rows.timestamp == "", "listen_page"] = ""
    return members


def _as_members(rows: pd.DataFrame) -> pd.DataFrame:
    """A cluster's id is no name, and only a no takes a member out."""
    return rows.assign(
        label=rows.label.mask(rows.label == rows.cluster, ""),
        answer=rows.answer.where(rows.answer == OUTLIER, LISTED),
    )


def _is_answered(rows: pd.DataFrame) -> pd.Series:
    return (rows.label + rows.said + rows.listen_page != "") | (rows.answer == OUTLIER)


def _latest_answers(rows: pd.DataFrame) -> pd.DataFrame:
    """By `member`: what was last said of it, or else a name that it had.

    A later file of a page replaces an earlier one, also where it says nothing: that is an undo.
    So other pages' answers may count again, and are kept under `overruled`, as JSON.
    """
    earlier = [
        answer | {"member": row.member, "is_saved": False}
        for row in rows[rows.overruled != ""].itertuples()
        for answer in json.loads(row.overruled)
    ]
    rows = in_time_order(pd.concat([rows, pd.DataFrame(earlier)]))
    rows = rows[~rows.duplicated(["member", "heard_by", "listen_page"], "last") | rows.is_typed]
    ranks = _is_answered(rows.assign(listen_page="")), rows.said != "", rows.said == DELETED
    ranked = rows.iloc[np.lexsort(ranks)].set_index("member").assign(overruled="")
    is_overruled = ranked.index.duplicated("last")
    latest = ranked[~is_overruled].sort_index()
    for member, answers in ranked[is_overruled & ~ranked.is_typed].groupby("member")[ANSWER]:
        latest.loc[member, "overruled"] = answers.to_json(orient="records", force_ascii=False)
    return latest


def _best_matches(spans: pd.DataFrame, members: pd.DataFrame, one_each: bool = True) -> np.ndarray:
    """Each span's position in `members`, or -1. With `one_each`, no member serves twice."""
    pairs = same_sounds(spans, members)
    is_copy = spans.path.array[pairs["first"]] != members.path.array[pairs.second]
    best_first = pairs[["first", "second"]].to_numpy()[np.lexsort((is_copy, -pairs.share))]
    matches = one_to_one(best_first) if one_each else dict(best_first[::-1])
    return np.array([matches.get(span, -1) for span in range(len(spans))], int)


def _lasting_ids(before: pd.DataFrame, known: pd.DataFrame, prefix: str, digits: int) -> dict:
    """For each `new` cluster: the id of one that shares half of the smaller, or an unused id."""
    old_sizes = known.cluster[known.answer != OUTLIER].value_counts()
    new_sizes = before.new.value_counts()
    shared = before[before.cluster != ""].groupby(["new", "cluster"]).size()
    ids = one_to_one(
        (new, old)
        for (new, old), count in shared.sort_values(ascending=False, kind="stable").items()
        if 2 * count >= min(old_sizes[old], new_sizes[new])
    )
    numbers = known.cluster.str.extract(rf"^{prefix}(\d+)$", expand=False).dropna().astype(int)
    fresh = sorted(set(before.new) - set(ids), key=lambda new: (len(new), new))
    for number, new in enumerate(fresh, max(numbers, default=0) + 1):
        ids[new] = f"{prefix}{number:0{digits}}"
    return ids


def _agreed_names(before: pd.DataFrame) -> dict[str, str]:
    """The name of each `new` cluster in which a clear majority of the matched members had one."""
    counts = before.groupby(["new", "label"]).size()
    shares = counts / counts.groupby("new").transform("sum")
    return dict(counts.index[(shares >= MIN_MAJORITY) & (counts >= MIN_MATCHED)].tolist())


def _describe(members: pd.DataFrame, known: pd.DataFrame, outliers: int, runtime: Runtime) -> None:
    clusters = members.cluster.drop_duplicates()
    names = known.label[known.label != ""].drop_duplicates()
    lost = names[~names.isin(members.label)]
    runtime.say(
        f"{clusters.isin(known.cluster).sum():,} of the {len(clusters):,} clusters keep their ids, "
        f"{len(names) - len(lost):,} of {len(names):,} names carry over, and {outliers:,} outliers "
        "stay out."
    )
    if len(lost):
        runtime.warn(
            f"Nothing was found again of {listing(lost)}. {MEMBERS} keeps the names for later runs."
        )
