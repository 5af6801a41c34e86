"""Taking record batches from any object that offers Arrow's PyCapsule interface."""

import ctypes
from collections.abc import Iterator
from typing import Any

_ADDRESS = ctypes.c_void_p
_open_capsule = ctypes.PYFUNCTYPE(_ADDRESS, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)
_Fetch = ctypes.CFUNCTYPE(ctypes.c_int, _ADDRESS, _ADDRESS)
_Explain = ctypes.CFUNCTYPE(ctypes.c_char_p, _ADDRESS)
_Release = ctypes.CFUNCTYPE(None, _ADDRESS)
# An ArrowSchema has 9 words and an ArrowArray 10. In both, the last but one releases it.
_Schema, _Array = ctypes.c_int64 * 9, ctypes.c_int64 * 10


def batches(X: Any) -> Iterator[tuple[Any, Any, int]]:
    """Yield each batch's ArrowSchema, ArrowArray and length. They are valid until the next."""
    if not hasattr(X, "__arrow_c_stream__"):
        schema_capsule, array_capsule = X.__arrow_c_array__()
        array = _Array.from_address(_open_capsule(array_capsule, b"arrow_array"))
        yield _open_capsule(schema_capsule, b"arrow_schema"), array, array[0]
        return
    capsule = X.__arrow_c_stream__()
    stream = _open_capsule(capsule, b"arrow_array_stream")
    get_schema, get_next, get_error = (ctypes.c_int64 * 3).from_address(stream)

    def fetch(function: int, target: Any) -> bool:
        if _Fetch(function)(stream, target):
            cause = (_Explain(get_error)(stream) or b"no reason given").decode(errors="replace")
            raise ValueError(f"The Arrow stream failed: {cause}")
        return bool(target[-2])

    schema, array = _Schema(), _Array()
    try:
        fetch(get_schema, schema)
        while fetch(get_next, array):
            yield schema, array, array[0]
            _Release(array[-2])(array)
    finally:
        for own in (array, schema):
            if own[-2]:
                _Release(own[-2])(own)
