"""What `discover` and `segment` remember: each cluster's id and name, and the strays that were
struck out.

A new cluster is known by the places that it shares with an earlier one. A run keeps its places in
members.csv, so that the rows that were renamed in its manifest, or deleted from it, can be told.
"""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from torchcrowd.data.audio import Clip
from torchcrowd.data.options import AudioOptions
from torchcrowd.data.tables import open_table
from torchcrowd.errors import InputError, listing
from torchcrowd.review.places import (
    NO,
    PLACE_COLUMNS,
    UNSURE,
    as_list,
    clips_of,
    command_of,
    follow_moves,
    no_places,
    own_places,
    own_table,
    read_places,
    same_places,
    write_places,
)
from torchcrowd.runs.context import Context
from torchcrowd.runs.schema import NameOptions

MEMBERS = "members.csv"
COLUMNS = [*PLACE_COLUMNS, "cluster", "label", "verdict"]
# A member's verdict: it is in the run's manifest; it was struck out; or an earlier run found it,
# and this one did not.
LISTED, STRAY, NOT_FOUND = "", NO, UNSURE
SAME_MEMBER = 0.5  # of the longer span: a phrase is not the word that it holds
# A term that shares just one place with a named one is another word a third of the time.
CLEAR_MAJORITY, MIN_WITNESSES = 2 / 3, 2


class Kind(NamedTuple):
    manifest: str
    prefix: str
    digits: int

    def id(self, number: int) -> str:
        return f"{self.prefix}{number:0{self.digits}d}"


KINDS = {"discover": Kind("terms.csv", "term", 4), "segment": Kind("segments.csv", "type", 2)}


class Names:
    """What --names and the run that is being replaced know.

    Make it before the work, so that faults show at once.
    """

    def __init__(
        self, command: str, config: NameOptions, context: Context, clips: list[Clip]
    ) -> None:
        self.kind, self.context = KINDS[command], context
        runs, files = _sources(as_list(config.names))
        if config.out is not None and command_of(config.out) == command:
            # Ids alone are not worth keeping from a run that was only a try at the flags.
            replaced = read_run(config.out)
            if (replaced.label != "").any() or (replaced.verdict == STRAY).any():
                runs.insert(0, config.out)
        known = no_places()
        for run in runs:
            known = _filled_in(follow_moves(read_run(run), clips), known)
        for path in files:
            known = _answered(known, follow_moves(_read_answers(path, config), clips))
        self.known = known

    def carry_over(self, found: pd.DataFrame) -> pd.DataFrame:
        """`found` without its strays, with a lasting id as `cluster`, and the name or else that id
        as `label`.

        `found` has the columns of places and a `label` for each cluster. This writes members.csv.
        """
        known = self.known
        places = (
            found.reindex(columns=PLACE_COLUMNS).astype({"channel": "Int64"}).reset_index(drop=True)
        )
        earlier = _best_matches(places, known)
        before = known[["cluster", "label", "verdict"]].reindex(earlier).reset_index(drop=True)
        kept = (before.verdict != STRAY).to_numpy()
        places, before = places[kept], before[kept].assign(new=found.label.to_numpy()[kept])

        ids = before.new.map(_lasting_ids(before, known, self.kind)) if len(known) else before.new
        shared_names = before.new.map(_agreed_names(before)).astype("str").fillna("")
        names = before.label.where(before.label.fillna("") != "", shared_names)
        members = places.assign(cluster=ids, label=names, verdict=LISTED)

        # What was said of the places that are absent now must be there when they come back.
        absent = known.drop(index=earlier[kept & (earlier >= 0)])
        absent = absent[
            (absent.label != "") | (absent.verdict == STRAY) | ~absent.cluster.isin(ids)
        ]
        absent = absent.assign(verdict=absent.verdict.replace(LISTED, NOT_FOUND))
        write_places(pd.concat([members, absent])[COLUMNS], self.context.folder / MEMBERS)
        if len(known):
            self._describe(members, strays=int((~kept).sum()))
        labels = names.where(names != "", ids)
        return found[kept].assign(cluster=pd.array(ids, "str"), label=pd.array(labels, "str"))

    def _describe(self, members: pd.DataFrame, strays: int) -> None:
        known = self.known[self.known.verdict != STRAY]
        clusters, names = (
            members.cluster.drop_duplicates(),
            known.label[known.label != ""].drop_duplicates(),
        )
        lost = names[~names.isin(members.label)]
        self.context.say(
            f"{clusters.isin(known.cluster).sum():,} of the {len(clusters):,} clusters keep their "
            f"ids, {len(names) - len(lost):,} of {len(names):,} names carry over, and {strays:,} "
            "strays stay out."
        )
        if len(lost):
            self.context.warn(
                f"Nothing was found again of {listing(lost)}. {MEMBERS} keeps the names for later "
                "runs."
            )


