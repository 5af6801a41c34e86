from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numba import njit

import earlyvote as ev
from earlyvote.rules.outcome import Outcome
from earlyvote.trees.kernels.binning import bin_word, binning_scratch, choose_coding, pack_codings
from earlyvote.trees.kernels.bit_parallel import BitParallel
from earlyvote.trees.kernels.packing import pack_word
from tests.support import engine_of

floats = st.floats(width=32, allow_nan=False, allow_infinity=False)
halves = st.integers(-300, 300).map(lambda n: n / 2)
call_bin_word = njit(lambda X, tables, planes, work: bin_word(X, 0, tables, planes, work))
call_pack_word = njit(lambda state, word, keep, n: pack_word(state, 8, 8, word, keep, n))


def bits_of(words):
    return np.unpackbits(words[..., None].view(np.uint8), axis=-1, bitorder="little")


@given(
    st.one_of(st.lists(floats, min_size=1), st.lists(halves, min_size=1)),
    st.lists(floats | halves, max_size=20),
)
def test_codes_keep_each_value_on_its_side(cuts, others):
    cuts = np.unique(np.float32(cuts))
    with np.errstate(all="ignore"):
        above = np.minimum(np.nextafter(cuts[:20], np.inf), np.finfo(np.float32).max)
    values = np.concatenate([cuts[:20], above, np.float32(others)])
    coding = choose_coding(cuts)
    planes = np.zeros(coding.n_bits, np.uint64)
    work = tuple(np.empty(*request) for request in binning_scratch(1))
    call_bin_word(values[:, None].copy(), pack_codings([coding]), planes, work)
    codes = (2 ** np.arange(coding.n_bits) @ bits_of(planes))[: len(values)]
    assert np.array_equal(codes[:, None] >= coding.needed, values[:, None] > cuts)


@given(st.lists(st.integers(0, 2**64 - 1) | st.just(2**64 - 1), min_size=1, max_size=6))
def test_packing_equals_boolean_indexing(masks):
    masks = np.array(masks, np.uint64)
    state = np.random.default_rng(0).integers(0, 2**64, (len(masks), 8), np.uint64)
    expected = bits_of(state.T.copy()).reshape(8, -1)[:, bits_of(masks).ravel() > 0]
    n_kept = 0
    for word, keep in enumerate(masks):
        n_kept = call_pack_word(state, word, keep, n_kept)
    assert np.array_equal(bits_of(state.T.copy()).reshape(8, -1)[:, :n_kept], expected)


def test_the_bit_parallel_kernel_leaves_only_non_finite_rows_to_the_walk(digits):
    forest, X = digits
    fast, X = ev.accelerate(forest, confidence=1.0), X.astype(np.float32)
    expected = forest.predict(X)
    X[5, 0], X[700, 63], expected[[5, 700]] = np.nan, -np.inf, -1
    X.flags.writeable, outcome = False, Outcome.empty(len(X), 10, False)
    kernel = BitParallel(engine_of(fast).trees)
    kernel.fewest_rows = 0.0
    kernel.run(X, engine_of(fast).job(fast.rule_.boundary, np.float32), outcome)
    assert np.array_equal(outcome.verdicts, expected)


@pytest.mark.parametrize(
    ("field", "damage"),
    [
        ("feature", lambda a: np.where(a > 0, 64, a)),
        ("feature", lambda a: np.roll(a, 1)),
        ("feature", lambda a: a[:-1]),
        ("value_row", lambda a: a + 1),
        ("starts", lambda a: a + (a % 2)),
        ("threshold", lambda a: a * np.nan),
    ],
)
def test_a_damaged_forest_never_reaches_a_kernel(digits, field, damage):
    forest = engine_of(ev.accelerate(digits[0])).trees
    with pytest.raises(ValueError, match="damaged"):
        replace(forest, **{field: damage(getattr(forest, field))})
