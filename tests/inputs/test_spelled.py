"""Text is read as pandas and Polars read it, or is refused. It never gets another value."""

import contextlib
import datetime
import random

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal

from earlyvote.inputs.dates import DateReader
from earlyvote.inputs.spelled import NumberReader, pandas_reads_numbers_exactly


def with_typos(texts, characters):
    """Return the texts, and then copies in which a few characters are added, cut or changed."""
    draw, changed = random.Random(0), []
    for text in texts * (1500 // len(texts)):
        for _ in range(draw.randint(1, 2)):
            place = draw.randrange(len(text) + 1)
            new = draw.choice(characters) * draw.randint(0, 1)
            text = text[:place] + new + text[place + draw.randint(0, 1) :]
        changed.append(text)
    return texts + changed


def check(reader, texts, expected, n_plain, dtype):
    found = {}
    for place, text in enumerate(texts):
        with contextlib.suppress(ValueError):
            found[place] = reader.read_cell(text)
    assert found.keys() >= set(range(n_plain))
    with np.errstate(over="ignore"):
        assert_array_equal(np.array([*found.values()]).astype(dtype), expected[[*found]])


NUMBERS = ["12.5", "-1e-5", "-inf", "7.038531e-26", "16777217.0000000000000001", "+3", "x", "1_0"]


def test_numbers_are_read_as_polars_casts_them():
    texts = with_typos(NUMBERS, "019 .eE+-_\t")
    expected = pl.Series(texts).cast(pl.Float32, strict=False).to_numpy()
    check(NumberReader("polars", True, True), texts, expected, len(NUMBERS), np.float32)


@pytest.mark.skipif(not pandas_reads_numbers_exactly(), reason="This reader is not used then.")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_numbers_are_read_as_pandas_converts_them(dtype):
    texts = with_typos(NUMBERS, "019 .eE+-_\t")
    with np.errstate(over="ignore"):
        expected = pd.to_numeric(pd.Series(texts), errors="coerce").to_numpy().astype(dtype)
    check(NumberReader("pandas", True, dtype is np.float32), texts, expected, len(NUMBERS), dtype)


@pytest.mark.skipif(
    pd.__version__.startswith("2.") or pl.__version__.startswith("1.0."),
    reason="pandas 2 drops distant dates, and Polars 1.0 takes letters for digits.",
)
@pytest.mark.parametrize("form", ["%Y-%m-%d %H:%M:%S", "%d/%m/%Y", "%Y%m%d"])
def test_text_that_may_be_a_date_is_not_made_missing(form):
    days = [datetime.datetime(2023, 2, 20, 10, 30, 50), datetime.datetime(1999, 12, 1)]
    plain = [
        *(day.strftime(form) for day in days),
        "soon",
        days[0].strftime(form.replace("%d", "30")),
    ]
    texts = with_typos(plain, "01369 -/:T\t")
    by_pandas = pd.to_datetime(pd.Series(texts), format=form, errors="coerce")
    for times in (by_pandas, pl.Series(texts).str.to_datetime(form, strict=False)):
        counts = times.to_numpy().astype("M8[us]")
        expected = np.where(np.isnat(counts), np.nan, counts.view(np.int64))
        check(DateReader(form, coerces=True), texts, expected, len(plain), np.float64)
