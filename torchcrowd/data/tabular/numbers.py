"""Numbers as spreadsheets in any locale write them."""

import numpy as np
import pandas as pd

from torchcrowd.data.tabular.escaping import NUMBER
from torchcrowd.errors import InputError

# What R, pandas and Excel write for a missing number.
NOT_A_NUMBER = ("NA", "N/A", "n/a", "#N/A", "NaN", "nan", "<NA>")

_GROUPED = r"[+-]?[1-9][0-9]{{0,2}}(?:{separator}[0-9]{{3}})+(?:{mark}[0-9]*)?"
_THOUSANDS = {"point": ",", "comma": "."}
_MARK = {"point": ".", "comma": ","}


def parse_numbers(cells: pd.Series, decimal: str, source: object) -> np.ndarray:
    """float64 values of text cells, NaN where a cell is not a finite number. `decimal` settles unclear cells."""
    cells = cells.astype("str").str.replace("\N{MINUS SIGN}", "-")
    point, has_comma = _parse(cells, "point"), cells.str.contains(",", regex=False).to_numpy(bool)
    if decimal != "comma" and not has_comma.any():
        return point
    comma = _parse(cells, "comma")
    needs_point, needs_comma = np.isnan(comma) & ~np.isnan(point), np.isnan(point) & ~np.isnan(comma)
    unclear = np.abs(point - comma) > 0
    # Cells such as 0,5 show what the comma in 1,234 means; nothing shows what the point in 1.234 beside them means.
    if needs_comma.any() and not needs_point.any() and has_comma[unclear].all():
        decimal = "comma"
    elif needs_point.any() and not has_comma.any():
        decimal = "point"
    if decimal == "auto" and unclear.any():
        raise InputError(
            f"{source}: the mark in {cells[unclear].iloc[0]} may separate decimals or thousands. "
            "Pass --decimal comma or --decimal point."
        )
    return np.where(needs_comma | (unclear & (decimal == "comma")), comma, point)


def _parse(cells: pd.Series, decimal: str) -> np.ndarray:
    separator = f"[{_THOUSANDS[decimal]}' \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}]"
    grouped = cells.str.fullmatch(_GROUPED.format(separator=separator, mark=f"[{_MARK[decimal]}]"))
    if grouped.any():
        cells = cells.mask(grouped, cells.str.replace(separator, "", regex=True))
    valid = cells.str.fullmatch(NUMBER.replace(r"\.", f"[{_MARK[decimal]}]")).to_numpy(bool)
    values = np.full(len(cells), np.nan)
    values[valid] = cells[valid].str.replace(",", ".").astype("float64[pyarrow]").to_numpy(float)
    return np.where(np.isfinite(values), values, np.nan)
