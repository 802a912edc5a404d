"""The constants of coaster.h. Wherever one is expected, its name will do, in any letter case."""

from enum import IntEnum
from typing import Self

from ._errors import Error, Status

MEM_PINNED = 0x100
MEM_UNINITIALIZED = 0x200
MEM_READ_ONLY = 0x400


class Named(IntEnum):
    @classmethod
    def of(cls, value: int | str) -> Self:
        """The member with this name or value."""
        if isinstance(value, cls):
            return value
        try:
            return cls[value.upper()] if isinstance(value, str) else cls(value)
        except (KeyError, ValueError):
            names = ", ".join(map(str, cls))
            raise Error(Status.INVALID_ARGUMENT, f"{cls.__name__} {value!r} is not one of {names}") from None

    def __str__(self) -> str:
        return self.name.lower()

    def __format__(self, spec: str) -> str:
        return format(str(self), spec)


class Framework(Named):
    AUTO = 0
    NATIVE = 1
    OPENCL = 2
    CUDA = 3


class DeviceType(Named):
    ANY = 0
    CPU = 0x11
    GPU = 0x12
    ACCELERATOR = 0x13
    OTHER = 0x14


class Access(Named):
    """What a loan or a kernel does with the bytes. After DISCARD, it must overwrite them all."""

    READ_WRITE = 0
    READ = 0x21
    DISCARD = 0x22


class Advice(Named):
    """EXCLUSIVE promises that an import's producer leaves the bytes alone until the tensor is freed.

    KEEP has the bytes evicted only when nothing else is left.
    """

    EXCLUSIVE = 1
    KEEP = 2


class Language(Named):
    OPENCL_C = 0x31
    CUDA_C = 0x32
    CUDA_BINARY = 0x33
