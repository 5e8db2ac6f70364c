"""Shows a run's progress, and writes its TensorBoard scalars and profiler trace."""

import contextlib
import logging
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
from etils import epath
from tqdm import tqdm

from cil_jax._storage import fileio

Report = Callable[[int, float, Mapping[str, float]], None]  # Steps done, seconds waited, scalars.
_LINE_SECONDS = 30
_TRACE_SECONDS = 5
_log = logging.getLogger(__name__)


class Monitor:
    """Without a folder it stays silent, as every process but the first does."""

    def __init__(self, folder: epath.Path | None, traced_stage: str = "") -> None:
        self._folder = folder
        self._traced_stage = traced_stage
        self._writer: Any = None
        self._scratch = tempfile.TemporaryDirectory()
        self.input_wait = 0.0  # Seconds, in the latest stage.

    def scalars(self, values: Mapping[str, float | None], step: int) -> None:
        if self._folder is None:
            return
        if self._writer is None:
            from tensorboardX import SummaryWriter

            # An object store can't append, so events gather locally and `flush` copies them.
            remote = fileio.is_remote(self._folder)
            place = self._scratch.name if remote else str(self._folder / "tensorboard")
            self._writer = SummaryWriter(place, filename_suffix=f".{time.time_ns()}")
        for name, value in values.items():
            if value is not None:
                self._writer.add_scalar(name.replace(" ", "_"), value, step)

    def flush(self) -> None:
        if self._writer is None or self._folder is None:
            return
        self._writer.flush()
        for name in os.listdir(self._scratch.name):
            fileio.make_folder(self._folder / "tensorboard")
            events = epath.Path(self._scratch.name, name).read_bytes()
            fileio.write_whole(self._folder / "tensorboard" / name, events)

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
            self.flush()
        self._scratch.cleanup()

    @contextlib.contextmanager
    def stage(self, label: str, first: int, total: int, batch: int) -> Iterator[Report]:
        shown = self._folder is not None
        on_terminal = sys.stderr.isatty()
        began = line_at = time.monotonic()
        self.input_wait = 0.0
        summary = ""
        trace_until = None if shown and self._traced_stage == label else 0.0
        warm: list[float] = []  # Time and step after the first window, which compiles.

        def report(done: int, waited: float, values: Mapping[str, float]) -> None:
            nonlocal line_at, summary, trace_until
            now = time.monotonic()
            self.input_wait += waited
            since, start = warm or (began, first)
            pace = (now - since) / (done - start)
            share = self.input_wait / (now - began)
            warm[:] = warm or (now, done)
            loss = f"loss {values['loss']:.3f}, " if "loss" in values else ""
            summary = f"{loss}{batch / pace:,.0f} images/s, input wait {share:.0%}"
            measured = {**values, "images_per_second": batch / pace, "input_wait": share}
            self.scalars({f"{label}/{name}": value for name, value in measured.items()}, done)
            bar.set_postfix_str(summary, refresh=False)
            bar.update(done - bar.n)
            if shown and not on_terminal and now - line_at >= _LINE_SECONDS:
                left = tqdm.format_interval(pace * (total - done))
                line_at = now
                _log.info("%s: step %d of %d, %s, %s left", label, done, total, summary, left)
            if trace_until is None:
                jax.profiler.start_trace(f"{self._folder}/tensorboard", create_perfetto_trace=True)
                trace_until = now + _TRACE_SECONDS
            elif 0 < trace_until < now:
                jax.profiler.stop_trace()
                trace_until = 0.0

        layout = "{desc} {percentage:3.0f}%|{bar}| {remaining} left{postfix}"
        hidden = not (shown and on_terminal)
        bar = tqdm(None, label, total, False, initial=first, bar_format=layout, disable=hidden)
        try:
            yield report
        finally:
            bar.close()
            if trace_until:
                jax.profiler.stop_trace()
        if shown:
            _log.info(
                "%s: %d steps in %.1f s, %s",
                label,
                total - first,
                time.monotonic() - began,
                summary,
            )
