"""The bases of the objects that own a handle."""

from typing import NoReturn, Self

from . import _core


class Unique:
    """Python's default copy would share the handle, and a pickle would mean nothing in another process."""

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"a coaster.{type(self).__name__} cannot be pickled, or copied this way")


class Closable(Unique):
    _handle: _core.Handle | None = None

    def close(self) -> None:
        """Frees what this object owns, unless an array or an export still uses it."""
        handle, self._handle = self._handle, None
        if handle is not None:
            _core.close(handle)

    @property
    def closed(self) -> bool:
        return self._handle is None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
