import csv
import io
import re
import subprocess
import sys
import unicodedata

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torchcrowd.data.options import LabelOptions, TableOptions
from torchcrowd.data.sheets.labels import read_labels
from torchcrowd.data.tables import open_table, read_table, write_table
from torchcrowd.errors import InputError

CLEAN = "item,annotator,label\n007,José,0.5\n007,NA,1.25\nNA,José,2.5\nNone,NA,-0.5\n"
EXPECTED = [("007", "José", 0.5), ("007", "NA", 1.25), ("NA", "José", 2.5), ("None", "NA", -0.5)]
HEADER, *ROWS = CLEAN.splitlines()

ORDINARY = {
    "clean": CLEAN,
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "quoted decimal commas": re.sub(r"(-?\d)\.(\d+)", r'"\1,\2"', CLEAN),
    "tabs": CLEAN.replace(",", "\t"),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "Excel's Unicode text": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "old Mac line ends": CLEAN.replace("\n", "\r"),
    "no final line end": CLEAN.rstrip(),
    "title": "Voice ratings, spring\n\n" + CLEAN,
    "padded title": "Ratings,,\nFile,export.csv,\n,,\n" + CLEAN,
    "separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "empty rows and columns": "".join(
        f",{line.replace(',', ',,')},\n\n,,,,,,\n" for line in CLEAN.splitlines()
    ),
    "some trailing commas": CLEAN.replace("1.25", "1.25,,"),
    "spaces and quotes": "".join(
        '"' + line.replace(",", '", "') + '"\n' for line in CLEAN.splitlines()
    ),
    "upper-case header": CLEAN.replace(HEADER, " Item , ANNOTATOR,Label"),
    "crowd-kit's names": CLEAN.replace(HEADER, "task,worker,label"),
    "other usual names": CLEAN.replace(HEADER, "File Name,rater_id,Score"),
    "R's write.csv": f'"",{HEADER}\n' + "".join(f'"{k}",{row}\n' for k, row in enumerate(ROWS, 1)),
    "R's write.table": (
        f"{HEADER}\n" + "".join(f"{k},{row}\n" for k, row in enumerate(ROWS, 1))
    ).replace(",", "\t"),
    "decomposed accent": CLEAN.replace("José", "Jose\u0301", 1),
    "two files joined": "\n".join([HEADER, *ROWS[:2], "\ufeff" + HEADER, *ROWS[2:], ""]),
    "typographic minus": CLEAN.replace("-", "\N{MINUS SIGN}"),
}


@pytest.mark.parametrize("content", ORDINARY.values(), ids=ORDINARY)
def test_ordinary_text_files_read_as_the_clean_one(content, save, rows_in):
    assert rows_in(save(content)) == EXPECTED


@pytest.mark.parametrize("suffix", [".xlsx", ".ods", ".parquet"])
def test_workbooks_and_parquet_read_as_the_clean_file(suffix, tmp_path, rows_in):
    frame, path = pd.DataFrame(EXPECTED, columns=HEADER.split(",")), tmp_path / f"ratings{suffix}"
    if suffix == ".parquet":
        frame.astype({"annotator": "category"}).set_index("item").to_parquet(path)
    else:
        frame.to_excel(path, index=False, startrow=2, startcol=1)
    assert rows_in(path) == EXPECTED


def test_a_workbook_keeps_whole_numbers_as_ids_and_refuses_error_cells(tmp_path, rows_in):
    book = openpyxl.Workbook()
    book.active.append(["Read me first"])
    book.active.append(["Rated in spring"])
    sheet = book.create_sheet("data")
    for row in (["item", "label"], [7, 1], [8.0, 2], [9, 1]):
        sheet.append(row)
    book.save(path := tmp_path / "ratings.xlsx")
    assert rows_in(path) == [("7", 1, 1), ("8", 2, 1), ("9", 1, 1)]
    sheet["B4"] = "#DIV/0!"
    book.save(path)
    with pytest.raises(InputError, match="sheet data, row 4, column label: '#DIV/0!'"):
        rows_in(path)