def members_to_name(run: Path) -> pd.DataFrame:
    """A finished run's members without its strays: the largest cluster first, each led by its most
    typical member.

    Returns their places, `cluster`, `label` (the name, or ''), `clip`, and the manifest's `item`
    and any `group`.
    """
    members = read_run(run).query("verdict == @LISTED and cluster != ''")
    sizes = members.cluster.map(members.cluster.value_counts())
    members = members.iloc[np.lexsort((pd.factorize(members.cluster)[0], -sizes.to_numpy()))]
    clips = clips_of(members, members.get("item", members.cluster))
    return members.drop(columns="verdict").assign(clip=clips).reset_index(drop=True)


def read_run(run: Path) -> pd.DataFrame:
    """A run's members, with the names that its manifest has now.

    A row that was deleted from that is a stray.
    """
    members, kind = own_places(run / MEMBERS), KINDS[str(command_of(run))]
    if not (run / kind.manifest).is_file():
        return members[COLUMNS]
    table = own_table(run / kind.manifest)
    listed = no_places() if table is None else read_places(table)
    if table is not None:
        listed = listed.assign(
            **{name: table.text(name) for name in ("item", "group") if name in table.columns}
        )
    # Release 0.1.0 has a term's id only in those of its rows.
    if members.empty and "item" in listed:
        listed["cluster"] = (
            listed["item"].str.extract(rf"^({kind.prefix}\d+)#")[0].fillna(listed.label)
        )

    written = members[members.verdict == LISTED]
    source = _best_matches(listed, written, one_each=True)
    if not members.empty:
        listed["cluster"] = (
            written.cluster.reset_index(drop=True).reindex(source, fill_value="").to_numpy()
        )
    listed["label"] = listed.label.mask(listed.label == listed.cluster, "")
    listed["verdict"] = listed.verdict.where(listed.verdict == STRAY, LISTED)
    deleted = written.drop(index=written.index[source[source >= 0]]).assign(verdict=STRAY)
    in_order = listed.iloc[np.argsort(source, kind="stable")]
    return pd.concat([in_order, deleted, members[members.verdict != LISTED]], ignore_index=True)


def _sources(paths: list[Path]) -> tuple[list[Path], list[Path]]:
    """The runs and the tables of answers among --names.

    A table that lies in a run brings that run with it.
    """
    runs, files = [], []
    for path in paths:
        run = path if path.is_dir() else path.parent
        kind = KINDS.get(command_of(run) or "")
        if kind is not None:
            runs.append(run)
        if not path.is_file() and (kind is None or run != path):
            raise InputError(
                f"--names: {path} is neither a run of discover or segment nor a file. Give the "
                "earlier run's folder."
            )
        if path.is_file() and (kind is None or path.name not in (kind.manifest, MEMBERS)):
            files.append(path)
    return runs, files


def _read_answers(path: Path, options: AudioOptions) -> pd.DataFrame:
    answers = read_places(open_table(path, options))
    if not (answers.label != "").any() and not (answers.verdict != "").any():
        raise InputError(
            f"{path}: it has no name or verdict. Give names in the column label, and no under "
            "verdict."
        )
    names = answers.label.mask(answers.label == answers.cluster, "")
    return answers.assign(
        label=names, verdict=answers.verdict.where(answers.verdict == STRAY, LISTED)
    )


