"""Writes on another thread, so that the devices don't wait for a disk."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor


class Background:
    """One write at a time, in order. None starts after one has failed, whose error is raised."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "cil_jax saving")
        self._pending: Future[None] | None = None

    def start(self, write: Callable[[], None]) -> None:
        """`write` must read nothing that changes afterwards, and run nothing on the devices."""
        self.wait()
        self._pending = self._thread.submit(write)

    def wait(self) -> None:
        if self._pending:
            self._pending.result()

    def check(self) -> None:
        """Raises a finished write's error, without waiting for one that is under way."""
        if self._pending and self._pending.done():
            self.wait()

    def close(self) -> None:
        """Lets the last write end. Whatever stopped the caller matters more than its error."""
        self._thread.shutdown()
