"""Writing a whole column of a block to a slot, with no dispatch for each cell.

These loops take only the usual cells. Any other, and every refusal, is left to `cells.write_slot`.
"""

from typing import Any

import numpy as np

from earlyvote.model.steps.operations import LARGEST_WHOLE
from earlyvote.runtime.library.cells import code_of_number
from earlyvote.runtime.library.records import AS_CODE, AS_FLOAT32, AS_FLOAT64, CODES
from earlyvote.support.jit.addresses import memory_at, record_at
from earlyvote.support.jit.decorators import helper
from earlyvote.support.jit.simd import read_at


@helper
def write_numbers(slot: Any, numbers: int, n_rows: int) -> bool:
    """Write float64 cells, in which NaN may stand for null. Return False unless all are usual."""
    address, step = slot.address, slot.row_bytes
    has_nan = has_infinity = False
    if slot.kind == AS_FLOAT64 and step == 8:  # This loop is vectorised.
        cells = memory_at(address, np.float64)
        for row in range(n_rows):
            cells[row] = number = read_at(numbers, row, np.float64)
            has_nan |= number != number
            has_infinity |= abs(number) == np.inf
    elif slot.kind <= AS_FLOAT32:
        is_narrow = slot.kind == AS_FLOAT32
        for row in range(n_rows):
            number = read_at(numbers, row, np.float64)
            if is_narrow:
                number = float(np.float32(number))
                memory_at(address + row * step, np.float32)[0] = number
            else:
                memory_at(address + row * step, np.float64)[0] = number
            has_nan |= number != number
            has_infinity |= abs(number) == np.inf
    else:
        return slot.kind == AS_CODE and _write_codes(slot, numbers, n_rows)
    takes_nan = slot.takes_nan != 0 and slot.takes_null != 0
    return (takes_nan or not has_nan) and (slot.takes_infinity != 0 or not has_infinity)


@helper
def _write_codes(slot: Any, numbers: int, n_rows: int) -> bool:
    codes = record_at(slot.detail, 0, CODES)
    for row in range(n_rows):
        number = read_at(numbers, row, np.float64)
        if abs(number) < LARGEST_WHOLE:
            code = code_of_number(codes, number)
        else:
            code = codes.nan if number != number and codes.nan == codes.null else -1
        if code < 0:
            return False
        memory_at(slot.address + row * slot.row_bytes, np.float64)[0] = code
    return True
