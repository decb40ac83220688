"""Which items belong together, and so never straddle a split; and the user's own folds and subsets."""

import re
from dataclasses import dataclass
from pathlib import PurePosixPath

import numpy as np
import pandas as pd
from scipy.special import fdtri

from torchcrowd.data import names
from torchcrowd.data.audio import Clip
from torchcrowd.data.paths import compile_pattern, matched_part
from torchcrowd.data.ratings import Ratings
from torchcrowd.data.table import Table
from torchcrowd.errors import InputError, listing

MOST_NAME_LENGTH = 60
MOST_PARTS = 100  # of a split; a column with more values is a measurement
_PART = re.compile(r"(train|test|dev|val|eval|hold.?out|held.?out)(ing|id|idation|uation|el|elopment)?(.?set)?", re.I)


@dataclass(frozen=True)
class Source:
    """The tables of one input, with its own `ids` for the items. `taken` columns are features, ratings or ignored."""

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

    def origin(self, column: str) -> str:
        holder = self.holders(column)[0]
        return f"the column {holder.find([column])} of {holder}"


def find_groups(
    choice: str | None, items: pd.Index, sources: list[Source], clips: list[Clip] | None, ratings: Ratings | None
) -> tuple[np.ndarray | None, str]:
    """Each item's group, and where the groups came from."""
    if choice == "none":
        return None, "--group none"
    if choice is None and (found := _from_usual_columns(sources, ratings)):
        return found
    if choice is not None:
        return find_parts(choice, "group", items, sources, clips)
    if clips and (any(clip.start is not None for clip in clips) or len({clip.path for clip in clips}) < len(clips)):
        return np.array([clip.path.as_posix() for clip in clips], object), "source files"
    return None, "no group column"


def find_parts(
    choice: str, flag: str, items: pd.Index, sources: list[Source], clips: list[Clip] | None
) -> tuple[np.ndarray, str]:
    """Each item's value for --group, --folds or --by: from a column, its folder, or a pattern in its id. And which."""
    for source in sources:
        if source.holders(choice):
            return _from_column(source, choice, flag), source.origin(choice)
    if choice == "folder":
        folders = [clip.path.parent for clip in clips] if clips else [PurePosixPath(item).parent for item in items]
        return np.array([folder.as_posix() for folder in folders], object), "folders"
    tables = [table for source in sources for table in source.tables]
    return _from_pattern(choice, flag, items, tables), f"the pattern {choice}"


def by_file_name(column: str) -> str:
    """`by_<column>.csv`, without the characters that could steer a path."""
    words = re.sub(r"[^\w-]+", "_", column).strip("_")
    return f"by_{words[:MOST_NAME_LENGTH] or 'pattern'}.csv"


def refuse_splits(sources: list[Source], held_whole: list[str | None]) -> None:
    """The user's own test items must not be trained on unasked. `held_whole` names the columns of groups and folds."""
    for source in sources:
        for column in source.spare_columns():
            key = names.name_key(column)
            if key in [names.name_key(name or "") for name in held_whole]:
                continue
            pairs = source.values(column)
            parts = pairs.value.unique()
            # What varies within an item, such as a listening test's training phase, does not split the items.
            if not 1 < len(parts) <= MOST_PARTS or (key not in names.SPLIT and not pairs["item"].is_unique):
                continue
            numbered_folds = key in names.FOLD and all(re.search("[0-9]|^.$", part) for part in parts)  # not vocal ones
            named_parts = sum(bool(_PART.fullmatch(part)) for part in parts) > 1
            if key in names.SPLIT or numbered_folds or named_parts:
                raise InputError(
                    f"{source.holders(column)[0]}: the column {column} splits the items ({listing(parts, 5)}), and "
                    "all of them would be learnt from. Keep only the training rows, or pass "
                    f"--folds {column} to score on those parts, or --ignore_columns {column} to pool them."
                )


