"""Tables of ready-made features."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from torchcrowd.data.labelling.spellings import keys_of, missing_markers
from torchcrowd.data.missing_codes import FEATURE_CODES, codes_in_feature, refuse_codes
from torchcrowd.data.options import LabelOptions, TableOptions
from torchcrowd.data.tabular import names
from torchcrowd.data.tabular.table import Table
from torchcrowd.errors import InputError, listing

# The answer must never pass for a feature, even when it is a number.
_NOT_FEATURES = (
    *("label", "class", "gold", "truth", "truelabel", "groundtruth", "target", "consensus", "annotator"),
    *(*names.GROUP, *names.SPEAKER, *names.SPLIT, *names.FOLD, *names.REMARKS),
    *("held_out", "start", "end", "starttime", "endtime"),
)


def table_of_frame(frame: pd.DataFrame, options: TableOptions) -> Table:
    """A DataFrame as if it were a file. Its ids are in an `item` column, or else in its index."""
    frame = frame.rename(columns=str)
    if frame.empty or frame.columns.has_duplicates:
        raise InputError("The DataFrame of features is empty, or two of its columns have one name.")
    if not {"item", options.item_column} & set(frame.columns):
        frame = frame.assign(item=frame.index.to_flat_index())
    text = frame.select_dtypes(exclude=["number", "bool"]).columns
    return Table.from_frame(frame.astype(dict.fromkeys(text, "str")), Path("the DataFrame"), options)


def find_features(table: Table, besides: Sequence[str], kept: Sequence[str] = ()) -> tuple[list[str], list[str]]:
    """The columns that are features, and those left out as labels, groups, remarks or `besides`, unless `kept`."""
    item = table.item_column()
    excluded = {names.name_key(name) for name in (*_NOT_FEATURES, *besides)}
    columns = table.data_columns([item])
    left_out = [column for column in columns if names.name_key(column) in excluded and column not in kept]
    if len(left_out) == len(columns):
        raise InputError(f"{table}: there is no feature column beside {item}. Check the file and its separator.")
    return [column for column in columns if column not in left_out], left_out


def read_features(table: Table, columns: list[str], options: LabelOptions, notes: list[str]) -> pd.DataFrame:
    """float64 features indexed by item, NaN where blank or marked as missing."""
    present = set(table.columns)
    found = [column if column in present else table.find([column], besides=columns) for column in columns]
    if absent := [column for column, match in zip(columns, found, strict=True) if match is None]:
        raise InputError(
            f"{table}: it lacks {len(absent):,} columns that the model was trained on ({listing(absent)}). "
            "Add them, in any order."
        )
    ids = table.unique_ids(table.item_column())
    table.refuse_summary_row()
    markers, headings = keys_of(missing_markers(options)), [column for column in found if column]
    words = [marker for marker in markers if isinstance(marker, str)]
    values = (table.blanked(words) if words else table).numbers(headings)
    if options.missing != [] and (coded := _blank_codes(values, table, headings, options)):
        notes.append(f"{table}: --missing marks values of {listing(coded)} as missing.")
    return pd.DataFrame(values, ids, columns, copy=False)


def _blank_codes(values: np.ndarray, table: Table, headings: list[str], options: LabelOptions) -> list[str]:
    """Blank the codes that --missing names, in place, and refuse any other. Gives the columns that had some."""
    markers = missing_markers(options)
    named = [marker for marker in keys_of(markers) if isinstance(marker, float)]
    coded = []
    unnamed: dict[float, str] = {}
    for position in np.flatnonzero(np.isin(values, [*FEATURE_CODES, *named]).any(0)):
        column = values[:, position]
        for code in codes_in_feature(column, named):
            if code in named:
                column[column == code] = np.nan
                coded.append(headings[position])
            else:
                unnamed.setdefault(code, table.place(int(np.argmax(column == code)), headings[position]))
    refuse_codes(list(unnamed), unnamed.__getitem__, markers)
    return list(dict.fromkeys(coded))