CAPPED_READ = """
import resource, sys
from pathlib import Path
resource.setrlimit(resource.RLIMIT_DATA, (3 << 30, 3 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (30, 30))
from torchcrowd.data.tables import InputError, read_table
for name in sys.argv[1:]:
    try:
        read_table(Path(name))
    except InputError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")
def test_a_stray_cell_is_refused_under_a_memory_and_time_cap(tmp_path):
    for cell in ("XFD1000000", "XFD1300"):
        book = openpyxl.Workbook()
        book.active["A1"], book.active[cell] = "item", "x"
        book.save(tmp_path / f"{cell}.xlsx")
    done = subprocess.run(
        [sys.executable, "-c", CAPPED_READ, *tmp_path.iterdir()], capture_output=True, text=True
    )
    assert done.stdout.count("stray cell") == 2, done.stderr


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (b"", "a.csv", "empty"),
        (HEADER, "a.csv", "empty"),
        (CLEAN[:-8], "a.csv", "row 5: the file ends in the middle"),
        (CLEAN.replace("1.25", "1,25"), "a.csv", "row 3: there are more cells"),
        (CLEAN.replace(".", ","), "a.csv", "row 2: there are more cells"),
        (CLEAN.replace("1.25", '"1.25'), "a.csv", "row 3: a double quote"),
        (CLEAN.replace("007,NA", '"007,NA'), "a.csv", "row 3: a double quote"),
        (CLEAN.encode("windows-1252"), "a.csv", "line 2: .*--encoding"),
        (CLEAN.replace("é", "e").encode("utf-16-le"), "a.csv", "--encoding utf-16le"),
        (b"PK\x03\x04rest", "a.csv", "workbook"),
        (CLEAN, "a.xlsx", "not a readable workbook"),
        (CLEAN, "a.parquet", "not a readable Parquet"),
        ("item,label,label\na,1,2\nb,2,1\n", "a.csv", "2 columns are called label"),
    ],
)
def test_a_bad_file_is_refused_with_its_place(content, name, message, save, rows_in):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        rows_in(save(content, name))


def test_a_missing_file_and_an_unknown_encoding_are_refused(save, tmp_path, rows_in):
    with pytest.raises(InputError, match="no such file"):
        rows_in(tmp_path / "absent.csv")
    with pytest.raises(InputError, match="--encoding klingon"):
        rows_in(save(CLEAN), encoding="klingon")


def test_a_named_encoding_is_used(save, rows_in):
    assert rows_in(save(CLEAN, encoding="windows-1252"), encoding="windows-1252") == EXPECTED


@pytest.mark.parametrize(
    ("cells", "decimal", "expected"),
    [
        (["1,234", "0,5"], "auto", [1.234, 0.5]),
        (["1.234", "2"], "auto", [1.234, 2]),
        (["0.5", "0,75", "1e3"], "auto", [0.5, 0.75, 1000]),
        (["1.234,5", "1 234,5", "NA", ""], "auto", [1234.5, 1234.5, np.nan, np.nan]),
        (["1,234", "2"], "point", [1234, 2]),
        (["1,234", "2"], "comma", [1.234, 2]),
        (["1.234", "0,5"], "comma", [1234, 0.5]),
        (["1.234", "0.5"], "comma", [1.234, 0.5]),
        (["1,234", "2"], "auto", None),
        (["1.234", "0,5"], "auto", None),
        (["1,234", "0.5"], "auto", None),
    ],
)
def test_decimal_marks_are_never_guessed(cells, decimal, expected, save):
    table = open_table(
        save("item;x\n" + "".join(f"a;{cell}\n" for cell in cells)), TableOptions(decimal=decimal)
    )
    if expected is None:
        with pytest.raises(InputError, match="--decimal"):
            table.numbers(["x"])
    else:
        np.testing.assert_array_equal(table.numbers(["x"])[:, 0], expected)


def test_written_text_cannot_run_as_a_formula_and_numbers_stay_numbers(tmp_path):
    ids = ["=1+1", "+A1", "-A1", "@SUM(A1)", "'=1", "-3", "-0.5", "<script>", "007"]
    frame = pd.DataFrame({"=x": np.r_[-np.arange(8.0) - 0.5, np.nan]}, pd.Index(ids, name="item"))
    write_table(frame, path := tmp_path / "out.csv")
    header, *rows = csv.reader(io.StringIO(path.read_text()))
    assert header == ["item", "'=x"]
    assert [row[0] for row in rows] == [
        "'=1+1",
        "'+A1",
        "'-A1",
        "'@SUM(A1)",
        "''=1",
        "-3",
        "-0.5",
        "<script>",
        "007",
    ]
    assert [row[1] for row in rows[-2:]] == ["-7.5", ""]
    assert read_table(path).to_dict("list")["item"] == ids


def tidy(text):
    return unicodedata.normalize("NFC", text).strip()


CELLS = st.text("ab0 7.,;\t|\"'=+-@\né李", max_size=6).map(tidy)
ID_AND_CELLS = st.lists(st.tuples(CELLS.filter(bool), CELLS, CELLS), min_size=1, max_size=6)
COLUMNS = ["item", "x", "y"]


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("property") / "table.csv"


@given(rows=ID_AND_CELLS)
@settings(max_examples=150)
def test_any_text_survives_a_round_trip(rows, scratch):
    write_table(pd.DataFrame(rows, columns=COLUMNS), scratch)
    assert list(read_table(scratch).itertuples(index=False, name=None)) == rows


@given(
    rows=ID_AND_CELLS.filter(
        lambda rows: not any(cell.startswith("'") for row in rows for cell in row)
    ),
    delimiter=st.sampled_from(",;\t"),
    newline=st.sampled_from(["\n", "\r\n"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    title=st.sampled_from([[], [["Ratings; spring, 2"], []]]),
)
@settings(max_examples=150)
def test_any_dialect_gives_the_same_cells(
    rows, delimiter, newline, quoting, encoding, title, scratch
):
    with scratch.open("w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=delimiter, lineterminator=newline, quoting=quoting).writerows(
            [*title, COLUMNS, *rows]
        )
    table = read_table(scratch)
    assert list(table.itertuples(index=False, name=None)) == rows
    assert table.index[0] == len(title) + 2


@given(values=st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1, max_size=5))
@settings(max_examples=50)
def test_numbers_survive_a_round_trip_exactly(values, scratch):
    write_table(pd.DataFrame({"item": "a", "x": values}), scratch)
    assert open_table(scratch, TableOptions()).numbers(["x"])[:, 0].tolist() == values


PIECES = [
    "item",
    "label",
    "rater",
    "a",
    "b",
    "1",
    "2",
    "0.5",
    "NA",
    ",",
    ",",
    ",",
    ";",
    "\t",
    "\n",
    "\n",
    "\r",
    '"',
    " ",
]


@given(
    header=st.sampled_from(["", "item,label\n", "item,rater,label\n", "item,a,b\n"]),
    body=st.lists(st.sampled_from(PIECES)),
)
@settings(max_examples=300)
def test_any_text_is_read_or_refused_by_name(header, body, scratch):
    scratch.write_bytes((header + "".join(body)).encode())
    try:
        ratings = read_labels(scratch, LabelOptions()).traits["label"]
    except InputError as error:
        assert scratch.name in str(error)
    else:
        assert (ratings.totals() > 0).all()
        assert "" not in ratings.items


def test_a_table_pasted_from_markdown_gains_no_item(tmp_path):
    (tmp_path / "a.csv").write_text("```csv\nitem,hnr\na,1\nb,2\n```\n")
    assert list(read_table(tmp_path / "a.csv")["item"]) == ["a", "b"]


def test_a_table_joined_to_an_empty_one_is_written_whole(tmp_path):
    frame = pd.DataFrame({"item": ["a", "b"], "cost": [1.5, 2.5]})
    write_table(pd.concat([frame[:0], frame]), tmp_path / "joined.csv")
    assert (tmp_path / "joined.csv").read_bytes() == b"item,cost\na,1.5\nb,2.5\n"
