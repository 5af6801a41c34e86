"""The hash by which CatBoost identifies a category: the low 32 bits of CityHash64.

CityHash is by Geoff Pike and Jyrki Alakuijala of Google. CatBoost uses its first version, and later
versions return other values. All arithmetic here is on uint64, and wraps around.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from earlyvote.inputs.arrow_text import Chunk, find_text, is_null_at
from earlyvote.support.jit.decorators import deferrable, fills_few_rows, helper, inlined, kernel
from earlyvote.support.jit.interpreter import or_interpreted
from earlyvote.support.jit.simd import read_at

_K0, _K1 = np.uint64(0xC3A5C85C97CB3127), np.uint64(0xB492B66FBE98F273)
_K2, _K3 = np.uint64(0x9AE16A3B2F90404F), np.uint64(0xC949D7C7509E6557)
_MERGE = np.uint64(0x9DDFEA08EB382D69)


@or_interpreted
@deferrable(fills_few_rows)
@kernel
def hash_joined(
    text: NDArray[np.uint8], lengths: NDArray[np.int64], out: NDArray[np.int32]
) -> None:
    """Fill ``out`` (n,) with the hashes of n strings that lie end to end in ``text``.

    ``lengths`` (n,) are their sizes in bytes.
    """
    address = np.int64(text.ctypes.data)
    for index in range(len(out)):
        out[index] = np.int32(city_hash(address, lengths[index]))
        address += lengths[index]


@or_interpreted
@deferrable(fills_few_rows)
@kernel
def hash_chunk(chunk: Chunk, out: NDArray[np.int32]) -> int:
    """Fill ``out`` (n_rows,) with hashes, up to the first null or damaged cell.

    Return the number of rows done.
    """
    for row in range(len(out)):
        if is_null_at(chunk, row):
            return row
        address, length, _ = find_text(chunk, row)
        if length < 0:
            return row
        out[row] = np.int32(city_hash(address, length))
    return len(out)


@inlined
def city_hash(address: Any, length: Any) -> Any:
    """Hash the ``length`` bytes at ``address``, without reading any byte outside them."""
    size, end = np.uint64(length), address + length
    if length > 64:
        return _hash_long(address, length)
    if length > 32:
        return _hash_up_to_64(address, length)
    if length > 16:
        first, second = _word(address) * _K1, _word(address + 8)
        last, before_last = _word(end - 8) * _K2, _word(end - 16) * _K0
        low = _rotate(first - second, 43) + _rotate(last, 30) + before_last
        return _merge(low, first + _rotate(second ^ _K3, 20) - last + size)
    if length > 8:
        return _merge(_word(address), _rotate(_word(end - 8) + size, length)) ^ _word(end - 8)
    if length > 3:
        head = np.uint64(read_at(address, 0, np.uint32))
        return _merge(size + (head << np.uint64(3)), np.uint64(read_at(end - 4, 0, np.uint32)))
    if length > 0:
        front = _byte(address) + (_byte(address + (length >> 1)) << np.uint64(8))
        back = size + (_byte(end - 1) << np.uint64(2))
        return _shift_mix(front * _K2 ^ back * _K3) * _K2
    return _K2


@helper
def _hash_up_to_64(address: Any, length: Any) -> Any:
    end = address + length
    seed = _word(address) + (np.uint64(length) + _word(end - 16)) * _K0
    front_sum, front_mix = _stir(seed, address + 8)
    back_sum, back_mix = _stir(_word(address + 16) + _word(end - 32), end - 24)
    both = _shift_mix((front_sum + back_mix) * _K2 + (back_sum + front_mix) * _K0)
    return _shift_mix(both * _K0 + front_mix) * _K2


@inlined
def _stir(seed: Any, address: Any) -> tuple[Any, Any]:
    """Return the sum of a seed and three 8-byte words, and a mix of the partial sums."""
    after_one = seed + _word(address)
    after_two, third = after_one + _word(address + 8), _word(address + 16)
    mix = _rotate(seed + third, 52) + _rotate(seed, 37) + _rotate(after_one, 7)
    return after_two + third, mix + _rotate(after_two, 31)


@helper
def _hash_long(address: Any, length: Any) -> Any:
    """Hash over 64 bytes. The last 64 seed a state of seven words, which absorbs 64 at a time."""
    size, end = np.uint64(length), address + length
    y = _word(end - 16) ^ _K1
    front_sum, front_mix = _absorb(end - 64, size, y)
    back_sum, back_mix = _absorb(end - 32, size * _K1, _K0)
    z = (_word(end - 56) ^ _K0) + _shift_mix(front_mix) * _K1
    x, y = _rotate(z + _word(address), 39) * _K1, _rotate(y, 33) * _K1
    for at in range(address, end - 64, 64):
        new_z = _rotate(x + y + front_sum + _word(at + 16), 37) * _K1 ^ back_mix
        y = _rotate(y + front_mix + _word(at + 48), 42) * _K1 ^ front_sum
        x, z = _rotate(z ^ back_sum, 33), new_z
        front_sum, front_mix = _absorb(at, front_mix * _K1, z + back_sum)
        back_sum, back_mix = _absorb(at + 32, x + back_mix, y)
    sums, mixes = _merge(front_sum, back_sum), _merge(front_mix, back_mix)
    return _merge(sums + _shift_mix(y) * _K1 + z, mixes + x)


@inlined
def _absorb(address: Any, total: Any, mix: Any) -> tuple[Any, Any]:
    """Absorb four 8-byte words into a running sum and a mix."""
    after_one, last = total + _word(address), _word(address + 24)
    after_three = after_one + _word(address + 8) + _word(address + 16)
    mix = _rotate(mix + after_one + last, 21) + _rotate(after_three, 44)
    return after_three + last, mix + after_one


@inlined
def _merge(low: Any, high: Any) -> Any:
    return _shift_mix((high ^ _shift_mix((low ^ high) * _MERGE)) * _MERGE) * _MERGE


@inlined
def _shift_mix(word: Any) -> Any:
    return word ^ word >> np.uint64(47)


@inlined
def _rotate(word: Any, n_bits: Any) -> Any:
    """Rotate right by 1 to 63 bits."""
    return word >> np.uint64(n_bits) | word << np.uint64(64 - n_bits)


@inlined
def _word(address: Any) -> Any:
    return read_at(address, 0, np.uint64)


@inlined
def _byte(address: Any) -> Any:
    return np.uint64(read_at(address, 0, np.uint8))
