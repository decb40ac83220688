"""Which items belong together, and so never straddle a split; and the user's own folds and subsets."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

import numpy as np
import pandas as pd

from torchcrowd.data import names
from torchcrowd.data.audio import Clip
from torchcrowd.data.cells import Table
from torchcrowd.data.ids import compile_pattern, matched_part
from torchcrowd.data.ratings import Ratings
from torchcrowd.errors import InputError, listing

MAX_NAME_LENGTH = 60
MAX_PARTS = 100  # of a split; a column with more values is a measurement
_PART = re.compile(
    r"(train|test|dev|val|eval|hold.?out|held.?out)(ing|id|idation|uation|el|elopment)?(.?set)?",
    re.I,
)
# These name whose recording it is in one study, and a listener or a kind of sound in another.
_MAYBE_SPEAKER = re.compile(
    "(animal|bat|bird|caller|child|client|dog|emitter|indiv|infant|informant|learner|mouse|person"
    "|reader|spkr|student|subj|user|volunteer|whale)(id|name|code|no|nr|num|number)?"
)

Groups = tuple[np.ndarray, str]  # each item's group, and where that was found


@dataclass(frozen=True)
class Source:
    """The tables of one input, with its own `ids` for the items.

    `taken` columns are features, ratings or ignored.
    """

    tables: list[Table]
    ids: pd.Index
    taken: set[str]

    def spare_columns(self) -> list[str]:
        spare = [
            column
            for table in self.tables
            for column in table.columns
            if names.name_key(column) not in self.taken and table.columns.count(column) == 1
        ]
        return [column for column in dict.fromkeys(spare) if column != self.tables[0].item_column()]

    def holders(self, column: str) -> list[Table]:
        return [table for table in self.tables if table.find([column]) is not None]

    def values(self, column: str) -> pd.DataFrame:
        """The distinct pairs of `item` and `value`, without blanks."""
        pairs = pd.concat(
            pd.DataFrame({"item": table.ids, "value": table.text(table.require(column, "--group"))})
            for table in self.holders(column)
        )
        return pairs[(pairs.value != "") & pairs["item"].isin(self.ids)].drop_duplicates()

    def describes_items(self, column: str) -> bool:
        """Whether each item has one value."""
        items = self.values(column)["item"]
        return items.is_unique and len(items) == len(self.ids)

    def shared_values(self, column: str) -> np.ndarray | None:
        """Each item's value, if the column could be a grouping: it has several values, and fewer
        than items.
        """
        if not self.describes_items(column):
            return None
        values = _from_column(self, column)
        return values if 1 < len(set(values)) < len(values) else None

    def origin(self, column: str) -> str:
        holder = self.holders(column)[0]
        return f"the column {holder.find([column])} of {holder}"


def find_groups(
    choice: str | None,
    items: pd.Index,
    sources: list[Source],
    clips: list[Clip] | None,
    ratings: Ratings | None,
) -> tuple[np.ndarray | None, str]:
    """Each item's group, and where the groups came from."""
    if choice == "none":
        return None, "--group none"
    if choice is not None:
        return find_parts(choice, "group", items, sources, clips)
    found = _groups_to_show(sources) if ratings is None else _groups_to_score_by(sources, ratings)
    if found is not None:
        return found
    if clips and (
        any(clip.start is not None for clip in clips)
        or len({clip.path for clip in clips}) < len(clips)
    ):
        return np.array([clip.path.as_posix() for clip in clips], object), "source files"
    return None, "no group column"


def find_parts(
    choice: str, flag: str, items: pd.Index, sources: list[Source], clips: list[Clip] | None
) -> Groups:
    """Each item's value for --group, --folds or --by: from a column, its folder, or a pattern in
    its id. And which.
    """
    for source in sources:
        if source.holders(choice):
            return _from_column(source, choice, flag), source.origin(choice)
    if choice == "folder":
        folders = (
            [clip.path.parent for clip in clips]
            if clips
            else [PurePosixPath(item).parent for item in items]
        )
        return np.array([folder.as_posix() for folder in folders], object), "folders"
    tables = [table for source in sources for table in source.tables]
    return _from_pattern(choice, flag, items, tables), f"the pattern {choice}"


def may_name_speakers(column: str) -> bool:
    return bool(_MAYBE_SPEAKER.fullmatch(names.name_key(column)))


def by_file_name(column: str) -> str:
    """`by_<column>.csv`, without the characters that could steer a path."""
    words = re.sub(r"[^\w-]+", "_", column).strip("_")
    return f"by_{words[:MAX_NAME_LENGTH] or 'pattern'}.csv"


def refuse_splits(sources: list[Source], held_whole: list[str | None]) -> None:
    """The user's own test items must not be trained on unasked.

    `held_whole` names the columns of groups and folds.
    """
    for source in sources:
        for column in source.spare_columns():
            key = names.name_key(column)
            if key in [names.name_key(name or "") for name in held_whole]:
                continue
            pairs = source.values(column)
            parts = pairs.value.unique()
            # What varies within an item, such as a listening test's training phase, does not split
            # the items.
            if not 1 < len(parts) <= MAX_PARTS or (
                key not in names.SPLIT and not pairs["item"].is_unique
            ):
                continue
            # Not vocal ones.
            numbered_folds = key in names.FOLD and all(
                re.search("[0-9]|^.$", part) for part in parts
            )
            named_parts = sum(bool(_PART.fullmatch(part)) for part in parts) > 1
            if key in names.SPLIT or numbered_folds or named_parts:
                raise InputError(
                    f"{source.holders(column)[0]}: the column {column} splits the items "
                    f"({listing(parts, 5)}), and all of them would be learnt from. Keep only the "
                    f"training rows, or pass --folds {column} to score on those parts, or "
                    f"--ignore_columns {column} to pool them."
                )