def _filled_in(members: pd.DataFrame, earlier: pd.DataFrame) -> pd.DataFrame:
    """`members`, with the names and strays of an `earlier` run where they have none.

    Its ids mean nothing here.
    """
    said = earlier[(earlier.label != "") | (earlier.verdict == STRAY)].reset_index(drop=True)
    match = _best_matches(members, said)
    before = said.reindex(match).reset_index(drop=True)
    members = members.assign(
        label=members.label.where(members.label != "", before.label.fillna("")),
        verdict=members.verdict.mask(before.verdict == STRAY, STRAY),
    )
    return pd.concat(
        [members, said.drop(index=match[match >= 0]).assign(cluster="")], ignore_index=True
    )


def _answered(members: pd.DataFrame, answers: pd.DataFrame) -> pd.DataFrame:
    """`members` with the `answers` on some of them.

    The name of a cluster reaches its members that were not heard.
    """
    match = _best_matches(answers, members, one_each=True)
    heard = answers[match >= 0].set_axis(match[match >= 0])
    labels, verdicts = members.label.copy(), members.verdict.copy()
    for cluster, given in heard.label[heard.verdict != STRAY].groupby(members.cluster):
        names = members.label[members.cluster == cluster]
        if cluster and (name := given.value_counts().idxmax()):
            unheard = names.drop(index=heard.index, errors="ignore")
            labels[unheard.index[unheard.isin(["", names.value_counts().idxmax()])]] = name
    labels.update(heard.label[heard.label != ""])
    verdicts.update(heard.verdict[heard.verdict == STRAY])
    others = answers[match < 0] if members.empty else answers[match < 0].assign(cluster="")
    return pd.concat([members.assign(label=labels, verdict=verdicts), others], ignore_index=True)


def _best_matches(
    places: pd.DataFrame, members: pd.DataFrame, *, one_each: bool = False
) -> np.ndarray:
    """For each place, the position of the member that it is most nearly, or -1. With `one_each`,
    none serves twice.
    """
    pairs = same_places(places, members)
    matches, taken = np.full(len(places), -1), set()
    for place, member, _ in pairs[pairs.share >= SAME_MEMBER].itertuples(index=False):
        if matches[place] < 0 and not (one_each and member in taken):
            matches[place] = member
            taken.add(member)
    return matches


def _lasting_ids(before: pd.DataFrame, known: pd.DataFrame, kind: Kind) -> dict[str, str]:
    """An id for each `new` cluster: that of an earlier one if they share half of the smaller, or an
    unused one.
    """
    old_sizes, new_sizes = (
        known.cluster[known.verdict != STRAY].value_counts(),
        before.new.value_counts(),
    )
    shared = before[before.cluster.fillna("") != ""].groupby(["new", "cluster"]).size()
    ids: dict[str, str] = {}
    taken = set()
    for (new, old), count in shared.sort_values(ascending=False, kind="stable").items():
        if new not in ids and old not in taken and 2 * count >= min(old_sizes[old], new_sizes[new]):
            ids[new] = old
            taken.add(old)
    numbers = [
        int(match[1])
        for old in known.cluster.unique()
        if (match := re.fullmatch(rf"{kind.prefix}(\d+)", old))
    ]
    fresh = sorted(set(before.new) - set(ids), key=lambda new: (len(new), new))
    return ids | {
        new: kind.id(number) for number, new in enumerate(fresh, max(numbers, default=0) + 1)
    }


def _agreed_names(before: pd.DataFrame) -> dict[str, str]:
    """The name of each `new` cluster in which a clear majority of the members that were known
    before had one name.
    """
    counts = before.dropna(subset="label").groupby(["new", "label"]).size()
    shares = counts / counts.groupby("new").transform("sum")
    return dict(counts.index[(shares >= CLEAR_MAJORITY) & (counts >= MIN_WITNESSES)])
