"""The base of the objects whose end a program may need to choose."""

from typing import Self

from . import _core


class Closable:
    _handle: _core.Handle | None = None

    def close(self) -> None:
        """Gives this object up. What it owns is freed once no array, export or running call uses it."""
        self._handle = None

    @property
    def closed(self) -> bool:
        return self._handle is None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
