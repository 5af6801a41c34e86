"""Writing instructions for the `calculator` as ordinary arithmetic on symbolic columns."""

import itertools
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from earlyvote.compiler.export.image import Address, Image, Word
from earlyvote.compiler.export.routines import N_ROWS
from earlyvote.model.steps.operations import Join
from earlyvote.runtime.library import calculator

Operand: TypeAlias = "Value | float | np.floating[Any]"
_FLOAT64 = np.dtype(np.float64)


class Sheet:
    """Records the operations on its values. `call` turns them into one call."""

    def __init__(self, image: Image) -> None:
        self._image, self._instructions = image, list[dict[str, Word]]()

    def load(self, buffer: NDArray[Any]) -> list["Value"]:
        """Return each column of a float64 or int64 buffer, (n_rows,) or (n_rows, width)."""
        op = calculator.LOAD if buffer.dtype.kind == "f" else calculator.LOAD_INTEGER
        return [self._add(op, _FLOAT64, **where) for where in self._columns_of(buffer)]

    def store(self, values: Sequence["Value"], buffer: NDArray[Any]) -> None:
        op = calculator.STORE if buffer.dtype.kind == "f" else calculator.STORE_INTEGER
        for value, where in zip(values, self._columns_of(buffer), strict=True):
            self._instructions.append({"op": op, "x": value.tile, **where})

    def _columns_of(self, buffer: NDArray[Any]) -> list[dict[str, Word]]:
        start, step = self._image.address(buffer), buffer.strides[0] // 8
        return [{"y": start.plus(8 * place), "z": step} for place in range(buffer[0].size)]

    def call(self) -> Address:
        listed = self._image.records(calculator.INSTRUCTION, *self._instructions)
        return self._image.call(calculator.calculate, listed, len(self._instructions), N_ROWS)

    def constant(self, number: Any, dtype: DTypeLike = np.float64) -> "Value":
        with np.errstate(over="ignore"):
            tile = np.full(calculator.TILE, number, dtype).astype(np.float64)
        return Value(self, self._image.constant(tile.tobytes()), np.dtype(dtype))

    def join(self, op: Join, *operands: Operand) -> "Value":
        """Apply an operation in the dtype that NumPy would choose."""
        dtype, tiles = self._promote(operands)
        return self._add(op, dtype, **dict(zip("xyz", itertools.cycle(tiles))))

    def where(self, condition: "Value", chosen: Operand, otherwise: Operand) -> "Value":
        dtype, (y, z) = self._promote([chosen, otherwise])
        return self._add(Join.WHERE, dtype, x=condition.tile, y=y, z=z)

    def libm(self, name: str, *operands: Operand) -> "Value":
        """Apply the C function of one or two arguments, or its version for float32."""
        dtype, tiles = self._promote(operands)
        function = self._image.function(name + "f" * (dtype == np.float32))
        return self._add(calculator.CALL, dtype, x=tiles[0], y=tiles[-1], z=function)

    def with_table(self, op: int, x: "Value", table: ArrayLike, dtype: DTypeLike) -> "Value":
        """Apply one of the calculator's operations that read a table."""
        entries = np.asarray(table, np.float64)
        address = self._image.constant(entries.tobytes())
        return self._add(op, np.dtype(dtype), x=x.tile, y=address, z=entries.shape[-1])

    def in_one_dtype(self, operands: Sequence[Operand]) -> list["Value"]:
        dtype, tiles = self._promote(operands)
        return [Value(self, tile, dtype) for tile in tiles]

    def _promote(self, operands: Sequence[Operand]) -> tuple[np.dtype[Any], list[Address]]:
        kinds = (np.empty(1, own.dtype) if isinstance(own, Value) else own for own in operands)
        dtype = np.result_type(*kinds, 0.0)
        values = (own if isinstance(own, Value) else self.constant(own, dtype) for own in operands)
        return dtype, [value.tile for value in values]

    def _add(self, op: int, dtype: np.dtype[Any], **fields: Word) -> "Value":
        tile = self._image.address(self._image.buffer(calculator.TILE, np.float64))
        self._instructions.append({"op": op, "out": tile, "is_float32": dtype == "f4", **fields})
        return Value(self, tile, dtype)


def _operator(op: Join, is_swapped: bool = False) -> Any:
    return lambda own, other: own.sheet.join(op, *((other, own) if is_swapped else (own, other)))


class Value:
    """A column of float32 or float64 numbers. A comparison gives 1 or 0."""

    __array_ufunc__ = None  # So that a NumPy scalar on the left defers to this class.

    def __init__(self, sheet: Sheet, tile: Address, dtype: np.dtype[Any]) -> None:
        self.sheet, self.tile, self.dtype = sheet, tile, dtype

    __add__ = __radd__ = _operator(Join.ADD)
    __mul__ = __rmul__ = _operator(Join.MULTIPLY)
    __sub__, __rsub__ = _operator(Join.SUBTRACT), _operator(Join.SUBTRACT, True)
    __truediv__, __rtruediv__ = _operator(Join.DIVIDE), _operator(Join.DIVIDE, True)
    __lt__, __gt__ = _operator(Join.LESS), _operator(Join.LESS, True)
    __le__, __ge__ = _operator(Join.LESS_EQUAL), _operator(Join.LESS_EQUAL, True)
    equals = _operator(Join.EQUAL)
    minimum, maximum = _operator(Join.MINIMUM), _operator(Join.MAXIMUM)

    def __neg__(self) -> "Value":
        return self.sheet.join(Join.MULTIPLY, self, -1.0)

    def apply(self, name: str) -> "Value":
        return self.sheet.libm(name, self)

    def clip(self, low: Operand, high: Operand) -> "Value":
        return self.sheet.join(Join.MINIMUM, self.maximum(low), high)

    def astype(self, dtype: DTypeLike) -> "Value":
        changed = Value(self.sheet, self.tile, np.dtype(dtype))
        is_narrowed = changed.dtype.itemsize < self.dtype.itemsize
        return self.sheet.join(Join.COPY, changed) if is_narrowed else changed


def in_turn(values: Sequence[Value]) -> Value:
    """Add values up one after another."""
    return sum(values[1:], values[0])


def row_sum(values: Sequence[Value]) -> Value:
    """Add values up in the pairwise order in which NumPy sums a contiguous row."""
    if len(values) < 8:
        return in_turn(values)
    if len(values) > 128:
        half = len(values) // 16 * 8
        return in_turn([row_sum(values[:half]), row_sum(values[half:])])
    end = len(values) // 8 * 8
    lanes = [in_turn(values[lane:end:8]) for lane in range(8)]
    while len(lanes) > 1:
        lanes = [first + second for first, second in zip(lanes[::2], lanes[1::2], strict=True)]
    return in_turn([*lanes, *values[end:]])


def largest(values: Sequence[Value]) -> Value:
    top = values[0]
    for value in values[1:]:
        top = top.maximum(value)
    return top


def first_largest(values: Sequence[Value]) -> Value:
    """Return the index of the largest value, as ``argmax`` does."""
    sheet, top = values[0].sheet, values[0]
    index = sheet.constant(0)
    for place, value in enumerate(values[1:], 1):
        index, top = sheet.where(value > top, float(place), index), top.maximum(value)
    return index
