"""The image: a model's data as one block of bytes, and the layout of a thread's context.

The image holds arrays, which all threads share, and the *template* of a context. A context starts
with a copy of the template, in which offsets have been turned into addresses. Its working memory
follows, and starts as zeros.
"""

import hashlib
import struct
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import numba
import numpy as np
from numpy.typing import DTypeLike, NDArray

from earlyvote.compiler.export.routines import N_ROWS, Routine
from earlyvote.runtime.library.control import run_in_order
from earlyvote.runtime.library.records import CONTEXT, FUNCTION, IMAGE, IN_CONTEXT, IN_IMAGE
from earlyvote.runtime.library.texts import hash_text

_LINE = 64
_IN_MEMORY = -1  # The working memory's place in the context is known only at the end.


class Address(NamedTuple):
    """An offset from one of the bases in `records`."""

    base: int
    offset: int

    def plus(self, n_bytes: int) -> "Address":
        return Address(self.base, self.offset + n_bytes)


Word: TypeAlias = int | Address


class PerRow(np.ndarray[Any, Any]):
    """A buffer with an entry for each row of a block. A kernel sees only the rows in use."""


class Image:
    """Collects the data, the working memory and the calls of one library.

    Attributes
    ----------
    block_rows : int
        The most rows that a call is given at once.
    functions : dict
        The index of each `Routine`, and of each function of libm by its name.
    """

    def __init__(self, block_rows: int) -> None:
        self.block_rows, self.functions = block_rows, dict[Routine | str, int]()
        self._data, self._known = bytearray(_LINE), dict[bytes, Address]()
        self._words: list[Word] = [0] * len(CONTEXT.names or ())
        self._buffers: dict[int, tuple[NDArray[Any], int]] = {}
        self._memory_bytes = 0

    def constant(self, content: bytes, alignment: int = _LINE) -> Address:
        """Add bytes to the image, unless the same ones are there."""
        key = hashlib.sha256(content).digest() + bytes([alignment])
        if key not in self._known:
            self._data += bytes(-len(self._data) % alignment)
            self._known[key] = Address(IN_IMAGE, len(self._data))
            self._data += content
        return self._known[key]

    def text(self, text: str) -> Address:
        """Add text, as UTF-8 that ends with a zero byte."""
        return self.constant(text.encode(errors="surrogatepass") + b"\0", 1)

    def text_table(self, values: Mapping[str, int]) -> Address:
        """Add a `TEXT_TABLE`."""
        size = 2 << len(values).bit_length()
        entries: list[tuple[Word, ...]] = [(0, -1, 0)] * size
        for text, value in values.items():
            place = hash_text(encoded := text.encode(errors="surrogatepass"))
            while entries[place % size][1] != -1:
                place += 1
            entries[place % size] = self.constant(encoded, 1).offset, len(encoded), value
        table = self.constant(np.array(entries, np.int64).tobytes())
        return self.words([table, Address(IN_IMAGE, 0), size - 1])

    def buffer(self, shape: int | tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        """Reserve working memory. The result stands for it in calls, as does any view of it."""
        array = np.zeros(shape, dtype)
        self._buffers[id(array)] = array, self._memory_bytes
        self._memory_bytes += array.nbytes + -array.nbytes % _LINE
        return array

    def per_row(self, dtype: DTypeLike, *width: int) -> PerRow:
        return self.buffer((self.block_rows, *width), dtype).view(PerRow)

    def address(self, array: NDArray[Any]) -> Address:
        """Return the address of a buffer or a view of one. Add any other array to the image."""
        owner = array
        while isinstance(owner.base, np.ndarray):
            owner = owner.base
        if id(owner) not in self._buffers:
            return self.constant(array.tobytes())
        within = array.ctypes.data - owner.ctypes.data if array.size else 0
        return Address(_IN_MEMORY, self._buffers[id(owner)][1] + within)

    def words(self, words: Iterable[Word]) -> Address:
        """Add words to the template."""
        added, start = list(words), len(self._words)
        self._words += added
        return Address(IN_CONTEXT, 8 * start)

    def records(self, dtype: np.dtype[Any], *records: Mapping[str, Word]) -> Address:
        """Add an array of records to the template. A field that is left out is 0."""
        return self.words(record.get(name, 0) for record in records for name in dtype.names or ())

    def function(self, wanted: Routine | str) -> Address:
        return Address(FUNCTION, self.functions.setdefault(wanted, len(self.functions)))

    def call(self, kernel: Any, *arguments: Any, is_vectorised: bool = False) -> Address:
        """Add a call of a kernel, as `control` describes it. An `Address` arrives as an integer."""
        routine = routine_for(kernel, *arguments, is_vectorised=is_vectorised)
        return self.words([self.function(routine), *self.flatten(arguments)])

    def in_order(self, *calls: Address) -> Address:
        """Add a call that runs other calls, until one of them fails."""
        return self.call(run_in_order, self.words(calls), len(calls), N_ROWS)

    def flatten(self, value: Any) -> Iterator[Word]:
        """Yield the words of an argument, in the order in which `emit` reads them."""
        if isinstance(value, Address):
            yield value
        elif isinstance(value, tuple):
            for item in value:
                yield from self.flatten(item)
        elif isinstance(value, np.ndarray):
            yield self.address(value)
            yield from (N_ROWS, *value.shape[1:]) if isinstance(value, PerRow) else value.shape
        elif isinstance(value, float | np.floating):
            yield struct.unpack("q", struct.pack("d", value))[0]
        elif value is not None:
            yield int(value)

    def finish(self, context: Mapping[str, Word]) -> bytes:
        """Return the image, given the fields of its `CONTEXT`."""
        words = self._words
        words[: len(CONTEXT.names or ())] = (context.get(name, 0) for name in CONTEXT.names or ())
        memory = 8 * len(words) + -8 * len(words) % _LINE
        template, relocations = [], []
        for place, word in enumerate(words):
            if isinstance(word, Address):
                if word.base == _IN_MEMORY:
                    word = Address(IN_CONTEXT, memory + word.offset)
                relocations.append((place, word.base))
            template.append(word.offset if isinstance(word, Address) else word)
        start, listed = (
            self.constant(np.array(a, "i8").tobytes()) for a in (template, relocations)
        )
        header = memory + self._memory_bytes, start.offset, len(words), listed.offset
        self._data[: IMAGE.itemsize] = struct.pack("5q", *header, len(relocations))
        return bytes(self._data)


def routine_for(kernel: Any, *arguments: Any, is_vectorised: bool = False) -> Routine:
    function = kernel.py_func
    signature = tuple(numba.typeof(_plain(argument)) for argument in arguments)
    return Routine(function.__module__, function.__name__, signature, is_vectorised)


def _plain(value: Any) -> Any:
    """Return a value that has the type in which a kernel receives an argument."""
    if isinstance(value, Address) or type(value) is int:
        return 0
    if isinstance(value, tuple):
        items = map(_plain, value)
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    if isinstance(value, np.ndarray):  # The image holds every array in C order.
        sample = np.empty((0,) * value.ndim, value.dtype)
        sample.flags.writeable = value.flags.writeable
        return sample
    return value
