"""Tensors."""

import math
import operator
from typing import Any, Self
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import DTypeLike, NDArray

from . import _core, _dlpack
from ._backend import Backend, BackendLike, get_backend
from ._closable import Closable
from ._constants import Access, Advice, Framework
from ._dtypes import DTYPES_BY_VALUE, DType, to_dtype, to_numpy
from ._errors import Error, Status, wrong_type
from ._loan import Loan as Loan
from ._loan import WriteBackLoan
from ._memory import Memory, Shape, to_shape
from ._stream import Stream

# From this size malloc may map fresh pages for each array, and their faults cost more than the transfer.
_POOLED_ARRAY_BYTES = 128 << 10


class Tensor(Closable):
    """A dense array, zero at first, that is copied to whichever backend asks for it.

    `backend` is where DLPack consumers get it, and the default of the methods that take one.
    """

    # For an import, the backend whose memory the producer's is.
    _home: Backend | None = None

    def __init__(
        self, shape: Shape, dtype: DType | DTypeLike = DType.FLOAT32, backend: BackendLike = Framework.NATIVE
    ) -> None:
        self._set(_core.tensor_new(to_dtype(dtype), to_shape(shape)), get_backend(backend), readonly=False)

    def _set(self, handle: _core.Handle | None, backend: Backend, readonly: bool) -> None:
        dtype, self.shape, self.nbytes = _core.tensor_info(handle)
        self.dtype = DTYPES_BY_VALUE[dtype]
        self.backend = backend
        self.readonly = readonly
        self._handle = handle

    @classmethod
    def _own(cls, handle: _core.Handle | None, backend: Backend, readonly: bool) -> Self:
        tensor = object.__new__(cls)
        tensor._set(handle, backend, readonly)
        return tensor

    def _part(self, handle: _core.Handle) -> Self:
        part = self._own(handle, self.backend, self.readonly)
        part._home = self._home
        return part

    def _backend_or(self, backend: BackendLike | None) -> Backend:
        return self.backend if backend is None else get_backend(backend)

    def _access_or(self, access: Access | str | None) -> Access:
        if access is None:
            return Access.READ if self.readonly else Access.READ_WRITE
        access = Access.of(access)
        if self.readonly and access is not Access.READ:
            raise Error(Status.READ_ONLY, f"the tensor is read-only, so its access cannot be {access}")
        return access

    def on(self, backend: BackendLike, *, readonly: bool = False) -> Self:
        """The same tensor with another default backend. Nothing moves until it is used there."""
        same = self._part(_core.tensor_reshape(self._handle, self.shape))
        same.backend, same.readonly = get_backend(backend), self.readonly or readonly
        return same

    def reshape(self, shape: Shape) -> Self:
        """The same tensor with another shape. One extent may be -1."""
        shape = to_shape(shape)
        if shape.count(-1) == 1 and (known := -math.prod(shape)) > 0:
            shape = tuple(math.prod(self.shape) // known if extent == -1 else extent for extent in shape)
        return self._part(_core.tensor_reshape(self._handle, shape))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a tensor of rank 0 has no first axis")
        return self.shape[0]

    def _row(self, index: int) -> int:
        if isinstance(index, bool | np.bool_) or not hasattr(index, "__index__"):
            raise wrong_type("an integer or a slice, for the first axis alone", index)
        row, rows = operator.index(index), len(self)
        if not -rows <= row < rows:
            raise IndexError(f"index {row} is outside the first axis of shape {self.shape}")
        return row % rows

    def __getitem__(self, index: int | slice) -> Self:
        """Part of the first axis. It shares this tensor's state, and moves only its own bytes."""
        if not isinstance(index, slice):
            row = self._row(index)
            return self[row : row + 1].reshape(self.shape[1:])
        begin, end, step = index.indices(len(self))
        if step != 1:
            raise Error(Status.UNSUPPORTED, f"a slice of a tensor has step 1, not {step}")
        return self._part(_core.tensor_slice(self._handle, begin, max(begin, end)))

    def acquire(self, backend: BackendLike | None = None, access: Access | str | None = None) -> Loan:
        """Lends the up-to-date bytes on `backend`, by default with all the access that the tensor allows."""
        backend, access = self._backend_or(backend), self._access_or(access)
        handle = self._lend(backend, access)
        loan: Loan
        if access is not Access.READ and self._is_host_copy(backend):
            loan = WriteBackLoan._own(handle, backend)
            loan._tensor, loan._arrays = _core.tensor_reshape(self._handle, self.shape), WeakValueDictionary()
        else:
            loan = Loan._own(handle, backend)
        loan.dtype, loan.shape = self.dtype, self.shape
        return loan

    def _lend(self, backend: Backend, access: Access) -> _core.Handle:
        """A loan without the cost of a Loan object."""
        return _core.tensor_acquire(self._handle, backend._handle, access)

    def _is_host_copy(self, backend: Backend) -> bool:
        return self._home not in (None, backend) and backend.framework is Framework.NATIVE

    def prefetch(self, backend: BackendLike | None = None) -> None:
        """Starts copying the tensor to `backend`."""
        _core.tensor_prefetch(self._handle, self._backend_or(backend)._handle)

    def evict(self, backend: BackendLike | None = None) -> None:
        """Starts moving the tensor off `backend`."""
        _core.tensor_evict(self._handle, self._backend_or(backend)._handle)

    def advise(self, advice: Advice | str) -> None:
        """With "exclusive", an import is cached like any other tensor, and written back when it is freed.

        With "keep", the tensor is evicted only when nothing else is left.
        """
        _core.tensor_advise(self._handle, Advice.of(advice))

    def copy(self, backend: BackendLike | None = None) -> "Tensor":
        """An independent, writable tensor on `backend`."""
        copy = Tensor(self.shape, self.dtype, self._backend_or(backend))
        with self.acquire(access=Access.READ) as source, copy.acquire(access=Access.DISCARD) as target:
            target.copy_from(source)
        return copy

    def __copy__(self) -> "Tensor":
        return self.copy()

    def __deepcopy__(self, memo: object) -> "Tensor":
        return self.copy()

    def numpy(self, *, pinned: bool = False) -> NDArray[Any]:
        """A copy as a new array. A large one takes its memory from a pool, and returns it when it dies."""
        dtype = to_numpy(self.dtype)
        if pinned or self.nbytes >= _POOLED_ARRAY_BYTES:
            host = Memory(
                self.nbytes, self.backend if pinned else Framework.NATIVE, pinned=pinned, zeroed=False
            )
            _core.copy(host._handle, 0, self._lend(self.backend, Access.READ), 0, self.nbytes, _core.BLOCKING)
            return host.array(dtype, self.shape)
        array = np.empty(self.shape, dtype)
        _core.mem_read(self._lend(self.backend, Access.READ), 0, array)
        return array

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("this conversion copies; numpy.from_dlpack(tensor.on('native')) does not")
        return np.asarray(self.numpy(), dtype)

    def __dlpack_device__(self) -> tuple[_dlpack.DLDeviceType, int]:
        return _dlpack.name_of(self.backend.device)

    def __dlpack__(
        self,
        *,
        stream: Stream | int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Lends the tensor on its backend until the consumer drops it, by the rules of the array API."""
        backend = self.backend if dl_device is None else _dlpack.backend_for(dl_device, self.backend)
        if dl_device is not None and _dlpack.name_of(backend.device) != tuple(dl_device):
            raise BufferError(f"a tensor cannot be exported on DLPack device {dl_device}")
        if backend is not self.backend and copy is False:
            raise BufferError(f"the tensor is on {self.backend!r}, so DLPack device {dl_device} needs a copy")
        copied = bool(copy) or backend is not self.backend
        tensor = self.copy(backend) if copied else self
        access = tensor._access_or(None)
        return _dlpack.export_capsule(tensor._handle, backend, access, stream, max_version, copied)

    def __repr__(self) -> str:
        return f"<coaster.Tensor {self.dtype} {self.shape} on {self.backend.framework}>"
