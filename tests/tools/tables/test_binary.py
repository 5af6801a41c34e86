"""Parquet and xlsx."""

import datetime
import gzip
import zipfile
from decimal import Decimal

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from earlyvote.inputs.schema import ColumnSpec
from earlyvote.tools.tables import parquet, workbook
from earlyvote.tools.tables.table import TableError
from tests.tools.tables.support import numbers, read, read_for_fit, write


def save_sheets(folder, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(folder / "book.xlsx")
    return folder / "book.xlsx"


@pytest.mark.filterwarnings("ignore:Row 2 has no value")
def test_each_parquet_type_is_read(tmp_path):
    columns = {
        "Whole": pa.array([1, None], pa.int8()),
        "single": pa.array([0.5, None], pa.float32()),
        "exact": [Decimal("0.10"), None],
        "flag": [True, None],
        "text": pa.array([" 2,5", None], pa.large_string()),
        "nothing": [None, None],
        "kind": pa.array(["NA", None]).dictionary_encode(),
        "code": [7.0, None],
        "nested": [[1], [2]],
    }
    pq.write_table(pa.table(columns), path := tmp_path / "rows.parquet")
    wanted = numbers("whole", "single", "exact", "flag", "text", "nothing")
    wanted += [ColumnSpec("kind", "category", ("NA",)), ColumnSpec("code", "category", (7,))]
    expected = [[1, 0.5, 0.1, 1, 2.5, None, "NA", 7], [None] * 8]
    assert read(path, wanted) == expected
    assert read(write(tmp_path, gzip.compress(path.read_bytes())), wanted) == expected
    with pytest.raises(TableError, match="column 'nested' holds list"):
        read(path, numbers("nested"))
    with pytest.raises(TableError, match="damaged Parquet"):
        read(write(tmp_path, path.read_bytes()[:-20]), wanted)


def test_parquet_rows_are_counted_across_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(parquet, "CHUNK_CELLS", 1)
    table = pa.table({"a": ["1"] * 699 + ["x"], "b": range(700), "y": [True, False] * 350})
    pq.write_table(table, path := tmp_path / "rows.parquet", row_group_size=300)
    assert read(path, numbers("b")) == [[n] for n in range(700)]
    assert read_for_fit(path, categorical=["a"]).y.tolist() == [True, False] * 350
    with pytest.raises(TableError, match="row 700, column 'a'"):
        read(path, numbers("a"))


@pytest.mark.parametrize("kind", [pa.string(), pa.dictionary(pa.int32(), pa.string())])
def test_parquet_categories_are_read_from_their_dictionary(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(parquet, "CHUNK_CELLS", 1)
    monkeypatch.setattr(parquet, "_FEWEST_GROUP_ROWS", 100)
    # The first chunk's dictionary already lists "new", which only the second chunk holds.
    cells = ["b", " a", None, "a ", "B"] * 60 + ["new"] + ["a"] * 399
    ids = [f"row {number}" for number in range(700)]
    table = pa.table({"c": pa.array(cells).cast(kind), "id": ids})
    pq.write_table(table, path := tmp_path / "rows.parquet", row_group_size=400)
    wanted = [ColumnSpec("c", "category", ("a", "b"))]
    expected = ["b", "a", None, "a", "b"] * 60 + cells[300:]
    with pytest.warns(UserWarning, match="Row 301, column 'c' holds 'new'"):
        assert read(path, wanted) == [[cell] for cell in expected]
    with path.open("rb") as file:
        (opened := parquet.ParquetTable(file)).keep_encoded([0, 1])
        first = next(opened.chunks([0, 1]))
    assert [column.is_text for column in first.columns] == [False, True]


def test_a_sheets_own_numbers_need_no_decimal_mark(tmp_path, monkeypatch):
    monkeypatch.setattr(workbook, "CHUNK_CELLS", 1)
    rows = [["Title"], [], [None, "a", "id"], *[[None, 1.234, "007"]] * 20, [], [None, "2,5", 8.0]]
    rows += [[None, True, datetime.date(2024, 1, 2)], [None, "#N/A", "NA"]]
    path = save_sheets(tmp_path, notes=[["About this file"]], data=rows)
    last = [[2.5, "8"], [1, "2024-01-02"], [None, "NA"]]
    assert read(path, numbers("a"), ["id"]) == [[1.234, "007"]] * 20 + last


def test_an_id_keeps_the_zeros_that_its_format_shows(tmp_path):
    book = openpyxl.load_workbook(path := save_sheets(tmp_path, data=[["a", "id"], [1, 7]]))
    book["data"]["B2"].number_format = "000"
    book["data"]["A3"].number_format = "0.00"
    book.save(path)
    assert read(path, numbers("a"), ["id"]) == [[1, "007"]]


def test_choosing_among_sheets(tmp_path):
    path = save_sheets(tmp_path, May=[["a"], [1]], June=[["a"], [2]])
    with pytest.warns(UserWarning, match="sheet 'May', not 'June'"):
        assert read(path, numbers("a")) == [[1]]
    assert read(path, numbers("a"), sheet="june") == [[2]]
    with pytest.raises(TableError, match="no sheet 'July', only 'May', 'June'"):
        read(path, numbers("a"), sheet="July")


def test_faults_in_workbooks(tmp_path, monkeypatch):
    path = save_sheets(tmp_path, data=[["a", "b"], [1, 2], ["=A2+1", "#REF!"]])
    with pytest.raises(TableError, match="row 3, column 'a' holds a formula"):
        read(path, numbers("a"))
    with pytest.raises(TableError, match="row 3, column 'b' holds '#REF!'"):
        read(path, numbers("b"))
    with pytest.raises(TableError, match="damaged workbook"):
        read(write(tmp_path, path.read_bytes()[:900]), numbers("b"))
    with zipfile.ZipFile(tmp_path / "rows.zip", "w") as archive:
        archive.writestr("rows.csv", "b\n1\n")
    with pytest.raises(TableError, match="zip archive, but not an xlsx"):
        read(tmp_path / "rows.zip", numbers("b"))
    monkeypatch.setattr(workbook, "MAX_SHEET_BYTES", 100)
    with pytest.raises(TableError, match="sheet1.xml' unpacks to"):
        read(path, numbers("b"))
