"""Shows a run's progress, and writes its TensorBoard scalars and profiler trace."""

import contextlib
import logging
import sys
import time
from collections.abc import Callable, Iterator, Mapping

import jax
from etils import epath
from tqdm import tqdm

from cil_jax._engine.tensorboard import TensorBoard

Report = Callable[[int, float, Mapping[str, float]], None]  # Steps done, seconds waited, scalars.
_LINE_SECONDS = 30
_TRACE_SECONDS = 5
_log = logging.getLogger(__name__)


class Monitor:
    """Without a folder it stays silent, as every process but the first does."""

    def __init__(self, folder: epath.Path | None, traced_stage: str = "") -> None:
        self._folder = folder
        self._traced_stage = traced_stage
        self._board = TensorBoard(folder) if folder else None
        self.input_wait = 0.0  # Seconds, in the latest stage.

    def scalars(self, values: Mapping[str, float | None], step: int) -> None:
        for name, value in values.items():
            if self._board and value is not None:
                self._board.scalar(name, value, step)

    def flush(self) -> None:
        if self._board:
            self._board.flush()

    def close(self) -> None:
        if self._board:
            with contextlib.suppress(OSError):  # The run's own error, or its end, comes first.
                self._board.close()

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
            if values:  # A pass that learns nothing isn't worth loading TensorBoard's writer for.
                self.scalars({f"{label}/{name}": value for name, value in measured.items()}, done)
            bar.set_postfix_str(summary, refresh=False)
            bar.update(done - bar.n)
            if shown and not on_terminal and now - line_at >= _LINE_SECONDS:
                left = tqdm.format_interval(pace * (total - done))
                line_at = now
                _log.info("%s: step %d of %d, %s, %s left", label, done, total, summary, left)
            if trace_until is None:
                assert self._board
                self._board.start_trace()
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
            _log.debug(
                "%s: %d steps in %.1f s, %s",
                label,
                total - first,
                time.monotonic() - began,
                summary,
            )
