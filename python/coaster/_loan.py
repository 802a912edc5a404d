"""Loans of a tensor's bytes."""

from contextlib import ExitStack
from typing import Any
from weakref import WeakSet, WeakValueDictionary

from numpy.typing import DTypeLike, NDArray

from . import _core
from ._constants import Access
from ._dtypes import DType
from ._memory import Memory, Shape


class Loan(Memory):
    """A tensor's bytes on one backend, until it is closed or dropped. Its views end with it."""

    dtype: DType
    shape: tuple[int, ...]
    _views: "WeakSet[_LoanView] | None" = None

    def view(self, offset: int = 0, size: int | None = None) -> Memory:
        view = _LoanView._own(
            _core.mem_view(self._handle, offset, self._size_from(offset, size)), self.backend
        )
        view._loan, view._offset = self, offset
        vars(self).setdefault("_views", WeakSet()).add(view)
        return view

    def array(self, dtype: DType | DTypeLike | None = None, shape: Shape | None = None) -> NDArray[Any]:
        """The bytes in place as a NumPy array, by default with the tensor's type and shape."""
        if dtype is not None:
            return super().array(dtype, shape)
        return super().array(self.dtype, self.shape if shape is None else shape)

    def close(self) -> None:
        """Ends the loan, unless an array over it is left. Raises if an import cannot be written back."""
        try:
            if self._views:
                self._close_views()
        finally:
            Memory.close(self)

    def _close_views(self) -> None:
        for view in list(self._views or ()):
            view.close()


class _LoanView(Memory):
    """Its arrays and views belong to the loan itself, so that closing the loan finds them all."""

    _loan: Loan
    _offset: int

    def view(self, offset: int = 0, size: int | None = None) -> Memory:
        with super().view(offset, size) as checked:
            return self._loan.view(self._offset + offset, checked.size)

    def buffer(self) -> memoryview:
        end = self._offset + self.size
        return self._loan.buffer()[self._offset : end]


class WriteBackLoan(Loan):
    """A writable host copy of an import. The producer gets the bytes at `close`, even if arrays are left."""

    _tensor: _core.Handle
    _arrays: WeakValueDictionary[int, NDArray[Any]]

    def array(self, dtype: DType | DTypeLike | None = None, shape: Shape | None = None) -> NDArray[Any]:
        array = super().array(dtype, shape)
        self._arrays[id(array)] = array
        return array

    def close(self) -> None:
        handle, self._handle = self._handle, None
        if handle is None:
            return
        with ExitStack() as steps:
            steps.callback(_core.close, self._tensor)
            steps.callback(_core.close, handle)
            self._close_views()
            if _core.has_arrays(handle):
                # A loan that only reads keeps the arrays' memory, and has nothing to write back later.
                reader = _core.tensor_acquire(self._tensor, self.backend._handle, Access.READ)
                for array in self._arrays.values():
                    array.flags.writeable = False
                _core.replace(handle, reader)
