"""Every kind of step that can be stored. A new step is one class, and one entry in `STEPS`."""

from earlyvote.model.steps.base import Step
from earlyvote.model.steps.cases import ByCase
from earlyvote.model.steps.compose import ByColumn, Union
from earlyvote.model.steps.counters import Counters
from earlyvote.model.steps.encoders import Lookup, OneHot
from earlyvote.model.steps.expressions import Expressions
from earlyvote.model.steps.foreign import Foreign
from earlyvote.model.steps.linear import Normalise, Projection
from earlyvote.model.steps.missing import Flags, Impute
from earlyvote.model.steps.numeric import Binarise, Bins, Elementwise, Power, Quantiles, Scale
from earlyvote.model.steps.polynomial import Polynomial
from earlyvote.model.steps.text import COUNT_TYPES, CountTerms, TfIdf
from earlyvote.storage.fields import (
    FLAG,
    FLOAT,
    FLOAT_TYPES,
    INDICES,
    PAIR,
    TEXT,
    VALUE,
    Array,
    Category,
    Choice,
    Count,
    Field,
    Kind,
    Many,
    Maybe,
    PickleOnly,
    Record,
    Registry,
    Scalar,
)
from earlyvote.storage.layout_schemas import CATEGORIES, SCHEMA
from earlyvote.support.aliases import NUMBER_TYPES

_STEP: Registry[Step] = Registry(lambda: STEPS)

EVERY_STEP: dict[str, Field] = {
    "schema": SCHEMA,  # The step's input.
    # If the `output` is a frame: its `library`, and its column `names`.
    "output": Maybe(Record(library=Choice("pandas", "polars"), names=Many(TEXT, tuple))),
}
_FINDS_MISSING: dict[str, Field] = {
    # A cell is missing if it equals `missing` or, with `any_null`, if it is NaN, None or NA.
    "missing": VALUE,
    "any_null": FLAG,
    "flagged": INDICES,  # The columns that each get a flag for their missing cells.
}
_ENCODER: dict[str, Field] = {
    # Each column's known values. Its table has a row for each, and three more rows: for NaN, for
    # None and for any unknown value.
    "categories": Many(CATEGORIES),
    "allowed": Array("bool", ndim=2),  # For each column, which of those three are accepted.
}
_BRANCHED: dict[str, Field] = {
    # Each of the `branches` takes the columns at its `places` through its own `steps`, and
    # multiplies the result by its `weight`.
    "branches": Many(Record(places=INDICES, steps=Many(_STEP), weight=Maybe(Scalar(int, float)))),
    "selects": FLAG,  # Whether the step only selects features.
    "sparse": FLAG,  # Whether the output is sparse.
}
# A term of CatBoost's reads the column in a `slot`: an index into the step's numeric columns
# followed by its hashed ones. Its `kind` says what the term is: 0, the hash itself; 1, whether the
# hash equals the `operand`; 2, whether the number is above the operand; 3, the same, with NaN
# counted as above.
_TERMS = Many(Record(kind=Count(0, 3), slot=Count(), operand=FLOAT))
# A row's key starts as 0. The value v of each of the `terms`, sign-extended, turns it into
# m * (key + m * v) modulo 2**64, where m is 0x4906ba494954cb65. `keys` are those seen in training.
# `ranks` has a row for any other key, then a row for each of those, and a column for each counter.
_PROJECTION = Record(terms=_TERMS, keys=Array("uint64"), ranks=Array("uint8", ndim=2))
# A cell falls into one case. With `edges`, that is the count of edges that are at most the number.
# With null, there is a case for each of the `categories`, and then one for any other value. A last
# case is for missing cells. `accepted` says which cases are not errors.
_CASES = Record(categories=CATEGORIES, edges=Maybe(Array("float64")), accepted=Array("bool"))
# An output column. In each case of the input column `source`, the cell is either `kept` or replaced
# by that case's entry in `values`, which is an index into `labels` if there are any. With a null
# `dtype`, the column's dtype follows the input's.
_OUTCOME = Record(
    name=Scalar(str, int),
    source=Count(),
    kept=Array("bool"),
    values=Array("float64"),
    labels=Maybe(CATEGORIES),
    dtype=Maybe(Choice(*NUMBER_TYPES, "object")),
    narrow=FLAG,  # Whether float32 input stays float32.
)
# An operation on whole columns. `op` is a name from a fixed set, most of them NumPy's. It reads the
# earlier nodes `inputs`, and has constant `values`. `dtype` is its result's, where that is fixed.
_NODE = Record(
    op=TEXT,
    inputs=Many(Count(), tuple),
    values=Many(Category(), tuple),
    dtype=Maybe(Choice(*NUMBER_TYPES, "object")),
)
# An output column holds the values of a `node`, in the `form` of a pandas dtype. A categorical one
# may have fixed `categories`.
_RESULT = Record(
    name=Scalar(str, int),
    node=Count(),
    form=Choice("plain", "integer", "date", "duration", "category", "ordered"),
    categories=Maybe(CATEGORIES),
)
# An `analyzer` cuts a text into n-grams of `shortest` to `longest` of its `unit`. As in
# CountVectorizer, it applies `lowercase` and `strip_accents` first, finds words by `token_pattern`,
# and drops the `stop_words`. It reads bytes by `encoding` and `decode_error`.
_ANALYZER = Record(
    unit=Choice("word", "char", "char_wb"),
    shortest=Count(1),
    longest=Count(1),
    lowercase=FLAG,
    strip_accents=Maybe(Choice("ascii", "unicode")),
    token_pattern=TEXT,
    stop_words=Many(TEXT),
    encoding=TEXT,
    decode_error=Choice("strict", "ignore", "replace"),
)
_NORM = Maybe(Choice("l1", "l2"))  # Each row is divided by its `norm`.

