"""The records that describe a model's input columns."""

from earlyvote.storage.fields import (
    FLAG,
    FLOAT,
    N_COLUMNS,
    NAMES,
    PAIR,
    TEXT,
    Added,
    Category,
    Choice,
    Count,
    Many,
    Maybe,
    Record,
    Retired,
    Scalar,
)

CATEGORIES = Many(Category())

# How the original's library reads its input.
_CONVENTIONS = Record(
    # `to_float32`: which input is rounded to float32.
    to_float32=Choice("nothing", "everything", "odd arrays", "odd and object arrays"),
    allow_nan=FLAG,  # Whether NaN is accepted.
    allow_infinity=FLAG,  # Whether infinities are accepted.
    # `names`: how a frame's column names are matched.
    names=Choice("exact", "any order", "as text", "any order, as text", "by position"),
    # `frames`: whether a frame becomes floats as one array, or column by column.
    frames=Choice("as one array", "as one array, then cast", "by column"),
    absent=Choice("zero", "missing", "refused"),  # What a sparse matrix's cell with no entry is.
    repeats=Choice("sum", "last", "by format"),  # What such a cell with several entries is.
    # A value no larger in size than `dense_zero` counts as zero. The thresholds already allow for
    # that, so only verification against the original reads this field.
    dense_zero=FLOAT,
    # `categories`: whether any cell is looked up by value, or only those of dtype "category".
    categories=Choice("by value", "typed", "typed in order"),
    unknown_category=Maybe(FLOAT),  # The code of an unseen value. With null, that is an error.
    missing_category=FLOAT,  # The code of a missing value.
    ignored_name=Added(Maybe(TEXT), None),  # A frame's column of this name is dropped first.
    # With `takes_more_columns`, a table that is read by position may have extra columns after the
    # model's own, as for a CatBoost model whose unused features were dropped.
    takes_more_columns=Added(FLAG, False),
    ignores_byte_order=Retired(FLAG),  # It has no effect.
    # With `cuts_names`, non-ASCII category names are stored as XGBoost 3.2 cut them short, and are
    # recovered on loading. In a recovered name, the lone surrogate U+DCFF stands for a lost
    # character, and U+DCFE separates two possible spellings.
    cuts_names=Retired(FLAG),
)

SCHEMA = Record(
    n_columns=N_COLUMNS,  # The number of columns that the model or the step was fitted on.
    names=NAMES,  # Their names.
    owner=TEXT,  # What error messages call the model or the step.
    conventions=_CONVENTIONS,  # See above.
    # For each categorical `column`, the `values` that its codes stand for.
    categories=Many(Record(column=Count(), values=Maybe(CATEGORIES))),
    # If the library does not note which columns are categorical, `ordered_categories` has the
    # values of the first such column, of the second, and so on. `may_hold_codes` then lists the
    # other columns that may have had the dtype "category" in the fit, or is null if unknown.
    ordered_categories=Maybe(Many(CATEGORIES)),
    may_hold_codes=Added(Maybe(Many(Count())), None),
    # In the `missing_columns`, a value within `missing_range` counts as missing.
    missing_columns=Many(Count()),
    missing_range=PAIR,
    optional_columns=Added(Many(Count()), ()),  # The columns that a frame or a dict may lack.
    # `saw_none` and `saw_nan` list the categorical columns in which the fit saw None, and NaN.
    # They are null if that is unknown.
    saw_none=Added(Maybe(Many(Count())), None),
    saw_nan=Added(Maybe(Many(Count())), None),
)

# What a model expects in one column. `inputs.schema.ColumnSpec` explains the fields that say how
# a file's cells must be typed: `typed`, `blank_is_none`, `own_codes`, `knows_none`, `knows_nan`,
# `knows_nat`, `known_hashes` and `has_all_hashes`.
COLUMN_SPEC = Record(
    name=Maybe(TEXT),
    kind=Choice("number", "category", "unused", "unknown"),
    values=Many(Category(), tuple),  # The known categories.
    typed=FLAG,
    blank_is_none=FLAG,
    own_codes=FLAG,
    knows_none=FLAG,
    knows_nan=Added(FLAG, False),
    knows_nat=Added(FLAG, False),
    known_hashes=Maybe(Many(Scalar(int), frozenset)),
    has_all_hashes=Added(FLAG, False),
    is_text=Added(FLAG, False),  # Whether a vectorizer reads the column as free text.
)
