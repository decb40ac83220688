"""Which items belong together: groups, the user's own folds and subsets, and a test's pairing.

A group never straddles a split. In a listening test, it pairs an item with those of other systems.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path, PurePosixPath

import numpy as np
import pandas as pd

from torchcrowd.data import names
from torchcrowd.data.audio import Clip
from torchcrowd.data.cells import Table
from torchcrowd.data.ids import compile_pattern, matched_part
from torchcrowd.data.names import name_key
from torchcrowd.data.options import TableOptions
from torchcrowd.data.ratings import Ratings
from torchcrowd.data.sheets.layouts import RatingColumn
from torchcrowd.errors import InputError, listing

GROUPING = (*names.GROUP, *names.SPEAKER)
PAIRING = (*GROUPING, "sentence", "sentenceid")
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

    Its columns are spare, unless they hold the ids or are `rated`, or are `taken` as features or
    ignored.
    """

    tables: list[Table]
    ids: pd.Index
    taken: Collection[str] = ()
    rated: Sequence[RatingColumn] = ()

    def spare_columns(self) -> list[str]:
        used: list = [self.tables[0].item_column(), *self.taken]
        paths = {table.path for table in self.tables}
        for rating in self.rated:
            if rating.table.path in paths:
                used += rating.column, rating.rater_column, rating.trait_column
        columns = (column for table in self.tables for column in table.distinct_columns)
        return names.without(dict.fromkeys(columns), used)

    def holders(self, column: str) -> list[Table]:
        return [table for table in self.tables if table.find([column]) is not None]

    def values(self, column: str) -> pd.DataFrame:
        """The distinct pairs of `item` and `value`, without blanks."""
        pairs = pd.concat(
            pd.DataFrame({"item": table.ids, "value": table.text(table.require(column, "--group"))})
            for table in self.holders(column)
        )
        is_known = self.ids.unique().get_indexer(pairs["item"]) >= 0  # `isin` is slow for text
        return pairs[(pairs.value != "") & is_known].drop_duplicates()

    def describes_items(self, column: str) -> bool:
        """Whether each item has one value."""
        items = self.values(column)["item"]
        return items.is_unique and len(items) == len(self.ids)

    def shared_values(self, column: str) -> np.ndarray | None:
        """Each item's value, if the column has several values, and fewer than there are items."""
        if not self.describes_items(column):
            return None
        values, _ = self.parts(column)
        return values if 1 < len(set(values)) < len(values) else None

    def parts(self, column: str, flag: str = "group") -> Groups:
        """Only --by takes blanks, which make a subset of their own."""
        pairs = self.values(column)
        table = self.holders(column)[0]
        kind = {"folds": "fold", "by": "value"}.get(flag, flag)
        torn = pairs["item"][pairs["item"].duplicated()]
        if len(torn):
            values = pairs.value[pairs["item"] == torn.iloc[0]]
            id_columns = ",".join([*(table.options.item_columns or [table.item_column()]), column])
            raise InputError(
                f"{table}: the item {torn.iloc[0]} is in several {kind}s ({listing(values)}) of "
                f"the column {column}. If those are different recordings, pass --item_column "
                f'"[{id_columns}]". If not, give each item one {kind}, or choose another --{flag}.'
            )
        parts = pairs.set_index("item").value.reindex(self.ids)
        blank = self.ids[parts.isna()]
        if flag == "by" or blank.empty:
            origin = f"the column {table.find([column])} of {table}"
            return parts.fillna("").to_numpy(object), origin
        remedy = {"group": "pass --group none", "unit": "remove those rows"}.get(
            flag, "write train for the items that only train"
        )
        for other in self.tables:  # such as the answers that a listening page saved
            added = blank[blank.isin(other.ids)]
            if len(added) and other.find([column]) is None:
                raise InputError(
                    f"{other} has no column {column}, and {len(added):,} of its items have no "
                    f"{kind} in {table} ({listing(added)}). Add that column to it, or list every "
                    f"item's {column} in a manifest for --audio, or {remedy}."
                )
        raise InputError(
            f"{table}: the column {column} is blank for {listing(blank)}. Fill it in, or {remedy}."
        )