def nests(inner: np.ndarray, outer: np.ndarray) -> bool:
    """Whether each of the `inner` groups lies whole in one of the `outer`."""
    return len(set(zip(inner, outer, strict=True))) == len(set(inner))


def usual_groups(sources: list[Source], usual: Sequence[str]) -> dict[str, Groups]:
    """By column, in the order of the `usual` names.

    One value divides nothing, unless it is called `group`.
    """
    found: dict[str, Groups] = {}
    named = [
        (source, column)
        for key in usual
        for source in sources
        for column in source.spare_columns()
        if names.name_key(column) == key
    ]
    for source, column in named:
        key = names.name_key(column)
        pairs = source.values(column)
        # A participant who changes within an item is a listener.
        listeners = key in names.PARTICIPANT and not pairs["item"].is_unique
        divides = key in names.GROUP or pairs.value.nunique() > 1
        if divides and not listeners and key not in map(names.name_key, found):
            found[column] = _from_column(source, column), source.origin(column)
    return found


def _groups_to_score_by(sources: list[Source], ratings: Ratings) -> Groups | None:
    """The `group` column, or else the speakers. It must hold any other such column whole."""
    found = usual_groups(sources, (*names.GROUP, *names.SPEAKER))
    for column, (groups, origin) in list(found.items()):
        if not _same_as_classes(groups, ratings):
            continue
        if not set(groups) <= set(map(str, pd.Index(ratings.classes))):
            raise InputError(
                f"Each class has a single {column}, going by {origin}, so a score cannot tell the "
                f"class from the {column}. Add others, or pass --ignore_columns {column} if that "
                "column only repeats the labels."
            )
        del found[column]  # a copy of the labels
    if not found:
        _refuse_possible_speakers(sources, ratings)
        return None
    chosen, (groups, origin) = next(iter(found.items()))
    for column, (others, other_origin) in found.items():
        if not nests(others, groups):
            raise InputError(
                f"The items could be grouped by {origin} or by {other_origin}, and one {column} "
                "spans several of the first. Choose what the model must work for when it is new: "
                f"--group {column} or --group {chosen}."
            )
    return groups, origin


def _groups_to_show(sources: list[Source]) -> Groups | None:
    """Nothing is scored, so a column of speakers with gaps is no reason to stop."""
    for key in (*names.GROUP, *names.SPEAKER):
        for source in sources:
            for column in source.spare_columns():
                if names.name_key(column) == key and (
                    key in names.GROUP or source.describes_items(column)
                ):
                    return _from_column(source, column), source.origin(column)
    return None


def _refuse_possible_speakers(sources: list[Source], ratings: Ratings) -> None:
    for source in sources:
        for column in filter(may_name_speakers, source.spare_columns()):
            groups = source.shared_values(column)
            if groups is not None and not _same_as_classes(groups, ratings):
                raise InputError(
                    f"Several items share each value of {source.origin(column)}. If it says whose "
                    f"recording each is, pass --group {column}, so that the score is for new "
                    f"ones. If not, pass --ignore_columns {column}."
                )


def _same_as_classes(groups: np.ndarray, ratings: Ratings) -> bool:
    if ratings.classes is None:
        return False
    vote = ratings.votes().argmax(1).numpy()
    return len(set(vote)) > 1 and nests(groups, vote) and nests(vote, groups)


def _from_column(source: Source, name: str, flag: str = "group") -> np.ndarray:
    """Only --by takes blanks, which make a subset of their own."""
    pairs = source.values(name)
    table = source.holders(name)[0]
    kind = {"group": "group", "folds": "fold", "by": "value"}[flag]
    if len(torn := pairs["item"][pairs["item"].duplicated()]):
        values = pairs.value[pairs["item"] == torn.iloc[0]]
        id_columns = ",".join([*(table.options.item_columns or [table.item_column()]), name])
        raise InputError(
            f"{table}: the item {torn.iloc[0]} is in several {kind}s ({listing(values)}) of the "
            f"column {name}. If those are different recordings, pass --item_column "
            f'"[{id_columns}]". If not, give each item one {kind}, or choose another --{flag}.'
        )
    parts = pairs.set_index("item").value.reindex(source.ids)
    if flag != "by" and parts.isna().any():
        remedy = (
            "pass --group none" if flag == "group" else "write train for the items that only train"
        )
        blank = source.ids[parts.isna()]
        for other in source.tables:  # such as the answers that a listening page saved
            if other.find([name]) is None and len(added := blank[blank.isin(other.ids)]):
                raise InputError(
                    f"{other} has no column {name}, and {len(added):,} of its items have no "
                    f"{kind} in {table} ({listing(added)}). Add that column to it, or list every "
                    f"item's {name} in a manifest for --audio, or {remedy}."
                )
        raise InputError(
            f"{table}: the column {name} is blank for {listing(blank)}. Fill it in, or {remedy}."
        )
    return parts.fillna("").to_numpy(object)


def _from_pattern(choice: str, flag: str, items: pd.Index, tables: list[Table]) -> np.ndarray:
    pattern = compile_pattern(choice, f"--{flag}")
    parts = [matched_part(pattern, item) for item in items]
    if unmatched := [item for item, part in zip(items, parts, strict=True) if not part]:
        columns = (
            listing(dict.fromkeys(column for table in tables for column in table.columns)) or "none"
        )
        other = {"group": ", or none", "folds": ", a number, or loo", "by": ""}[flag]
        raise InputError(
            f"--{flag} {choice} is not a column ({columns}), and as a regular expression it does "
            f"not match the ids {listing(unmatched)}. Name a column, folder, a pattern that fits "
            f"every id{other}."
        )
    return np.array(parts, object)