def _from_usual_columns(sources: list[Source], ratings: Ratings | None) -> tuple[np.ndarray, str] | None:
    """The `group` column, or else one that names speakers. With `ratings` to score, it must hold the others whole."""
    usual = (*names.GROUP, *names.SPEAKER)
    found: dict[str, tuple[np.ndarray, str]] = {}
    spare = [(source, column) for source in sources for column in source.spare_columns()]
    named = [(source, column) for source, column in spare if names.name_key(column) in usual]
    for source, column in sorted(named, key=lambda pair: usual.index(names.name_key(pair[1]))):
        key = names.name_key(column)
        if key not in map(names.name_key, found) and (key in names.GROUP or _names_speakers(source, column, ratings)):
            found[column] = _from_column(source, column), source.origin(column)
    if not found or ratings is None:
        return next(iter(found.values()), None)

    # A group per class leaves nothing to learn a held-out class from: the column is the label by another name.
    usable = {column: pair for column, pair in found.items() if not _same_as_classes(pair[0], ratings)}
    chosen, (groups, origin) = next(iter((usable or found).items()))
    by_user = names.name_key(chosen) in names.GROUP
    if not usable and not by_user:
        if ratings.classes is not None and set(groups) <= set(map(str, ratings.classes)):
            return None
        raise InputError(
            f"Each class has a single {chosen}, going by {origin}, so a score cannot tell the class from the {chosen}. "
            f"Add others, or pass --ignore_columns {chosen} if telling them apart is the task."
        )
    for column, (others, other_origin) in usable.items():
        # A `group` column is the user's choice, and stands unless the speakers whom it parts give the label away.
        if not _nests(others, groups) and (not by_user or _predicts_ratings(others, ratings)):
            raise InputError(
                f"The items could be grouped by {origin} or by {other_origin}, and one {column} spans several of the "
                f"first. Choose with --group {column} or --group {chosen}."
            )
    return groups, origin


def _names_speakers(source: Source, column: str, ratings: Ratings | None) -> bool:
    pairs = source.values(column)
    if ratings is None:  # nothing is scored, so a faulty column is no reason to stop
        return len(pairs) == pairs["item"].nunique() == len(source.ids)
    listeners = names.name_key(column) in names.PARTICIPANT and pairs["item"].duplicated().any()
    return pairs.value.nunique() > 1 and not listeners


def _nests(inner: np.ndarray, outer: np.ndarray) -> bool:
    return len(set(zip(inner, outer, strict=True))) == len(set(inner))


def _predicts_ratings(groups: np.ndarray, ratings: Ratings) -> bool:
    """Whether items of one group are rated more alike than others, by a one-way analysis of variance."""
    answers = ratings.mean()[:, None] if ratings.classes is None else ratings.votes() / ratings.totals()[:, None]
    table = pd.DataFrame(answers.numpy(), groups).dropna()
    count = table.index.nunique()
    if not 1 < count < len(table) - 2:
        return False
    means = table.groupby(level=0).transform("mean")
    between = ((means - table.mean()) ** 2).sum().sum() / (count - 1)
    within = ((table - means) ** 2).sum().sum() / (len(table) - count)
    return bool(between > fdtri(count - 1, len(table) - count, 0.99) * within)


def _same_as_classes(groups: np.ndarray, ratings: Ratings) -> bool:
    if ratings.classes is None:
        return False
    vote = ratings.votes().argmax(1).numpy()
    return _nests(groups, vote) and _nests(vote, groups)


def _from_column(source: Source, name: str, flag: str = "group") -> np.ndarray:
    """Only --by takes blanks, which make a subset of their own."""
    pairs = source.values(name)
    table = source.holders(name)[0]
    kind = {"group": "group", "folds": "fold", "by": "value"}[flag]
    if len(torn := pairs["item"][pairs["item"].duplicated()]):
        values = pairs.value[pairs["item"] == torn.iloc[0]]
        raise InputError(
            f"{table}: the item {torn.iloc[0]} is in several {kind}s ({listing(values)}) of the column {name}. "
            f"Give each item one {kind}, or choose another --{flag}."
        )
    parts = pairs.set_index("item").value.reindex(source.ids)
    if flag != "by" and parts.isna().any():
        remedy = "pass --group none" if flag == "group" else "write train for the items that only train"
        blank = source.ids[parts.isna()]
        for other in source.tables:  # such as the answers that a listening page saved
            if other.find([name]) is None and len(added := blank[blank.isin(other.ids)]):
                raise InputError(
                    f"{other} has no column {name}, and {len(added):,} of its items have no {kind} in {table} "
                    f"({listing(added)}). Add that column to it, or list every item's {name} in a manifest for "
                    f"--audio, or {remedy}."
                )
        raise InputError(f"{table}: the column {name} is blank for {listing(blank)}. Fill it in, or {remedy}.")
    return parts.fillna("").to_numpy(object)


def _from_pattern(choice: str, flag: str, items: pd.Index, tables: list[Table]) -> np.ndarray:
    pattern = compile_pattern(choice, f"--{flag}")
    parts = [matched_part(pattern, item) for item in items]
    if unmatched := [item for item, part in zip(items, parts, strict=True) if not part]:
        columns = listing(dict.fromkeys(column for table in tables for column in table.columns)) or "none"
        other = {"group": ", or none", "folds": ", a number, or loo", "by": ""}[flag]
        raise InputError(
            f"--{flag} {choice} is not a column ({columns}), and as a regular expression it does not match "
            f"the ids {listing(unmatched)}. Name a column, folder, a pattern that fits every id{other}."
        )
    return np.array(parts, object)