def find_groups(
    choice: str | None,
    items: pd.Index,
    sources: list[Source],
    clips: Sequence[Clip],
    ratings: Ratings | None,
) -> tuple[np.ndarray | None, str]:
    """Each item's group, and where the groups came from."""
    if choice == "none":
        return None, "--group none"
    if choice is not None:
        return find_parts(choice, "group", items, sources, clips)
    if ratings is None:  # nothing is scored, so a column of speakers with gaps is no reason to stop
        for key, source, column in _columns_called(GROUPING, sources):
            if key in names.GROUP or source.describes_items(column):
                return source.parts(column)
    elif groups := _groups_to_score_by(sources, ratings):
        return groups
    paths = [clip.path.as_posix() for clip in clips]
    if len(set(paths)) < len(paths) or any(clip.start is not None for clip in clips):
        return np.array(paths, object), "source files"
    return None, "no group column"


def find_parts(
    choice: str, flag: str, items: pd.Index, sources: list[Source], clips: Sequence[Clip] = ()
) -> Groups:
    """For --group, --folds or --by: from a column, each item's folder, or a pattern in its id."""
    for source in sources:
        if source.holders(choice):
            return source.parts(choice, flag)
    if choice == "folder":
        paths = [clip.path for clip in clips] or map(PurePosixPath, items)
        return np.array([path.parent.as_posix() for path in paths], object), "folders"
    pattern = compile_pattern(choice, f"--{flag}")
    parts = np.array([matched_part(pattern, item) for item in items], object)
    unmatched = items[~parts.astype(bool)]
    if len(unmatched):
        columns = [name for source in sources for table in source.tables for name in table.columns]
        other = {"group": ", or none", "folds": ", a number, or loo"}.get(flag, "")
        raise InputError(
            f"--{flag} {choice} is not a column ({listing(dict.fromkeys(columns)) or 'none'}), and "
            f"as a regular expression it does not match the ids {listing(unmatched)}. Name a "
            f"column, folder, a pattern that fits every id{other}."
        )
    return parts, f"the pattern {choice}"


def may_name_speakers(column: str) -> bool:
    return bool(_MAYBE_SPEAKER.fullmatch(name_key(column)))


def heading_of(choice: str) -> str:
    """What to call the values of --by: a pattern's first named group, or else what was typed."""
    return re.sub(r".*?\(\?P<(\w+)>.*", r"\1", choice)


def by_file_name(column: str) -> str:
    """`by_<column>.csv`, without the characters that could steer a path."""
    words = re.sub(r"[^\w-]+", "_", heading_of(column)).strip("_")
    return f"by_{words[:MAX_NAME_LENGTH] or 'pattern'}.csv"


def refuse_splits(sources: list[Source], held_whole: list[str | None]) -> None:
    """The user's own test items must not be trained on unasked.

    `held_whole` names the columns of groups and folds.
    """
    for source in sources:
        for column in names.without(source.spare_columns(), held_whole):
            key = name_key(column)
            pairs = source.values(column)
            parts = pairs.value.unique()
            if not 1 < len(parts) <= MAX_PARTS:
                continue
            # Folds have numbers or letters, unlike vocal folds.
            are_folds = key in names.FOLD and all(re.search("[0-9]|^.$", part) for part in parts)
            are_named = len(list(filter(_PART.fullmatch, parts))) > 1
            # What varies within an item, such as a listening test's training phase, splits nothing.
            if key in names.SPLIT or (pairs["item"].is_unique and (are_folds or are_named)):
                raise InputError(
                    f"{source.holders(column)[0]}: the column {column} splits the items "
                    f"({listing(parts, 5)}), and all of them would be learnt from. Keep only the "
                    f"training rows, or pass --folds {column} to score on those parts, or "
                    f"--ignore_columns {column} to pool them."
                )


