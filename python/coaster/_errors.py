"""The exceptions: one for every failure of the library, and one for arguments of the wrong type."""

from enum import IntEnum


class Status(IntEnum):
    OK = 0
    INVALID_ARGUMENT = 1
    INVALID_HANDLE = 2
    STALE_HANDLE = 3
    OUT_OF_RANGE = 4
    OUT_OF_MEMORY = 5
    UNAVAILABLE = 6
    WRONG_BACKEND = 7
    CONFLICTING_CONFIG = 8
    READ_ONLY = 9
    BUSY = 10
    BUILD = 11
    DEVICE = 12
    IO = 13
    FORKED = 14
    UNSUPPORTED = 15
    INTERNAL = 16


class Error(Exception):
    """A failed call: `status` says what kind, and `message` names the cause."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(status, message)
        self.status = Status(status)
        self.message = message

    def __str__(self) -> str:
        return f"{self.status.name}: {self.message}"


def type_name(value: object) -> str:
    # Other libraries have a Stream, a Tensor and a Device too, so the package is part of the name.
    package, name = type(value).__module__.partition(".")[0], type(value).__name__
    return name if package == "builtins" else f"{package}.{name}"


def wrong_type(expected: str, given: object) -> TypeError:
    return TypeError(f"expected {expected}, not {type_name(given)}")
