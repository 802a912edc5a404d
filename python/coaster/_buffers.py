"""Host arrays and buffers as bytes, and those whose bytes are not their contents."""

import re
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ._errors import type_name, wrong_type

if TYPE_CHECKING:
    from typing_extensions import Buffer

    HostData: TypeAlias = Buffer | NDArray[Any] | np.generic
else:
    HostData = Any

_NUMPY_TYPES = (np.ndarray, np.generic)
_FIELD_NAME = re.compile(":[^:]*:")


def check_plain(data: Any) -> None:
    """Raises unless the bytes of an array or a buffer are all that it means. The C extension calls it too."""
    # A subclass with a mask or a unit says so by having a tobytes of its own.
    if isinstance(data, np.ndarray) and type(data).tobytes is not np.ndarray.tobytes:
        raise TypeError(
            f"a {type_name(data)} is more than its bytes: pass numpy.asarray(array), or array.filled(value)"
        )
    if _holds_objects(data):
        raise TypeError("an array of Python objects has no bytes that can be transferred")


def _holds_objects(data: Any) -> bool:
    if isinstance(data, _NUMPY_TYPES):
        return data.dtype.hasobject
    layout = memoryview(data).format
    return "O" in layout and "O" in _FIELD_NAME.sub("", layout)


def _checked(data: Any, expected: str) -> Any:
    if not isinstance(data, _NUMPY_TYPES):
        try:
            data = memoryview(data)
        except TypeError:
            raise wrong_type(expected, data) from None
    check_plain(data)
    return data


def as_array(data: HostData) -> NDArray[Any]:
    """An array over the same bytes."""
    if type(data) is np.ndarray and not data.dtype.hasobject:
        return data
    return np.asarray(_checked(data, "a NumPy array or a buffer (from_dlpack takes other arrays)"))


def value_bytes(value: HostData) -> bytes:
    """The bytes of a scalar or a struct, such as a fill's pattern or a kernel's argument."""
    if isinstance(value, np.number):
        return value.tobytes()
    return bytes(_checked(value, "a value with a size, such as np.int32(1) or np.float32(1)").tobytes())
