"""A kernel that interprets arithmetic on columns. It does what NumPy does for a predictor.

That is a head's work, and the functions that a fused program leaves to NumPy. Values are float64.
As in `program`, each instruction works on a tile of rows.
"""

import numpy as np

from earlyvote.model.steps.operations import Join
from earlyvote.runtime.arithmetic import count_edges, interpolate, join
from earlyvote.runtime.library.records import words
from earlyvote.support.jit.addresses import call_at, memory_at, record_at
from earlyvote.support.jit.decorators import kernel

TILE = 64
INSTRUCTION = words("op", "out", "x", "y", "z", "is_float32")
"""``out``, ``x``, ``y`` and ``z`` are the addresses of tiles, except where an op says otherwise."""
LOAD, LOAD_INTEGER, STORE, STORE_INTEGER = range(len(Join), len(Join) + 4)
"""These move a tile from or to the column of a block at ``y``, whose rows are ``z`` words apart."""
CALL, INTERPOLATE, COUNT_EDGES, LOOK_UP = range(STORE_INTEGER + 1, STORE_INTEGER + 5)
"""`CALL` applies the C function at ``z``. The others read a table at ``y``, of length ``z``."""


@kernel
def calculate(instructions: int, n_instructions: int, n_rows: int) -> None:
    for first in range(0, n_rows, TILE):
        n = min(TILE, n_rows - first)
        for index in range(n_instructions):
            own = record_at(instructions, index, INSTRUCTION)
            op, size, out = own.op, own.z, memory_at(own.out, np.float64)
            x, y = memory_at(own.x, np.float64), memory_at(own.y, np.float64)
            if op < LOAD:
                join(op, x, y, memory_at(own.z, np.float64), out, 1, n)
            elif op == LOAD:
                for row in range(n):
                    out[row] = y[(first + row) * size]
            elif op == STORE:
                for row in range(n):
                    y[(first + row) * size] = x[row]
            else:
                integers = memory_at(own.y, np.int64)
                if op == INTERPOLATE:
                    count_edges(y, size, x, out, n)
                for row in range(n):
                    if op == CALL and own.is_float32:
                        out[row] = call_at(own.z, np.float32(x[row]), np.float32(y[row]))
                    elif op == CALL:
                        out[row] = call_at(own.z, x[row], y[row])
                    elif op == LOAD_INTEGER:
                        out[row] = integers[(first + row) * size]
                    elif op == STORE_INTEGER:
                        integers[(first + row) * size] = int(x[row])
                    elif op == INTERPOLATE:
                        out[row] = interpolate(x[row], int(out[row]), y, size)
                    elif op == LOOK_UP:
                        out[row] = y[int(x[row]) if 0 <= x[row] < size else 0]
                    else:  # Count the edges that are at most the value. NaN is above them all.
                        low, high = 0, size
                        while low < high:
                            middle = (low + high) >> 1
                            low, high = (low, middle) if x[row] < y[middle] else (middle + 1, high)
                        out[row] = low
            for row in range(n * own.is_float32):
                out[row] = np.float32(out[row])
