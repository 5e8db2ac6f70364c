"""Notices a dead process of a cluster while this one waits in a collective that never fails.

JAX would notice after 100 seconds, and abort with a stack trace. The beats go through the store
of JAX's coordinator, so they open no port.
"""

import contextlib
import os
import threading
import time
from collections import Counter
from typing import Any

_FOLDER = "cil_jax/heartbeat"
_LEFT = "left"
_BEAT_SECONDS = 2
_MOST_MISSED = 25  # Counted in this process's own beats, so that a paused machine accuses nobody.


class Heartbeat:
    def __init__(self, store: Any, process: int) -> None:
        self._store = store
        self._key = f"{_FOLDER}/{process}"
        self._beats = 0
        self._last_heard: dict[str, str] = {}
        self._missed: Counter[str] = Counter()
        self._lock = threading.Lock()
        self._has_left = False

    def beat(self) -> list[str]:
        """Says that this process lives, and returns those that have been silent for too long."""
        with self._lock:
            if self._has_left:
                return []
            self._beats += 1
            self._store.key_value_set(self._key, str(self._beats), allow_overwrite=True)
            heard = dict(self._store.key_value_dir_get(_FOLDER))
        for key, value in heard.items():
            silent = value != _LEFT and value == self._last_heard.get(key)
            self._missed[key] = self._missed[key] + 1 if silent else 0
        self._last_heard = heard
        return [key.rpartition("/")[2] for key in heard if self._missed[key] >= _MOST_MISSED]

    def leave(self) -> None:
        """After its work is done, since the first process goes on to write the results."""
        with self._lock, contextlib.suppress(RuntimeError):
            self._has_left = True
            self._store.key_value_set(self._key, _LEFT, allow_overwrite=True)


_running: list[Heartbeat] = []


def _watch(heartbeat: Heartbeat) -> None:
    with contextlib.suppress(RuntimeError):  # The coordinator has gone, and JAX says so itself.
        while not (silent := heartbeat.beat()):
            time.sleep(_BEAT_SECONDS)
        message = (
            f"cil-jax: Another process of this run died, or can't be reached: number {silent[0]} "
            "is silent. The last good checkpoint stands: see that process's log, and run the same "
            "command again.\n"
        )
        with contextlib.suppress(OSError):
            os.write(2, message.encode())
        os._exit(1)  # The main thread can't be woken.


def start() -> None:
    """Call it once this process has joined its cluster."""
    import jax
    from orbax.checkpoint import multihost

    heartbeat = Heartbeat(multihost.get_jax_distributed_client(), jax.process_index())
    _running.append(heartbeat)
    threading.Thread(target=_watch, args=[heartbeat], daemon=True).start()


def leave() -> None:
    for heartbeat in _running:
        heartbeat.leave()
