"""Running one phase of a fused program, and finding the cell to blame if it refuses a block."""

import numpy as np
from numpy.typing import NDArray

from earlyvote.runtime.library.control import run_call
from earlyvote.runtime.library.records import FAULT
from earlyvote.support.jit.addresses import memory_at, record_at
from earlyvote.support.jit.decorators import kernel


@kernel
def run_phase_or_blame(
    call: int, length_word: int, blames: NDArray[np.int64], fault: int, n_rows: int
) -> int:
    """Run a call of `program.run_phase`. If it refuses, fill the `FAULT` and return -1.

    ``length_word`` is the word of the call that holds its number of instructions. ``blames``
    (n_instructions, 2) has the column and the problem that each instruction stands for.
    """
    if run_call(call, n_rows):
        return 0
    # A phase never overwrites what it starts from, so both searches can repeat parts of it.
    passing, failing = 0, n_rows
    while failing - passing > 1:
        middle = (passing + failing) >> 1
        passing, failing = (middle, failing) if run_call(call, middle) else (passing, middle)
    n_rows, length = failing, memory_at(call + 8 * length_word, np.int64)
    passing, failing = 0, len(blames)
    while failing - passing > 1:
        length[0] = middle = (passing + failing) >> 1
        passing, failing = (middle, failing) if run_call(call, n_rows) else (passing, middle)
    length[0], found = len(blames), record_at(fault, 0, FAULT)
    found.row, found.column, found.problem = n_rows - 1, blames[passing, 0], blames[passing, 1]
    return -1
