"""The library's own threads."""

from array import array
from collections.abc import Iterable

from . import _core
from ._errors import Error, Status


def set_threads(count: int = 0, cpus: Iterable[int] = ()) -> None:
    """Sets the most threads that share a copy, the caller's included, and the CPUs of the library's threads.

    0 and no CPUs stand for $COASTER_THREADS and $COASTER_CPUS, or else for what the process was given.
    """
    numbers = list(cpus)
    try:
        packed = array("I", numbers).tobytes()
    except OverflowError:
        raise Error(Status.INVALID_ARGUMENT, f"cpus: {numbers} has a negative or too large number") from None
    _core.set_threads(count, packed)
