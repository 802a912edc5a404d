"""Memory, transfers and tensors on the CPU, OpenCL and CUDA."""

import atexit
import os

from . import _core
from ._backend import Backend, BackendLike, Device, Stats, devices, get_backend
from ._constants import Access, Advice, DeviceType, Framework, Language
from ._dtypes import DType
from ._errors import Error, Status
from ._exchange import download, from_dlpack, upload
from ._kernel import Discard, Kernel, Local, Program, Read
from ._loan import Loan
from ._memory import Memory, Region, read_batch, write_batch
from ._stream import Event, Stream
from ._tensor import Tensor
from ._threads import set_threads

__version__ = _core.VERSION

__all__ = [
    "Access",
    "Advice",
    "Backend",
    "BackendLike",
    "DType",
    "Device",
    "DeviceType",
    "Discard",
    "Error",
    "Event",
    "Framework",
    "Kernel",
    "Language",
    "Loan",
    "Local",
    "Memory",
    "Program",
    "Read",
    "Region",
    "Stats",
    "Status",
    "Stream",
    "Tensor",
    "devices",
    "download",
    "from_dlpack",
    "get_backend",
    "read_batch",
    "set_threads",
    "upload",
    "write_batch",
]

atexit.register(_core.before_exit)
os.register_at_fork(after_in_child=_core.after_fork)
