"""A listening test's design: each item's system, and the patient or sentence that pairs it with
others.
"""

import re
from dataclasses import replace
from pathlib import Path

import pandas as pd

from torchcrowd.data import names
from torchcrowd.data.cells import Table
from torchcrowd.data.groups import Source, find_parts, may_name_speakers, nests, usual_groups
from torchcrowd.data.options import TableOptions
from torchcrowd.errors import InputError, listing

PAIRING = (*names.GROUP, *names.SPEAKER, "sentence", "sentenceid")


def find_systems(by: str, source: Source) -> pd.Series:
    """By item, and named after the column or the pattern's group."""
    values, _ = find_parts(by, "by", source.ids, [source], None)
    if len(blank := source.ids[values == ""]):
        raise InputError(
            f"{source.tables[0]}: {by} is blank for the items {listing(blank)}. Fill it in."
        )
    return pd.Series(values, source.ids, name=_name_of(by, source))


def find_pairing(choice: str | None, systems: pd.Series, source: Source) -> pd.Series | None:
    """Each item's group, as --group names it or else as the columns' names show.

    None if nothing pairs the items.
    """
    if choice == "none":
        return None
    choice = choice or _pairing_column(systems, source)
    if choice is None:
        _refuse_related_ids(systems)
        return None
    groups, _ = find_parts(choice, "group", source.ids, [source], None)
    return pd.Series(groups, source.ids, name=_name_of(choice, source))


def pairing_in(ratings: object, systems: pd.Series) -> pd.Series | None:
    """`find_pairing` for ratings in memory, of which only a DataFrame has columns to go by."""
    frame = ratings if isinstance(ratings, pd.DataFrame) else pd.DataFrame()
    named = [column for column in frame if names.name_key(str(column)) in (*names.ITEM, *PAIRING)]
    table = Table.from_frame(frame[named].astype("str"), Path("the ratings"), TableOptions())
    if not named or table.find(names.ITEM) is None:
        _refuse_related_ids(systems)
        return None
    source = Source([table], systems.index.astype("str"), set(names.ITEM))
    return find_pairing(None, systems, source)


def _name_of(choice: str, source: Source) -> str:
    if holders := source.holders(choice):
        return holders[0].require(choice, "--by")
    if choice == "folder":
        return choice
    return next(iter(re.compile(choice).groupindex), "pattern")


def _pairing_column(systems: pd.Series, source: Source) -> str | None:
    """The column with a usual name, or the one that makes up the ids together with the system."""
    source = replace(source, taken={*source.taken, names.name_key(str(systems.name))})
    named = list(usual_groups([source], PAIRING))
    id_columns = set(map(names.name_key, source.tables[0].options.item_columns))
    in_id = [column for column in source.spare_columns() if names.name_key(column) in id_columns]
    if len(in_id) == 1:
        named += in_id

    groupings = {}
    for column in source.spare_columns():
        groups = source.shared_values(column)
        # What never changes within a system, such as its one voice, pairs nothing.
        if groups is not None and not nests(systems.to_numpy(), groups):
            groupings[column] = groups
    chosen = next((column for column in named if column in groupings), None)
    if chosen is None:
        if groupings:
            raise InputError(
                _unclear(systems, f"Several items share a value of {listing(groupings)}.")
            )
        return None

    # Sentences do not settle a study of people, since any other column may name those.
    settles = _are_systems(systems) or names.name_key(chosen) in names.SPEAKER
    for column, others in groupings.items():
        is_rival = column in named or may_name_speakers(column) or not settles
        same = nests(groupings[chosen], others) and nests(others, groupings[chosen])
        if is_rival and not same:
            raise InputError(
                _unclear(systems, f"The columns {chosen} and {column} group them differently.")
            )
    return chosen


def _are_systems(systems: pd.Series) -> bool:
    return names.name_key(str(systems.name)) == "system"


def _refuse_related_ids(systems: pd.Series) -> None:
    """Ids such as P1_before and P1_after show that something pairs the items, though not surely
    what.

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
        raise InputError(
            _unclear(systems, f"Their ids have parts in common ({listing(shared, 3)}).")
        )


def _unclear(systems: pd.Series, evidence: str) -> str:
    return (
        f"It is unclear what pairs the items of each {systems.name or 'system'}. {evidence} Name "
        "what was sampled, such as the patient or the sentence, in --group: a column, or a part "
        "of the id, as in --group '^([^_]+)_'. Pass --group none only if every item is unrelated "
        "to the others."
    )
