"""The pass's parts, against Python and NumPy."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from lightgbm import LGBMRegressor
from numpy.testing import assert_array_equal

import earlyvote as ev
from earlyvote.compiler import feeds
from earlyvote.compiler.text import TextTable
from earlyvote.inputs.column import Column
from earlyvote.inputs.frames import as_frame
from earlyvote.inputs.in_place import find_memory
from earlyvote.model.steps.formulas import Coder
from earlyvote.model.steps.operations import Op, Operation
from earlyvote.runtime.errors import DeclinedError
from earlyvote.runtime.program import STORE, Chain, Ending, Program

# Few letters make texts that differ in one place alone, at any distance from their ends.
TEXTS = st.builds(
    lambda before, odd, after: "a" * before + odd + "a" * after,
    st.integers(0, 20),
    st.sampled_from(["", "b", "\0", "é"]),
    st.integers(0, 20),
)


def text_table(known):
    codes = {text: code for code, text in enumerate(known)}
    return TextTable(Coder(lambda text: codes.get(text, 99), known)), codes


@given(st.lists(TEXTS, unique=True), st.lists(TEXTS | st.none()), st.integers(0, 9))
def test_text_is_looked_up_as_a_dict_would(known, others, skipped):
    (table, codes), cells = text_table(known), others + known
    expected = [-5 if cell is None else codes.get(cell, 99) for cell in cells][skipped:]
    for layout in (pa.string(), pa.large_string(), pa.string_view()):
        chunks = pa.chunked_array([pa.array(cells[:4], layout), pa.array(cells[4:], layout)])
        found = np.empty(len(expected))
        assert table.look_up(chunks.slice(min(skipped, len(cells))), -5, found)
        assert found.tolist() == expected


@pytest.mark.parametrize("offsets", [[0, 900, 2], [0, -7, 2]])
def test_offsets_that_leave_their_buffer_are_not_followed(offsets):
    buffers = [None, pa.py_buffer(np.array(offsets, np.int32)), pa.py_buffer(b"ab")]
    chunks = pa.chunked_array([pa.Array.from_buffers(pa.string(), 2, buffers)])
    assert not text_table(["a"])[0].look_up(chunks, 0, np.empty(2))


@pytest.mark.parametrize("n_distinct", [3, 70, 3000])
@pytest.mark.parametrize("dtype", [np.int64, np.float64, object])
def test_factors_give_the_cells_back(n_distinct, dtype):
    cells = (np.random.default_rng(0).integers(n_distinct, size=8000) * 1000).astype(dtype)[::-2]
    values, codes = Column(cells).factorise()
    assert [values[code] for code in codes] == cells.tolist()
    assert len(values) - 1 == len(set(cells.tolist()))


NUMBERS = st.sampled_from([-np.inf, -2.5, -0.0, 0.1, 1.0, 3e38, 1e300, np.nan])
OPERATIONS = st.one_of(
    st.builds(
        Operation,
        st.sampled_from(sorted(set(Op) - {Op.CLIP, Op.BIN, Op.INTERPOLATE, Op.CALL})),
        NUMBERS,
        NUMBERS,
        st.none(),
    ),
    st.just(Operation(Op.CLIP, -1.0, 0.5)),
    st.just(Operation(Op.CALL, detail=np.cbrt)),
)


@given(st.lists(OPERATIONS, max_size=5), st.lists(NUMBERS, min_size=1, max_size=4), st.booleans())
def test_the_kernel_does_what_numpy_does_to_tables(operations, numbers, by_rows):
    values = expected = np.tile(numbers, 70)
    is_refused = False
    for operation in operations:
        if operation.is_check:
            is_refused |= operation.refuses(expected).any()
        else:
            expected = operation.apply(expected)
    program = Program([Chain(0, operations, [Ending(STORE, 0)])], 1, np.zeros(1))
    staged = np.tile(values, (program.n_slots, 1))
    staged = np.ascontiguousarray(staged.T) if by_rows else staged
    if is_refused:
        with pytest.raises(DeclinedError):
            program.run(staged, by_rows)
    else:
        assert_array_equal(program.run(staged, by_rows)[:, 0], expected)


@pytest.mark.parametrize("n_edges", range(6))
def test_bins_count_the_edges(n_edges):
    values, edges = np.arange(-2, 12) / 2, np.arange(n_edges, dtype=float)
    chain = Chain(0, [Operation(Op.BIN, detail=edges)], [Ending(STORE, 0)])
    found = Program([chain], 1, np.zeros(1)).run(values[None], False)
    assert_array_equal(found[:, 0], (edges[:, None] <= values).sum(axis=0))


@pytest.mark.parametrize("precision", [np.float32, np.float64])
@pytest.mark.parametrize("n_columns", [43, 300])
def test_wide_tables_are_read_in_place(n_columns, precision):
    numbers = np.asfortranarray(np.random.default_rng(0).normal(0, 40, (1100, n_columns)))
    types = ["f4", "f8", "i8", "i4", "i2", "i1", "u1", "?"]
    mixed = pd.DataFrame(
        {f"x{p}": c.astype(int).astype(types[p % 8]) for p, c in enumerate(numbers.T)}
    )
    no_flags = mixed.select_dtypes(exclude=bool)
    for X in (numbers, pd.DataFrame(numbers), mixed, pl.from_pandas(no_flags), pa.table(no_flags)):
        block = find_memory(as_frame(X) or X).block(3, 1094, precision)
        assert_array_equal(block, np.asarray(X)[3:1094].astype(precision))
    assert find_memory(as_frame(mixed[::2])) is None
    assert find_memory(as_frame(mixed.assign(x2=2**60 + 1))).block(0, 9, precision) is None


def test_a_wide_frames_numbers_are_read_together_in_any_mix_of_types(monkeypatch):
    monkeypatch.setattr(feeds, "_GATHERED_CELLS", 2000)  # So that it takes several blocks.
    rng, kinds = np.random.default_rng(0), ["f8", "f4", "i8", "u1", "?", "Float64"] * 3
    frame = pd.DataFrame(rng.integers(0, 3, (400, len(kinds)))).add_prefix("x")
    frame = frame.astype(dict(zip(frame, kinds, strict=True))).set_axis(rng.permutation(400))
    y = frame.to_numpy(float) @ rng.normal(size=len(kinds))
    frame.insert(4, "kind", pd.Categorical(rng.choice(list("abc"), 400)))
    model = LGBMRegressor(n_estimators=60, min_child_samples=3, verbose=-1).fit(frame, y)
    assert_array_equal(ev.accelerate(model).predict(frame), model.predict(frame))
