import csv

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from earlyvote.tools.tables.writing import open_output


def written(path, texts, raw, name="text"):
    with open_output(str(path), [name], raw) as write:
        write([pa.array(texts[:1], pa.string())])
        write([pa.array(texts[1:], pa.string()).dictionary_encode()])
    with path.open(newline="", encoding="utf-8") as file:
        return [cell for (cell,) in csv.reader(file)]


@given(st.lists(st.text('a=-1 ,;"\n\r\té', max_size=5), max_size=10))
def test_raw_text_comes_back_through_the_csv_module(tmp_path_factory, texts):
    assert written(tmp_path_factory.mktemp("raw") / "out.csv", texts, True) == ["text", *texts]


def test_formulas_are_escaped_and_numbers_are_not(tmp_path):
    formulas = ["=1+1", "+A1", "-1+1", "@SUM(A1)", "\tx", " =A1", "\uff1dA1", "=\nA1"]
    harmless = ["-1", "+1.5e3", "-1,5", "-", "+", "007", "a=b", "<=50K"]
    expected = ["'=name", *(f"'{text}" for text in formulas), *harmless]
    assert written(tmp_path / "out.csv", formulas + harmless, False, "=name") == expected


def test_typed_cells_are_written_as_python_prints_them(tmp_path):
    with open_output(str(path := tmp_path / "out.csv"), ["a", "b", "c"], False) as write:
        write([pa.array([True, None]), pa.array([-1.0, 0.5]), pa.array([[1, 2], None])])
    assert path.read_text() == 'a,b,c\nTrue,-1.0,"[1, 2]"\n,0.5,\n'


def test_a_formula_after_a_semicolon_stays_in_its_cell(tmp_path):
    written(path := tmp_path / "out.csv", ["a;=1+1"], False)
    assert path.read_bytes() == b'text\n"a;=1+1"\n'


@pytest.mark.parametrize("name", ["out.csv", "out.TSV", "out.csv.gz", "out.parquet"])
def test_the_name_gives_the_format(tmp_path, name):
    with open_output(str(path := tmp_path / name), ["n", "label"], False) as write:
        for number in (-1, 2):
            write([pa.array([number]), pa.array(["a, b"]).dictionary_encode()])
    is_parquet, delimiter = name.endswith("parquet"), "\t" if name.endswith("TSV") else ","
    frame = pd.read_parquet(path) if is_parquet else pd.read_csv(path, sep=delimiter)
    assert frame.to_dict("list") == {"n": [-1, 2], "label": ["a, b"] * 2}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_floats_are_written_as_python_prints_them(tmp_path, dtype):
    random = np.random.default_rng(0)
    edges = np.array([*10.0 ** np.arange(-8, 23), 0, np.inf, np.nan], dtype)
    numbers = [edges, np.nextafter(edges, dtype(0)), random.random(3000), random.random(500) ** 20]
    numbers.append(random.normal(size=3000) * 10.0 ** random.integers(-9, 19, 3000))
    numbers = np.concatenate([*numbers, -edges]).astype(dtype)
    columns = [pa.array(numbers, mask=np.arange(len(numbers)) % 50 == 49), pa.array(numbers)]
    with open_output(str(path := tmp_path / "out.csv"), ["a", "b"], False) as write:
        write(columns)
    rows = zip(*(column.to_pylist() for column in columns), strict=True)
    assert path.read_text().split()[1:] == [f"{'' if a is None else a},{b}" for a, b in rows]


def write_parquet(path, *chunks):
    with open_output(str(path), ["id"], raw=False) as write:
        for cells in chunks:
            write([pa.array(cells, None if any(cells) else pa.string())])
    return pyarrow.parquet.read_table(path)["id"].to_pylist()


@pytest.mark.parametrize(
    ("first", "later", "written"),
    [
        ([1], [None], None),
        (["a"], [2], "2"),
        ([None], [2], "2"),
        ([0.5], [2], 2.0),
        ([1], [2.0], 2),
    ],
)
def test_a_later_chunk_takes_the_parquet_files_type(first, later, written, tmp_path):
    assert write_parquet(tmp_path / "out.parquet", first, later) == [*first, written]


@pytest.mark.parametrize(
    ("first", "later"), [([1], ["007"]), ([1], [0.5]), ([1], [True]), ([0.5], [2**53 + 1])]
)
def test_an_id_is_never_changed_to_fit_a_parquet_file(first, later, tmp_path):
    with pytest.raises(ValueError, match=r"'id' begins as .* write \.jsonl or \.csv"):
        write_parquet(tmp_path / "out.parquet", first, later)
    assert not list(tmp_path.iterdir())
