"""Tables of ready-made features."""

from collections.abc import Sequence

import pandas as pd

from torchcrowd.data.tabular import names
from torchcrowd.data.tabular.table import Table
from torchcrowd.errors import InputError

# The answer must never pass for a feature, even when it is a number.
_NOT_FEATURES = ("label", "class", "gold", "truth", "annotator", *names.GROUP, *names.REMARKS)


def read_features(table: Table, besides: Sequence[str] = ()) -> tuple[pd.DataFrame, list[str]]:
    """float64 features indexed by item, NaN where blank; and the columns left out, `besides` among them."""
    item = table.item_column()
    ids = table.unique_ids(item)
    table.refuse_summary_row()
    excluded = {names.name_key(name) for name in (*_NOT_FEATURES, *besides)}
    columns = table.data_columns([item])
    left_out = [column for column in columns if names.name_key(column) in excluded]
    columns = [column for column in columns if column not in left_out]
    if not columns:
        raise InputError(f"{table}: there is no feature column beside {item}. Check the file and its separator.")
    return pd.DataFrame(table.numbers(columns), ids, columns, copy=False), left_out
