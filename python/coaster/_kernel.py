"""Programs, kernels and their arguments."""

import ctypes
from functools import cache
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from . import _core
from ._backend import BackendLike, get_backend
from ._constants import Access, Framework, Language
from ._dtypes import DType, from_numpy
from ._errors import Error, Status, wrong_type
from ._memory import HostData, Memory, Shape, to_shape, value_bytes
from ._stream import Stream, finish_for_arrays, stream_handle
from ._tensor import Loan, Tensor


class Read(NamedTuple):
    """An argument that the kernel only reads."""

    data: Memory | Tensor


class Discard(NamedTuple):
    """An argument that the kernel overwrites entirely, without reading it."""

    data: Memory | Tensor


class Local(NamedTuple):
    """Bytes of local (shared) memory."""

    size: int


Argument: TypeAlias = Memory | Tensor | Read | Discard | Local | HostData

# What the extension takes: the argument, its access and its DType.
_Lowered: TypeAlias = tuple[_core.Handle | bytes | int | None, int, int]
_UNTYPED = 0

# A queued launch may outlive its Kernel, so the objects that own native code are never dropped.
_native_functions: dict[int, object] = {}


class Program:
    """Code built for one backend: by default OpenCL C, or on CUDA, CUDA C if str and a binary if bytes."""

    def __init__(
        self,
        code: str | bytes,
        backend: BackendLike = Framework.AUTO,
        *,
        language: Language | str | None = None,
        options: str = "",
    ) -> None:
        self.backend = get_backend(backend)
        if language is None and self.backend.framework is Framework.CUDA:
            language = Language.CUDA_C if isinstance(code, str) else Language.CUDA_BINARY
        language = Language.OPENCL_C if language is None else Language.of(language)
        self._handle = _core.program_new(self.backend._handle, language, code, options)

    def kernel(self, name: str) -> "Kernel":
        return Kernel(self, name)


class Kernel:
    def __init__(self, program: Program, name: str) -> None:
        self.backend = program.backend
        self._handle = _core.kernel_new(program._handle, name)

    @classmethod
    def from_function(cls, function: Any, backend: BackendLike = Framework.NATIVE) -> Self:
        """A kernel for the CPU's cores, from a co_native_fn as a ctypes function or an address."""
        if not isinstance(function, int | ctypes._CFuncPtr):  # type: ignore[attr-defined]
            raise wrong_type("a ctypes function or an address", function)
        address = ctypes.cast(function, ctypes.c_void_p).value or 0
        kernel = object.__new__(cls)
        kernel.backend = get_backend(backend)
        kernel._handle = _core.kernel_from_function(kernel.backend._handle, address)
        _native_functions[id(function)] = function
        return kernel

    def launch(
        self, grid: Shape, *arguments: Argument, local: Shape = (), stream: Stream | None = None
    ) -> None:
        """Runs `grid` items (threads, not blocks). Values are NumPy or ctypes scalars, or bytes.

        A tensor, loan or scalar that the kernel would read as another type is an error. Bytes and plain
        memory, such as `loan.view()`, are not checked.
        """
        items = _three_axes(grid)
        if 0 in to_shape(grid):
            # To the library, 0 on a later axis means unused; in a shape, it means no items.
            items = (0, 0, 0)
        lowered = [_lower(argument) for argument in arguments]
        _core.launch(self._handle, items, _three_axes(local), lowered, stream_handle(stream))
        finish_for_arrays(stream, *(item[0] for item in lowered))


def _three_axes(shape: Shape) -> tuple[int, ...]:
    axes = to_shape(shape)
    if len(axes) > 3:
        raise Error(Status.INVALID_ARGUMENT, f"a grid has at most 3 axes, not {len(axes)}")
    return axes + (0,) * (3 - len(axes))


def _lower(argument: Argument) -> _Lowered:
    if isinstance(argument, Read):
        return _with_access(argument.data, Access.READ)
    if isinstance(argument, Discard):
        return _with_access(argument.data, Access.DISCARD)
    if isinstance(argument, Memory | Tensor):
        return _with_access(argument, Access.READ if argument.readonly else Access.READ_WRITE)
    if isinstance(argument, Local):
        return int(argument.size), Access.READ_WRITE, _UNTYPED
    if isinstance(argument, int | float) and not isinstance(argument, np.generic):
        raise TypeError(f"{argument!r} has no size in C: pass a value such as np.int32(1) or np.float32(1)")
    if isinstance(argument, np.ndarray) and argument.ndim > 0:
        raise TypeError("pass an array as coaster.from_dlpack(array), or by value as array.tobytes()")
    return value_bytes(argument), Access.READ_WRITE, _dtype_of_value(argument)


def _dtype_of_value(value: HostData) -> int:
    if isinstance(value, np.generic | np.ndarray):
        return _dtype_code(value.dtype)
    if isinstance(value, ctypes._SimpleCData | ctypes.Array):
        return _dtype_code_of_ctype(type(value))
    return _UNTYPED


@cache
def _dtype_code(dtype: np.dtype[Any]) -> int:
    return from_numpy(dtype) if dtype.name.upper() in DType.__members__ else _UNTYPED


@cache
def _dtype_code_of_ctype(ctype: Any) -> int:
    """An array stands for a vector, and has the type of its elements."""
    while issubclass(ctype, ctypes.Array):
        ctype = ctype._type_
    is_number = issubclass(ctype, ctypes._SimpleCData) and ctype._type_ in "?bBhHiIlLqQfdFD"
    return _dtype_code(np.dtype(ctype)) if is_number else _UNTYPED


def _with_access(data: Memory | Tensor, access: Access) -> _Lowered:
    if isinstance(data, Tensor):
        return data._handle, data._access_or(access), _UNTYPED
    if not isinstance(data, Memory):
        raise wrong_type("a coaster.Memory or Tensor (from_dlpack makes one of an array)", data)
    # The library knows a tensor's type, but takes a loan for plain memory.
    return data._handle, access, data.dtype if isinstance(data, Loan) else _UNTYPED
