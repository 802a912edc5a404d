"""Whole arrays to and from other libraries."""

from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from . import _core, _dlpack
from ._backend import Backend, BackendLike, get_backend
from ._buffers import HostData, as_array
from ._constants import Access, Framework
from ._dtypes import from_numpy
from ._errors import Error, Status
from ._memory import write_dense_copy
from ._stream import Stream, stream_handle
from ._tensor import Tensor


def upload(data: HostData, backend: BackendLike = Framework.AUTO, stream: Stream | None = None) -> Tensor:
    """Copies any buffer or NumPy array to a new tensor on `backend`."""
    array = as_array(data)
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    queue = stream_handle(stream)
    tensor = Tensor._own(_core.tensor_new(from_numpy(array.dtype), array.shape), get_backend(backend), False)
    loan = tensor._lend(tensor.backend, Access.DISCARD)
    if not _core.mem_write(loan, 0, array, queue):
        write_dense_copy(loan, 0, array, queue)
    return tensor


def download(source: _dlpack.SupportsDLPack, *, pinned: bool = False) -> NDArray[Any]:
    """Copies a tensor of Coaster, PyTorch, CuPy or JAX to a new NumPy array, as Tensor.numpy does."""
    tensor = source if isinstance(source, Tensor) else _import(source, is_brief=True)
    return tensor.numpy(pinned=pinned)


def from_dlpack(
    source: _dlpack.SupportsDLPack,
    /,
    *,
    device: BackendLike | None = None,
    copy: bool | None = None,
    stream: Stream | None = None,
) -> Tensor:
    """A tensor over another library's array, by the rules of the array API.

    It is a copy if `copy` is true, if `device` is not the array's, or if a host array has gaps. `stream`
    promises that the producer works with the array on that stream alone.
    """
    wanted = None if device is None else get_backend(device)
    if isinstance(source, Tensor):
        tensor = source.on(wanted if wanted and wanted.device == source.backend.device else source.backend)
    else:
        tensor = _import(source, wanted, stream, may_copy=copy is not False, is_brief=bool(copy))
    moves = wanted is not None and wanted is not tensor.backend
    if moves and copy is False:
        raise BufferError(f"the array is on {tensor.backend!r}, so {wanted!r} needs a copy")
    return tensor.copy(wanted) if copy or moves else tensor


def _import(
    source: _dlpack.SupportsDLPack,
    wanted: Backend | None = None,
    stream: Stream | None = None,
    *,
    may_copy: bool = True,
    is_brief: bool,
) -> Tensor:
    if not hasattr(source, "__dlpack_device__"):
        raise TypeError(f"{type(source).__name__} has no __dlpack__ and __dlpack_device__")
    backend = _dlpack.backend_for(source.__dlpack_device__(), wanted)
    moves = wanted is not None and wanted is not backend
    try:
        handle, readonly = _dlpack.import_tensor(source, backend, stream, is_brief or moves)
    except Error as error:
        if error.status is not Status.UNSUPPORTED:
            raise
        if not may_copy or backend.framework is not Framework.NATIVE:
            raise BufferError(error.message) from error
        return upload(np.from_dlpack(cast(Any, source)), wanted or backend)
    tensor = Tensor._own(handle, backend, readonly)
    tensor._home = backend
    return tensor
