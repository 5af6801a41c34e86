"""The two kernels behind the C interface: one makes a context, and one answers a request."""

from typing import Any

import numpy as np

from earlyvote.runtime.library.arrow import ARRAY, MOST_ROWS, open_batch, read_batch
from earlyvote.runtime.library.cells import refuse
from earlyvote.runtime.library.control import run_call
from earlyvote.runtime.library.records import (
    ARROW,
    BAD_ARGUMENT,
    BAD_COLUMNS,
    BAD_VALUE,
    COLUMN,
    CONTEXT,
    FAULT,
    FUNCTION,
    IMAGE,
    IN_IMAGE,
    IS_ABSENT,
    MATRIX,
    MESSAGE_BYTES,
    N_OUTPUTS,
    OK,
    OUTPUT,
    RELOCATION,
    VALUE,
    VALUES,
    WORD_COLUMN,
    WORD_FIRST_COLUMN,
    WORD_ROW,
    WRONG_ARGUMENT,
    WRONG_FORM,
    WRONG_OUTPUT,
    WRONG_WIDTH,
)
from earlyvote.runtime.library.rows import read_matrix, read_values
from earlyvote.support.jit.addresses import memory_at, record_at
from earlyvote.support.jit.decorators import helper, kernel

_VALUE_BYTES, _ZERO = VALUE.itemsize, ord("0")


@kernel
def open_context(allocation: int, image: int, functions: int) -> int:
    """Return a context in zeroed memory, which has 64 bytes more than the image asks for.

    ``functions`` lists the addresses of the functions to use on this processor.
    """
    header, context = record_at(image, 0, IMAGE), allocation + 63 & -64
    words, template = memory_at(context, np.int64), memory_at(image + header.template, np.int64)
    for index in range(header.n_words):
        words[index] = template[index]
    for index in range(header.n_relocations):
        relocation = record_at(image + header.relocations, index, RELOCATION)
        if relocation.base == FUNCTION:
            words[relocation.word] = memory_at(functions, np.int64)[words[relocation.word]]
        else:
            words[relocation.word] += image if relocation.base == IN_IMAGE else context
    record_at(context, 0, CONTEXT).allocation = allocation
    return context


@kernel
def answer(
    form: int, address: int, output: int, rows: int, n_rows: int, width: int, out: int
) -> int:
    """Compute an output with the context at ``address``, a block at a time. Return a status.

    For `ARROW`, ``rows`` is the array, ``width`` its schema, and ``n_rows`` the room in ``out``.
    """
    if not address:
        return BAD_ARGUMENT
    context = record_at(address, 0, CONTEXT)
    memory_at(context.message, np.uint8)[0] = 0
    if not _accepts(context, form, output, rows, n_rows, width, out):
        return _report(context, 0)
    wanted = record_at(context.outputs, output, OUTPUT)
    n_rows = record_at(rows, 0, ARRAY).length if form == ARROW else n_rows
    for first in range(0, n_rows, context.block_rows):
        n = min(context.block_rows, n_rows - first)
        if form == MATRIX:
            is_read = read_matrix(context, rows + 8 * first * width, n)
        elif form == VALUES:
            is_read = read_values(context, rows + _VALUE_BYTES * first * width, n, width)
        else:
            is_read = read_batch(context, width, rows, first, n)
        context.target = out + 8 * first * wanted.width
        if not is_read or run_call(wanted.call, n) < 0:
            return _report(context, first)
        results = memory_at(wanted.results, np.float64)
        target = memory_at(context.target, np.float64)
        for index in range(n * wanted.width if wanted.results else 0):
            target[index] = results[index]
    return OK


@helper
def _accepts(
    context: Any, form: int, output: int, rows: int, n_rows: int, width: int, out: int
) -> bool:
    if not (0 <= output < N_OUTPUTS and record_at(context.outputs, output, OUTPUT).call):
        return refuse(context, -1, -1, WRONG_OUTPUT)
    if not 0 <= n_rows < MOST_ROWS or (n_rows > 0 and not (rows and out)):
        return refuse(context, -1, -1, WRONG_ARGUMENT)
    if form == ARROW:
        if not (rows and width) or record_at(rows, 0, ARRAY).length > n_rows:
            return refuse(context, -1, -1, WRONG_ARGUMENT)
        return open_batch(context, width, rows)
    if form == VALUES:
        return 0 <= width < 2**31 or refuse(context, -1, -1, WRONG_ARGUMENT)
    if not context.takes_matrix:
        return refuse(context, -1, -1, WRONG_FORM)
    return bool(width == context.n_columns) or refuse(context, -1, -1, WRONG_WIDTH)


@helper
def _report(context: Any, first_row: int) -> int:
    """Write the message for the fault in the block that starts at a row, and return its status."""
    fault, texts = record_at(context.fault, 0, FAULT), memory_at(context.problems, np.int64)
    context.message_length = 0
    if fault.row >= 0:
        _append(context, texts[WORD_ROW])
        row, unit = first_row + fault.row, 1
        while 10 * unit <= row:
            unit *= 10
        while unit:
            memory_at(context.message, np.uint8)[context.message_length] = _ZERO + row // unit % 10
            context.message_length += 1
            unit //= 10
    if fault.column >= 0:
        _append(context, texts[WORD_COLUMN if fault.row >= 0 else WORD_FIRST_COLUMN])
        _append(context, record_at(context.columns, fault.column, COLUMN).label)
    _append(context, texts[fault.problem])
    if fault.problem in (WRONG_ARGUMENT, WRONG_OUTPUT):
        return BAD_ARGUMENT
    return BAD_VALUE if fault.problem < IS_ABSENT else BAD_COLUMNS


@helper
def _append(context: Any, text: int) -> None:
    message, letters, index = memory_at(context.message, np.uint8), memory_at(text, np.uint8), 0
    while letters[index] and context.message_length < MESSAGE_BYTES - 1:
        message[context.message_length] = letters[index]
        context.message_length += 1
        index += 1
    message[context.message_length] = 0
