"""Element types, and their NumPy counterparts."""

from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ._constants import Named
from ._errors import Error, Status


class DType(Named):
    UINT8 = 0x41
    UINT16 = 0x42
    UINT32 = 0x43
    UINT64 = 0x44
    INT8 = 0x45
    INT16 = 0x46
    INT32 = 0x47
    INT64 = 0x48
    FLOAT16 = 0x49
    BFLOAT16 = 0x4A
    FLOAT32 = 0x4B
    FLOAT64 = 0x4C
    COMPLEX64 = 0x4D
    COMPLEX128 = 0x4E
    BOOL = 0x4F
    FLOAT8_E4M3FN = 0x50
    FLOAT8_E5M2 = 0x51


# Calling an enum costs as much as a small transfer.
DTYPES_BY_VALUE = {dtype.value: dtype for dtype in DType}


def to_dtype(dtype: DType | DTypeLike) -> DType:
    if isinstance(dtype, DType) or (isinstance(dtype, str) and dtype.upper() in DType.__members__):
        return DType.of(dtype)
    return from_numpy(np.dtype(dtype))


@cache
def from_numpy(dtype: np.dtype[Any]) -> DType:
    if not dtype.isnative:
        raise Error(Status.INVALID_ARGUMENT, f"{dtype} is not in this machine's byte order")
    return DType.of(dtype.name)


@cache
def to_numpy(dtype: DType) -> np.dtype[Any]:
    if dtype in (DType.BFLOAT16, DType.FLOAT8_E4M3FN, DType.FLOAT8_E5M2):
        try:
            import_module("ml_dtypes")
        except ImportError as error:
            raise Error(Status.UNSUPPORTED, f"NumPy needs the ml_dtypes package for {dtype}") from error
    return np.dtype(str(dtype))