def refuse_parted_units(
    ratings: Source, parts: dict[str, np.ndarray], sources: list[Source]
) -> None:
    """The ids of `ratings` are units. Each is scored as one, so no flag's `parts` may divide it.

    Nor may a column that the ratings have too, such as the session: it may tell two grades apart.
    """
    units = ratings.ids

    def parted(values: np.ndarray) -> str:
        counts = pd.Series(values).groupby(units).nunique()
        return listing(counts.index[counts > 1], 5)

    for flag, values in parts.items():
        if torn := parted(values):
            raise InputError(
                f"--{flag} parts the recordings of {torn}, which share their ratings. "
                f"Choose a --{flag} that keeps them together."
            )
    for source in sources:
        for column in names.among(source.spare_columns(), ratings.spare_columns()):
            if source is not ratings and (torn := parted(source.parts(column, "by")[0])):
                raise InputError(
                    f"The recordings of {torn} would share their ratings, but differ in {column}, "
                    f"which the ratings name too. If each {column} has its own grade, name it in "
                    f'--unit, as in --unit "[patient,{column}]". If not, pass --ignore_columns '
                    f"{column}."
                )


def _nests(inner: np.ndarray, outer: np.ndarray) -> bool:
    """Whether each of the `inner` groups lies whole in one of the `outer`."""
    return len(set(zip(inner, outer, strict=True))) == len(set(inner))


def _columns_called(
    keys: Sequence[str], sources: list[Source]
) -> Iterator[tuple[str, Source, str]]:
    for key, source in product(keys, sources):
        for column in names.among(source.spare_columns(), [key]):
            yield key, source, column


def _usual_groups(sources: list[Source], keys: Sequence[str]) -> dict[str, Groups]:
    """By column, in the order of `keys`. One value divides nothing, unless it is called `group`."""
    groupings: dict[str, Groups] = {}
    for key, source, column in _columns_called(keys, sources):
        pairs = source.values(column)
        # A participant who changes within an item is a listener.
        listeners = key in names.PARTICIPANT and not pairs["item"].is_unique
        divides = key in names.GROUP or pairs.value.nunique() > 1
        if divides and not listeners and key not in map(name_key, groupings):
            groupings[column] = source.parts(column)
    return groupings


def _groups_to_score_by(sources: list[Source], ratings: Ratings) -> Groups | None:
    """The `group` column, or else the speakers. It must hold any other such column whole."""
    groupings = _usual_groups(sources, GROUPING)
    for column, (groups, origin) in list(groupings.items()):
        if not _same_as_classes(groups, ratings):
            continue
        if not set(groups) <= set(map(str, pd.Index(ratings.classes))):
            raise InputError(
                f"Each class has a single {column}, going by {origin}, so a score cannot tell the "
                f"class from the {column}. Add others, or pass --ignore_columns {column} if that "
                "column only repeats the labels."
            )
        del groupings[column]  # a copy of the labels
    if not groupings:
        _refuse_possible_speakers(sources, ratings)
        return None
    chosen, (groups, origin) = next(iter(groupings.items()))
    for column, (others, other_origin) in groupings.items():
        if not _nests(others, groups):
            raise InputError(
                f"The items could be grouped by {origin} or by {other_origin}, and one {column} "
                "spans several of the first. Choose what the model must work for when it is new: "
                f"--group {column} or --group {chosen}."
            )
    return groups, origin


def _refuse_possible_speakers(sources: list[Source], ratings: Ratings) -> None:
    for source in sources:
        for column in filter(may_name_speakers, source.spare_columns()):
            groups = source.shared_values(column)
            if groups is not None and not _same_as_classes(groups, ratings):
                raise InputError(
                    f"Several items share each value of {source.parts(column)[1]}. If it says "
                    f"whose recording each is, pass --group {column}, so that the score is for "
                    f"new ones. If not, pass --ignore_columns {column}."
                )


def _same_as_classes(groups: np.ndarray, ratings: Ratings) -> bool:
    if ratings.classes is None:
        return False
    vote = ratings.votes().argmax(1).numpy()
    return len(set(vote)) > 1 and _same_groups(groups, vote)


def _same_groups(one: np.ndarray, other: np.ndarray) -> bool:
    return _nests(one, other) and _nests(other, one)


