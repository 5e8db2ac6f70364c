"""The files that are half written just now. It imports nothing heavy, for the signal handlers."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

_open: set[Path] = set()


@contextlib.contextmanager
def removed_afterwards(path: Path) -> Iterator[None]:
    _open.add(path)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):  # The write's own error is the one to tell.
            path.unlink()
        _open.discard(path)


def remove_all() -> None:
    """For a process that leaves without unwinding."""
    for path in list(_open):
        with contextlib.suppress(OSError):
            path.unlink()
