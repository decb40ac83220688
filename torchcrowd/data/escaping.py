"""Text that a spreadsheet would run as a formula is written behind an apostrophe, and read without it."""

from typing import TypeAlias

import pyarrow as pa
import pyarrow.compute as pc

NUMBER = r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"

Column: TypeAlias = pa.Array | pa.ChunkedArray


def escape(cells: Column) -> Column:
    """Numbers and a lone sign are left alone. Text that already looks escaped gains another apostrophe."""
    risky = pc.match_substring_regex(cells, r"^'*\s*[=+\-@]")
    if not pc.any(risky).as_py():
        return cells
    harmless = pc.match_substring_regex(cells, f"^(?:{NUMBER}|[+-])$")
    return pc.if_else(pc.and_not(risky, harmless), pc.replace_substring_regex(cells, r"(?s)^(.*)$", r"'\1"), cells)


def unescape(cells: Column) -> Column:
    if not pc.any(pc.starts_with(cells, "'")).as_py():
        return cells
    return pc.if_else(pc.match_substring_regex(cells, r"^'+\s*[=+\-@]"), pc.utf8_slice_codeunits(cells, 1), cells)