STEPS: list[Kind[Step]] = [
    Kind(
        Scale,
        **EVERY_STEP,
        operations=Many(TEXT, tuple),  # Each is subtract, divide, multiply or add.
        operands=Many(Array(*FLOAT_TYPES, "float16"), tuple),  # One array for each operation.
        narrow=FLAG,  # Whether the operands are first rounded to the rows' precision.
        clip=Maybe(PAIR),  # Limits on the result.
        sparse=Choice("refused", "csr", "csr or csc"),  # The sparse formats that it accepts.
    ),
    Kind(
        Impute,
        **EVERY_STEP,
        **_FINDS_MISSING,
        reads=TEXT,  # Whether rows are read as floats, as objects or as given.
        kept=INDICES,  # The columns that it returns. The flags follow them.
        fills=CATEGORIES,  # The values that replace their missing cells.
        loses_none=FLAG,  # Whether None among text then becomes NaN.
    ),
    Kind(
        Flags,
        **EVERY_STEP,
        **_FINDS_MISSING,
        refuses_others=FLAG,  # Whether a missing cell in any other column is an error.
        sparse=Maybe(FLAG),  # Whether the output is sparse. With null, it is if the input is.
    ),
    Kind(
        Lookup,
        **EVERY_STEP,
        **_ENCODER,
        tables=Many(Array(*NUMBER_TYPES, ndim=2), tuple),  # The output for each category.
    ),
    Kind(
        OneHot,
        **EVERY_STEP,
        **_ENCODER,
        tables=Many(INDICES, tuple),  # For each category, the output column that is 1, or -1.
        n_outputs=Count(),  # The number of output columns.
        dtype=Choice(*NUMBER_TYPES),
        sparse=FLAG,
    ),
    Kind(ByColumn, **EVERY_STEP, **_BRANCHED),
    # Every branch takes all the columns, and the output is sparse if that of any branch is.
    Kind(Union, **EVERY_STEP, **_BRANCHED),
    Kind(
        Bins,
        **EVERY_STEP,
        edges=Many(Array("float64"), tuple),  # Each column's inner edges.
        encode=Choice("ordinal", "onehot", "onehot-dense"),  # As in KBinsDiscretizer.
        dtype=Maybe(Choice(*FLOAT_TYPES)),  # Rows are first converted to this.
    ),
    Kind(
        Power,
        **EVERY_STEP,
        # The `method` tells apart two ways of computing Yeo-Johnson.
        method=Choice("box-cox", "yeo-johnson", "yeo-johnson by powers"),
        lambdas=Array(*FLOAT_TYPES, "float16"),  # Each column's exponent.
    ),
    Kind(
        Elementwise,
        **EVERY_STEP,
        function=TEXT,  # The name of a NumPy function, from a fixed set.
        keywords=Many(TEXT, tuple),  # The names of its keyword arguments.
        arguments=Many(Scalar(int, float, type(None)), tuple),  # Their values.
        validates=FLAG,  # Whether the rows are first validated, as in FunctionTransformer.
    ),
    Kind(
        Binarise,
        **EVERY_STEP,
        threshold=FLOAT,  # A value above this becomes 1, and any other 0.
        narrow=FLAG,  # Whether the threshold is first rounded to the rows' precision.
    ),
    Kind(
        Quantiles,
        **EVERY_STEP,
        quantiles=Array("float64", ndim=2),  # A row for each column, ascending.
        levels=Array("float64"),  # The uniform output at each quantile.
        normal=FLAG,  # Whether the output is then mapped to a normal distribution.
        narrow=FLAG,  # Whether the outer quantiles are compared in the rows' precision.
        takes_negative_entries=FLAG,  # Whether a sparse matrix may have negative entries.
    ),
    Kind(
        Polynomial,
        **EVERY_STEP,
        # Terms have from `least_degree` to `most_degree` factors.
        least_degree=Count(1),
        most_degree=Count(),
        interaction_only=FLAG,  # Whether a term has each column at most once.
        has_bias=FLAG,  # Whether a column of ones comes first.
        order=Choice("C", "F"),  # The output's memory order.
    ),
    # A PCA or a TruncatedSVD: (X @ weights - offsets) / scales. A row's products are added from
    # left to right, with fused multiply-adds if the rows are dense.
    Kind(
        Projection,
        **EVERY_STEP,
        weights=Array(*FLOAT_TYPES, ndim=2),
        offsets=Maybe(Array(*FLOAT_TYPES)),
        scales=Maybe(Array(*FLOAT_TYPES)),
        widens=FLAG,  # Whether rows of any dtype but float32 first become float64.
        narrows=FLAG,  # Whether all rows first become float32.
    ),
    Kind(
        Normalise,
        **EVERY_STEP,
        norm=Choice("l1", "l2", "max"),  # Each row is divided by this norm of it.
        in_order=FLAG,  # Whether a dense row is summed from left to right, or in NumPy's order.
    ),
    # A step of category_encoders or feature-engine. It has `cases` for each input column, and
    # `outcomes` for each output column.
    Kind(ByCase, **EVERY_STEP, cases=Many(_CASES), outcomes=Many(_OUTCOME)),
    # A step that was traced. It computes its `nodes` in order, and returns its `results`.
    Kind(Expressions, **EVERY_STEP, nodes=Many(_NODE), results=Many(_RESULT)),
    Kind(
        CountTerms,  # It counts the terms in one column of text.
        **EVERY_STEP,
        analyzer=_ANALYZER,
        # Each column's term. With a null `vocabulary`, a term's column is the magnitude of its
        # signed 32-bit MurmurHash3, modulo `n_outputs`.
        vocabulary=Maybe(Many(TEXT)),
        n_outputs=Count(1, 1 << 24),
        is_signed=FLAG,  # Whether a term with a negative hash counts as -1.
        binary=FLAG,  # Whether every entry then becomes 1.
        norm=_NORM,
        dtype=Choice(*COUNT_TYPES),
    ),
    # With `sublinear`, a count c becomes log(c) + 1. It is then multiplied by its column's `idf`.
    Kind(TfIdf, **EVERY_STEP, sublinear=FLAG, idf=Maybe(Array(*FLOAT_TYPES)), norm=_NORM),
    # The last step of a CatBoost model with categories (see docs/libraries.md#counters). It passes
    # the trees the numbers, then the flags, then the counters' ranks.
    Kind(
        Counters,
        **EVERY_STEP,
        numbers=INDICES,  # The numeric columns that are read.
        hashed=INDICES,  # The categorical columns that are read.
        idle=INDICES,  # The other categorical columns.
        flags=_TERMS,  # A term for each one-hot value.
        projections=Many(_PROJECTION),  # The combinations of terms that have counters.
    ),
    # A transformer that runs its own code. A file holds the whole pipeline through skops instead.
    PickleOnly(Foreign, **EVERY_STEP),
]
