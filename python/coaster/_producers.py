"""What DLPack does not tell about another library's array. Nothing here imports a library."""

import sys
from enum import Enum, auto
from functools import lru_cache
from typing import Any

import numpy as np

from ._buffers import check_plain
from ._errors import type_name


class Kind(Enum):
    NUMPY = auto()
    TORCH = auto()
    CUPY = auto()
    # Their capsules may be unversioned, and those have no read-only flag.
    IMMUTABLE = auto()
    UNKNOWN = auto()


_KINDS = {
    "numpy": Kind.NUMPY,
    "torch": Kind.TORCH,
    "cupy": Kind.CUPY,
    "jax": Kind.IMMUTABLE,
    "jaxlib": Kind.IMMUTABLE,
    "pyarrow": Kind.IMMUTABLE,
    "tensorflow": Kind.IMMUTABLE,
}


@lru_cache
def kind_of(array_type: type) -> Kind:
    for base in array_type.__mro__:
        if kind := _KINDS.get(base.__module__.partition(".")[0]):
            return kind
    return Kind.UNKNOWN


def check_bytes_are_values(array: Any, kind: Kind) -> None:
    """Refuses the arrays that their own library would export with another meaning."""
    if isinstance(array, np.ndarray):
        check_plain(array)
    elif kind is Kind.TORCH:
        if array.is_neg():
            raise BufferError("the tensor's bytes are its negation: pass tensor.resolve_neg()")
        if type(array).__torch_dispatch__ is not sys.modules["torch"].Tensor.__torch_dispatch__:
            raise BufferError(f"a {type_name(array)} computes its values: pass a plain torch.Tensor")


def current_stream(kind: Kind, ordinal: int) -> int | None:
    """The CUstream on which the library now queues its work on a device, if that can be known."""
    if kind is Kind.TORCH:
        # torch.cuda.current_stream would be a large part of a small download.
        return int(sys.modules["torch"]._C._cuda_getCurrentRawStream(ordinal))
    if kind is Kind.CUPY:
        cuda = sys.modules["cupy"].cuda
        with cuda.Device(ordinal):
            return int(cuda.get_current_stream().ptr)
    return None