def find_systems(by: str, source: Source) -> pd.Series:
    """Each item's system, as --by says."""
    systems = _named_parts(by, "by", source)
    if len(blank := source.ids[systems == ""]):
        raise InputError(
            f"{source.tables[0]}: {by} is blank for the items {listing(blank)}. Fill it in."
        )
    return systems


def find_pairing(choice: str | None, systems: pd.Series, source: Source) -> pd.Series | None:
    """Each item's group, as --group or the columns' names say. None if nothing pairs them."""
    if choice == "none":
        return None
    if choice := choice or _pairing_column(systems, source):
        return _named_parts(choice, "group", source)
    _refuse_related_ids(systems)
    return None


def pairing_in(ratings: object, systems: pd.Series) -> pd.Series | None:
    """`find_pairing` for ratings in memory, of which only a DataFrame has columns to go by."""
    frame = ratings if isinstance(ratings, pd.DataFrame) else pd.DataFrame()
    named = [column for column in frame if name_key(str(column)) in names.ITEM + PAIRING]
    if not names.among(named, names.ITEM):
        _refuse_related_ids(systems)
        return None
    table = Table.from_frame(frame[named].astype("str"), Path("the ratings"), TableOptions())
    return find_pairing(None, systems, Source([table], systems.index.astype("str"), names.ITEM))


def _named_parts(choice: str, flag: str, source: Source) -> pd.Series:
    """By item, and named after the column or the pattern's group."""
    values, _ = find_parts(choice, flag, source.ids, [source])
    if holders := source.holders(choice):
        name = holders[0].require(choice, "--by")
    else:
        heading = heading_of(choice)
        name = heading if heading.isidentifier() else "pattern"
    return pd.Series(values, source.ids, name=name)


def _pairing_column(systems: pd.Series, source: Source) -> str | None:
    """The column with a usual name, or the one that makes up the ids together with the system."""
    source = replace(source, taken=[*source.taken, str(systems.name)])
    named = list(_usual_groups([source], PAIRING))
    in_id = names.among(source.spare_columns(), source.tables[0].options.item_columns)
    if len(in_id) == 1:
        named += in_id

    groupings = {}
    for column in source.spare_columns():
        groups = source.shared_values(column)
        # What never changes within a system, such as its one voice, pairs nothing.
        if groups is not None and not _nests(systems.to_numpy(), groups):
            groupings[column] = groups
    if not groupings:
        return None
    chosen = next((column for column in named if column in groupings), None)
    if chosen is None:
        raise _unclear(systems, f"Several items share a value of {listing(groupings)}.")

    # Sentences do not settle a study of people, since any other column may name those.
    settles = _are_systems(systems) or name_key(chosen) in names.SPEAKER
    for column, others in groupings.items():
        is_rival = column in named or may_name_speakers(column) or not settles
        if is_rival and not _same_groups(groupings[chosen], others):
            raise _unclear(systems, f"The columns {chosen} and {column} group them differently.")
    return chosen


def _are_systems(systems: pd.Series) -> bool:
    return name_key(str(systems.name)) == "system"


def _refuse_related_ids(systems: pd.Series) -> None:
    """Ids such as P1_before and P1_after show that something pairs the items, but not what.

    Systems may go unpaired, which only widens their intervals, since each says a sentence once. A
    visit's recordings vary together, so taking them as independent finds effects that are not
    there.
    """
    if _are_systems(systems):
        return
    words = systems.index.astype("str").str.findall(r"[^\W_]+")
    uses = pd.DataFrame({"word": words, "item": range(len(systems)), "system": systems.to_numpy()})
    counts = uses.explode("word").groupby("word").nunique()
    shared = counts.index[(counts["system"] > 1) & (counts["item"] < len(systems))]
    if len(shared):
        raise _unclear(systems, f"Their ids have parts in common ({listing(shared, 3)}).")


def _unclear(systems: pd.Series, evidence: str) -> InputError:
    return InputError(
        f"It is unclear what pairs the items of each {systems.name or 'system'}. {evidence} Name "
        "what was sampled, such as the patient or the sentence, in --group: a column, or a part "
        "of the id, as in --group '^([^_]+)_'. Pass --group none only if every item is unrelated "
        "to the others."
    )
