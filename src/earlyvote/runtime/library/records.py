"""The records and codes that the exporter writes, and that an exported library's kernels read.

Every field takes one 8-byte *word*. A field that points somewhere holds an address.
"""

import numpy as np


def words(*names: str) -> np.dtype[np.void]:
    """Return a record dtype. Its fields are integers, except one that is called "number"."""
    return np.dtype([(name, "f8" if name == "number" else "i8") for name in names])


# These four lists are repeated in the C header.
OK, BAD_ARGUMENT, BAD_COLUMNS, BAD_VALUE = range(4)
NULL, NUMBER, TEXT = range(3)
PREDICT, PREDICT_PROBA, DECISION_FUNCTION, SCORE_SAMPLES, DECIDE, EXPLAIN, N_OUTPUTS = range(7)
VALUE = words("name", "type", "number", "text", "length")

FLOAT32, TIME, ZONED_TIME = range(3, 6)
"""The further types of cell that Arrow has. A time is in microseconds since the start of 1970."""
MATRIX, VALUES, ARROW = range(3)
"""The forms in which rows arrive."""

IMAGE = words("context_bytes", "template", "n_words", "relocations", "n_relocations")
"""The start of a model's data. ``template`` and ``relocations`` are offsets from there."""
RELOCATION = words("word", "base")
IN_IMAGE, IN_CONTEXT, FUNCTION = range(3)
"""What a relocated word counts from. For `FUNCTION`, the word is an index among the functions."""

CONTEXT = words(
    "allocation",  # What to free. The C interface relies on the places of the first two fields.
    "message",
    "message_length",
    "problems",  # The address of each problem's text.
    "fault",  # A `FAULT`.
    "outputs",  # An `OUTPUT` for each of `N_OUTPUTS`.
    "target",  # Where the caller wants the results of the current block.
    "block_rows",
    "columns",
    "n_columns",
    "names",  # A `TEXT_TABLE` from a column's name to its index.
    "respells",  # Whether a space in a name also matches an underscore.
    "takes_matrix",
    "takes_float32",
    "whole_rows",  # If the columns go unchanged into one matrix, the first column's `SLOT`.
    "sources",  # For each column, where the current request has it.
    "arguments",  # Three words, for calling a slot's parser.
)
MESSAGE_BYTES = 512
FAULT = words("row", "column", "problem")
"""Why a block was refused. ``row`` counts from the start of the block."""
OUTPUT = words("call", "results", "width")
"""If ``results`` is 0, the call writes to the context's ``target`` itself."""
COLUMN = words("name", "label", "is_needed", "slots", "n_slots")
"""One of the user's columns. ``label`` is how messages name it."""

SLOT = words(
    *("kind", "address", "row_bytes", "takes_nan", "takes_infinity", "takes_null"),
    "detail",  # It depends on the kind.
    "spare",  # Working memory, with a word for each row of a block.
)
"""Where a column's cells are written, and in what form."""
AS_FLOAT64, AS_FLOAT32, AS_CODE, AS_HASH, AS_DATE, AS_DECIMAL, AS_TEXT = range(7)
"""`AS_TEXT` writes two words: the text's address, and its length or -1 if it is missing."""
CODES = words(
    *("texts", "numbers", "number_codes", "n_numbers", "null", "nan"),
    *("text", "whole", "fraction"),  # The codes of values that it has not seen.
    *("spaces", "blank"),  # Text made of the characters in this table, if any, has this code.
)
"""The codes of a column's categories. A negative code refuses the cell."""
HASHES = words("parser", "codes", "takes_floats")
"""If ``codes`` is not 0, it has the unsigned hashes of the cells that a pipeline changes.
``takes_floats`` says whether an Arrow column may hold floats, which only a step can convert."""
UNCHANGED = 2**32
"""The code, in those ``codes``, of a cell that the pipeline leaves as it is."""
DECIMALS = words("parser", "texts", "values", "takes_spaces", "coerces", "minus_one", "number")
"""How text becomes a number. ``texts`` gives indices into ``values``, and ``parser`` leaves the
``number`` of any other text. The float64 at ``minus_one`` replaces -1, which a program refuses."""
TEXT_TABLE = words("entries", "image", "mask")
TEXT_ENTRY = words("text", "length", "value")
"""An entry of a hash table. ``text`` is an offset in the image. An empty entry has length -1."""
DATES = words("parser", "format", "takes_local", "takes_zoned")
NOT_A_DATE = -(2**62)

PROBLEMS = (
    "",
    " is missing, and the model takes no missing value there. Fill it in.",
    " is infinite, or too large for the model. Correct it.",
    " is outside the range that the model's steps accept. Correct it.",
    " holds text, but the model takes a number there.",
    " holds a value that is not among its categories, and the model refuses it.",
    " must hold text or integers, as CatBoost's categories do. Convert it as in training.",
    " must hold a date to a microsecond at most, or text in the format of the model's dates.",
    " must have a time zone if the model's example had one, and otherwise none.",
    " holds a date, but the model takes none there.",
    " is float32, for which this pipeline would round differently. Cast it to float64.",
    " must hold text.",
    " holds text that is not valid UTF-8. Correct it.",
    " holds more than a mebibyte of text. Shorten it.",
    " holds text in which a term is too frequent, or has too extreme a weight. Shorten it.",
    " holds text that cannot be read exactly as a number. Pass the number itself.",
    " has values that are so large that its score overflows. Correct them.",
    " has an unknown type, or is text with no address.",
    " is absent. Give every column that the model was fitted on, with a null if it is missing.",
    " is given twice.",
    " has an Arrow type that cannot be read. Cast it to numbers, text or timestamps.",
    " is damaged: its Arrow buffers do not fit together.",
    "A pointer is null, or a count is negative or too large.",
    "This library does not have that output. SHAP values need export(..., explain=True).",
    "The number of columns is not the model's. Pass the columns that it was fitted on.",
    "This model has categories, which a matrix cannot hold. Pass named values, or Arrow data.",
    "Either every value of a row must have a name, or none. A model without names takes none.",
    "The Arrow data must be a struct array without null rows, such as a record batch.",
    "Row ",
    ": column ",
    "Column ",
)
(
    NO_PROBLEM,
    IS_MISSING,
    IS_TOO_LARGE,
    IS_OUT_OF_RANGE,
    IS_TEXT,
    IS_UNKNOWN,
    IS_NOT_HASHABLE,
    IS_NOT_A_DATE,
    HAS_WRONG_ZONE,
    IS_A_DATE,
    IS_FLOAT32,
    IS_NOT_TEXT,
    IS_NOT_UTF8,
    IS_TOO_LONG,
    HAS_ODD_COUNTS,
    IS_NOT_A_NUMBER,
    OVERFLOWS,
    HAS_NO_TYPE,
    IS_ABSENT,
    IS_REPEATED,
    HAS_OTHER_ARROW_TYPE,
    IS_DAMAGED,
    WRONG_ARGUMENT,
    WRONG_OUTPUT,
    WRONG_WIDTH,
    WRONG_FORM,
    WRONG_NAMES,
    WRONG_BATCH,
    WORD_ROW,
    WORD_COLUMN,
    WORD_FIRST_COLUMN,
) = range(len(PROBLEMS))
