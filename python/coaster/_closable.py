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
        if handle := self._take_handle():
            _core.close(handle)

    def _take_handle(self) -> _core.Handle | None:
        """Gives the handle to one caller, however many threads ask."""
        handle: _core.Handle | None = vars(self).pop("_handle", None)
        return handle

    @property
    def closed(self) -> bool:
        return self._handle is None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
