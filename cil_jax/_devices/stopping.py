"""The request to stop that SIGTERM makes, for whatever work can honour it."""

import contextlib
import signal
import threading
from collections.abc import Iterator

_asked = False  # No Event: a handler that takes a lock can deadlock with a second signal's.


def asked() -> bool:
    return _asked


def _ask(*_: object) -> None:
    global _asked
    _asked = True


def honoured() -> None:
    """Until then a request stands, so one that comes as a run ends stops a sweep's next."""
    global _asked
    _asked = False


@contextlib.contextmanager
def on_sigterm() -> Iterator[None]:
    """Inside, SIGTERM only asks."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, _ask)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous or signal.SIG_DFL)


@contextlib.contextmanager
def shielded_from(*signals: signal.Signals) -> Iterator[None]:
    """Threads and processes that start inside never get these signals. This process still does.

    A scheduler signals every process of a job at once, and a helper must outlive that until the
    run has saved. The mask is inherited, so it holds before the helper can set any handler.
    """
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)
