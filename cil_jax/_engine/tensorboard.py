"""A run's TensorBoard folder: its scalars and its profiler traces."""

import os
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
from etils import epath

from cil_jax._storage import fileio


class TensorBoard:
    """It writes in the caller's thread, so that a full disk is the caller's error.

    An object store can't append, and JAX can't trace into one. So there, files gather locally and
    `flush` copies them.
    """

    def __init__(self, workdir: epath.Path) -> None:
        self._folder = workdir / "tensorboard"
        self._scratch = tempfile.TemporaryDirectory() if fileio.is_remote(workdir) else None
        self._local = Path(self._scratch.name if self._scratch else self._folder)
        self._events: Any = None
        self._copied: dict[Path, int] = {}  # Sizes.

    def scalar(self, name: str, value: float, step: int) -> None:
        from tensorboardX import event_file_writer, summary
        from tensorboardX.proto.event_pb2 import Event

        if self._events is None:
            self._local.mkdir(exist_ok=True)
            prefix = os.fspath(self._local / "events")
            self._events = event_file_writer.EventsWriter(prefix, f".{time.time_ns()}")
        scalar = summary.scalar(name.replace(" ", "_"), value)
        self._events.write_event(Event(wall_time=time.time(), step=step, summary=scalar))

    def start_trace(self) -> None:
        jax.profiler.start_trace(self._local, create_perfetto_trace=True)

    def flush(self) -> None:
        if self._events is not None:
            self._events.flush()
        for file in filter(Path.is_file, self._local.rglob("*") if self._scratch else ()):
            if self._copied.get(file) != (size := file.stat().st_size):
                fileio.write_whole(self._folder / file.relative_to(self._local), file.read_bytes())
                self._copied[file] = size

    def close(self) -> None:
        self.flush()
        if self._events is not None:
            self._events.close()
        if self._scratch:
            self._scratch.cleanup()
