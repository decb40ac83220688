"""Which items belong together, and so never straddle a split."""

from pathlib import PurePosixPath

import numpy as np
import pandas as pd

from torchcrowd.data.audio import Clip
from torchcrowd.data.ids import compile_pattern, matched_part
from torchcrowd.data.tabular.table import Table
from torchcrowd.errors import InputError, listing


def find_groups(
    choice: str | None, items: pd.Index, tables: list[tuple[list[Table], pd.Index]], clips: list[Clip] | None
) -> tuple[np.ndarray | None, str]:
    """Each item's group, and where the groups came from. `tables` pairs each input with its own ids for `items`."""
    if choice == "none":
        return None, "--group none"
    name = choice or "group"
    for sheets, ids in tables:
        if holders := [table for table in sheets if table.find([name]) is not None]:
            return _from_column(holders, name, ids), f"the column {holders[0].find([name])} of {holders[0]}"
    if choice == "folder":
        folders = [clip.path.parent for clip in clips] if clips else [PurePosixPath(item).parent for item in items]
        return np.array([folder.as_posix() for folder in folders], object), "folders"
    if choice is not None:
        return _from_pattern(
            choice, items, [table for sheets, _ in tables for table in sheets]
        ), f"the pattern {choice}"
    if clips and (any(clip.start is not None for clip in clips) or len({clip.path for clip in clips}) < len(clips)):
        return np.array([clip.path.as_posix() for clip in clips], object), "source files"
    return None, "no group column"


def _from_column(tables: list[Table], name: str, ids: pd.Index) -> np.ndarray:
    pairs = pd.concat(
        pd.DataFrame({"item": table.ids, "group": table.text(table.require(name, "--group"))}) for table in tables
    )
    pairs = pairs[(pairs.group != "") & pairs["item"].isin(ids)].drop_duplicates()
    if len(torn := pairs["item"][pairs["item"].duplicated()]):
        groups = pairs.group[pairs["item"] == torn.iloc[0]]
        raise InputError(
            f"{tables[0]}: the item {torn.iloc[0]} is in several groups ({listing(groups)}). "
            "Give each item one group, or choose another --group."
        )
    groups = pairs.set_index("item").group.reindex(ids)
    if groups.isna().any():
        raise InputError(
            f"{tables[0]}: the column {name} is blank for {listing(ids[groups.isna()])}. "
            "Fill it in, or pass --group none."
        )
    return groups.to_numpy(object)


def _from_pattern(choice: str, items: pd.Index, tables: list[Table]) -> np.ndarray:
    pattern = compile_pattern(choice, "--group")
    groups = [matched_part(pattern, item) for item in items]
    if unmatched := [item for item, group in zip(items, groups, strict=True) if not group]:
        columns = listing(dict.fromkeys(column for table in tables for column in table.columns)) or "none"
        raise InputError(
            f"--group {choice} is not a column ({columns}), and as a regular expression it does not match "
            f"the ids {listing(unmatched)}. Name a column, folder, a pattern that fits every id, or none."
        )
    return np.array(groups, object)
