"""The kernels that call other kernels: in order, by the size of a block, or again on some rows.

A *call* is a list of words: a function's address, and then its arguments. Each call works on the
first rows of buffers that it was given in advance. A negative result means that it failed.
"""

import numpy as np
from numpy.typing import NDArray

from earlyvote.runtime.library.records import words
from earlyvote.support.jit.addresses import call_at, memory_at, record_at
from earlyvote.support.jit.decorators import helper, kernel

CHOICE = words("most_rows", "call", "retry")
"""The tree kernel for blocks up to some size. If it meets NaN or infinity, ``retry`` runs."""
COPY = words("whole", "part", "row_words")
"""A buffer for every row, and one for the rows that are done again. Rows are in 4-byte words."""


@helper
def run_call(call: int, n_rows: int) -> int:
    return int(call_at(memory_at(call, np.int64)[0], call + 8, n_rows))


@kernel
def run_in_order(calls: int, n_calls: int, n_rows: int) -> int:
    for index in range(n_calls):
        if run_call(memory_at(calls, np.int64)[index], n_rows) < 0:
            return -1
    return 0


@kernel
def run_by_size(choices: int, n_rows: int) -> int:
    """Run the first `CHOICE` that takes this many rows. The last one takes a whole block."""
    index = 0
    while record_at(choices, index, CHOICE).most_rows < n_rows:
        index += 1
    choice = record_at(choices, index, CHOICE)
    if run_call(choice.call, n_rows) < 0:
        run_call(choice.retry, n_rows)
    return 0


@kernel
def run_again(
    verdicts: NDArray[np.intp],
    wanted: int,
    rows: NDArray[np.intp],
    call: int,
    copies: int,
    n_copies: int,
) -> int:
    """Run a call on just the rows whose verdict is ``wanted``. ``rows`` is working memory.

    The first `COPY` is the call's input, and the others are its results.
    """
    n_rows = 0
    for row in range(len(verdicts)):
        rows[n_rows] = row
        n_rows += verdicts[row] == wanted
    for index in range(n_copies if n_rows else 0):
        copy = record_at(copies, index, COPY)
        for place in range(n_rows):
            whole = memory_at(copy.whole + 4 * rows[place] * copy.row_words, np.int32)
            part = memory_at(copy.part + 4 * place * copy.row_words, np.int32)
            source, target = (whole, part) if index == 0 else (part, whole)
            for word in range(copy.row_words):
                target[word] = source[word]
        if index == 0:
            run_call(call, n_rows)
    return 0
