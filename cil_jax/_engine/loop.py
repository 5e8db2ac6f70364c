"""The only batch loop: it feeds a job, reports on it, and saves it when asked or due."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from ml_collections import ConfigDict

from cil_jax._data import feeds
from cil_jax._data.examples import Source
from cil_jax._devices import sharding
from cil_jax._engine.jobs import ExtractJob, Job
from cil_jax._engine.monitor import Monitor
from cil_jax._errors import Preempted

# The host waits for the devices about this often. In between it only dispatches.
_WINDOW_SECONDS = 1.0
_LONGEST_WINDOW = 500
Save = Callable[[dict[str, Any] | None], None]  # Commits the run, with a job's progress if any.


class Loop:
    def __init__(self, config: ConfigDict, mesh: Mesh, monitor: Monitor, save: Save) -> None:
        self._options, self._mesh, self._monitor, self._save = config.run, mesh, monitor, save
        self._signalled, self._saved_at = False, time.monotonic()

    @contextlib.contextmanager
    def catching_sigterm(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        previous = signal.signal(signal.SIGTERM, lambda *_: setattr(self, "_signalled", True))
        try:
            yield
        finally:
            signal.signal(signal.SIGTERM, previous or signal.SIG_DFL)

    def checkpoint(self, progress: Callable[[], Any] = lambda: None, force: bool = False) -> None:
        """Saves if any process finds it due, and stops if any was told to. All must call it."""
        due = force or time.monotonic() - self._saved_at >= self._options.checkpoint_seconds
        due, stop = map(any, sharding.from_each_process(np.array([due, self._signalled])).T)
        if due or stop:
            self._save(progress())
            self._saved_at = time.monotonic()
        if stop:
            raise Preempted("Stopped by SIGTERM, and saved. Run the same command to resume.")

    def run(self, job: Job, progress: dict[str, Any] | None = None) -> Any:
        """Runs a job, from `progress` if it was interrupted, and returns its raw result."""
        job.start(progress and progress["snapshot"])
        step = int(progress["step"]) if progress else 0
        step = job.first_step() if isinstance(job, ExtractJob) else step
        total, every, window = len(job.plan), self._options.checkpoint_steps, 1
        readers = self._options.threads, self._options.workers
        with (
            feeds.device_batches(job.feed, range(step, total), self._mesh, *readers) as batches,
            self._monitor.stage(job.label, step, total, job.plan.width) as report,
        ):
            while step < total:
                stop = min(step + window, total, (step // every + 1) * every if every else total)
                began = time.monotonic()
                pending, broken, waited = self._dispatch(job, batches, range(step, stop))
                report(stop, waited, job.collect(step, pending))
                pace = (time.monotonic() - began) / (stop - step)
                wanted = np.clip(
                    _WINDOW_SECONDS / max(pace, 1e-6), 1, min(4 * window, _LONGEST_WINDOW)
                )
                window, any_broken = sharding.from_each_process(
                    np.array([wanted, len(broken)], np.int32)
                ).max(0)
                if any_broken and job.feed.source:
                    _share_broken(job.feed.source, broken, any_broken)
                step = int(stop)
                if step < total:
                    self.checkpoint(
                        lambda step=step: {"step": step, "snapshot": job.snapshot()},  # type: ignore[misc]
                        force=bool(every) and step % every == 0,
                    )
        return job.result()

    @staticmethod
    def _dispatch(
        job: Job, batches: Iterator[Any], steps: range
    ) -> tuple[list[Any], list[Any], float]:
        pending: list[Any] = []
        broken, waited = [], 0.0
        for step in steps:
            asked = time.monotonic()
            batch, newly_broken = next(batches)
            # Time spent here costs nothing while the devices still have the last step to do.
            if not pending or jax.tree.leaves(pending[-1])[0].is_ready():
                waited += time.monotonic() - asked
            broken += newly_broken
            pending.append(job.advance(step, batch))
        return pending, broken, waited


def _share_broken(source: Source, broken: list[tuple[int, str]], most: int) -> None:
    """Tells every process of the broken files, so that all stop at the same step if they must."""
    reasons, rows = dict(broken), np.full(most, -1, np.int32)
    rows[: len(reasons)] = list(reasons)
    for process, found in enumerate(sharding.from_each_process(rows)):
        for row in found[found >= 0].tolist():
            source.report_broken(row, reasons.get(row, f"process {process} could not decode it"))
