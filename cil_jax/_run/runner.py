"""Walks a run through its tasks and stages, from wherever it last saved."""

import contextlib
import copy
import dataclasses
import functools
import logging
import time
from collections.abc import Callable
from typing import cast

import jax
import numpy as np
from etils import epath

from cil_jax._config.defaults import affecting_results, bounds_of
from cil_jax._config.from_pretrained import ModelReader
from cil_jax._config.keys import Flat
from cil_jax._config.schema import options_of
from cil_jax._devices import failures, sharding, stopping
from cil_jax._engine import jobs
from cil_jax._engine.loop import Loop
from cil_jax._engine.method import Method
from cil_jax._engine.monitor import Monitor
from cil_jax._engine.stages import Extract, Stage
from cil_jax._engine.task import Task, Updates
from cil_jax._errors import InputError
from cil_jax._models.interface import Branching
from cil_jax._run import base_reuse, resuming
from cil_jax._run.feature_cache import FeatureCache, FeaturesAsImages, reads_test_views
from cil_jax._run.store import results, run_folder, trust
from cil_jax._run.store.record import BASE_ENTRY, PROGRESS, BaseFit, Json, Record, Timing
from cil_jax._run.task_data import TaskData
from cil_jax._run.task_sequence import TaskSequence
from cil_jax._storage import fileio
from cil_jax._storage.background import Background
from cil_jax._storage.checkpoint import as_entry

Start = Callable[[], tuple[Record, Updates]]  # A new run's record and state.
_TO_SAVE_MEMORY = (
    "The last good checkpoint stands. Add --dry_run to `train` to see which key to lower: those of "
    "`run` and those that end in _bytes may change on resuming, and batch and image sizes may not."
)
_log = logging.getLogger(__name__)


class _Runner(TaskSequence):
    def __init__(
        self, workdir: epath.Path, manifest: run_folder.Manifest, task_data: TaskData
    ) -> None:
        super().__init__(manifest, task_data)
        execution = self.settings.execution
        self._workdir = workdir
        self._writes = jax.process_index() == 0
        self._monitor = Monitor(workdir if self._writes else None, execution.profile)
        self._saving = Background()
        self._loop = Loop(execution, self.mesh, self._monitor, self._save, self._saving)
        self._progress: jobs.Progress | None = None
        self._timing = Timing(seconds=0.0)
        self._timed_at = time.monotonic()
        self._earlier_bounds: Flat = {}  # Those that have changed, until the resumed stage starts.

    def run(self, start: Start) -> Json:
        with (
            contextlib.closing(self._monitor),
            stopping.on_sigterm(),
            contextlib.closing(self._saving),
        ):
            if not self._restore():
                self.record, self.state = start()
            if self.task_data.source:
                self.task_data.source.broken = self.record.broken_files
            while self.record.task < len(self.manifest.tasks):
                self._run_task(self.task(self.record.task))
            self._saving.wait()
            self._checkpoints.drop_working_entries()
            sharding.all_gather_hosts(np.zeros(1))  # So no host returns before the last commit.
        return results.results_of(self.manifest, self.method, self.record)

    def _restore(self) -> bool:
        saved = run_folder.has_saved(self._workdir)
        stored = run_folder.read_manifest(self._workdir) if saved else self.manifest
        going_on = dataclasses.replace(stored, config=self.manifest.config)
        self._checkpoints = run_folder.checkpoints_of(self._workdir, going_on)
        commit = resuming.agreed_commit(self._checkpoints, self._workdir)
        if commit is None:
            return False
        bounds = bounds_of(dict(commit.mark) or affecting_results(stored.config))
        self._earlier_bounds = {k: v for k, v in bounds.items() if v != going_on.config.get(k)}
        self.record = Record.from_json(commit.record)
        self.state = dict(commit.state)
        if entry := self.state.pop(PROGRESS, None):
            self._progress = jobs.Progress(int(entry["step"]), entry["snapshot"])
        if self.record.task < len(self.manifest.tasks):
            step = self._progress.step if self._progress else 0
            where = self.record.stage or "its start"
            _log.info("Resuming task %d at %s, step %d", self.record.task, where, step)
        if self.record.steps and self._writes:
            self._publish(self.record)
        return True

    def _run_task(self, task: Task) -> None:
        record = self.record
        record.static_shapes = task.static_shapes
        stages = self.stages(task)
        names = list(stages)
        if self._earlier_bounds:
            self._go_back_if_regrouped(task, names)
        if record.stage not in ("", *names):
            raise InputError(
                f"'{self._workdir}' stopped in the stage {record.stage!r}, which "
                f"{self.settings.method!r} no longer has. Restore it, or give a new --workdir."
            )
        first = names.index(record.stage or names[0])
        for name, following in zip(names[first:], [*names[first + 1 :], ""]):
            base_before = record.base
            record.stage = name
            with failures.explained(f"task {task.index} {name}", _TO_SAVE_MEMORY):
                self._run_stage(task, name, stages[name])
            record.stage = following
            if following:  # The base is saved at once, so that other runs can start from it.
                self._loop.checkpoint(force=record.base is not base_before)
        record.task = task.index + 1
        record.environment = results.environment(self.settings.method)
        self._log_step(task.index)
        self._loop.checkpoint(force=True)

    def _go_back_if_regrouped(self, task: Task, names: list[str]) -> None:
        options = options_of(self.method, self.manifest.config | self._earlier_bounds)
        before = list(self.stages(dataclasses.replace(task, options=options)))
        if stage := resuming.regrouped_stage(self.record.stage, before, names):
            _log.info("Going back to %s, whose groups have changed", stage)
            self.record.stage = stage
            self._progress = None

    def _run_stage(self, task: Task, name: str, stage: Stage) -> None:
        progress = self._progress
        self._progress = None
        self._timed_at = time.monotonic()
        label = f"task {task.index} {name}"
        self._timing = self.record.timings.setdefault(label, Timing(seconds=0.0))
        job = self.prepare(task, name, stage)
        if self._earlier_bounds and self.record.broken_files:
            progress = None  # A resident set leaves out its broken files, so its rows are others.
        self._earlier_bounds = {}
        has_base = self.record.base or self.manifest.parent
        if isinstance(job, jobs.FitJob) and not task.index and not has_base:
            self.apply(self._fit_base(job, progress))
        elif isinstance(job, jobs.ExtractJob) and self._is_served_by_cache(task, job.extract):
            self.apply(self._run_on_cached_features(task, name, stage))
        elif isinstance(job, jobs.Job):
            self.apply(job.finish(self._loop.run(job, progress)))
        else:
            self.apply(job)
        if isinstance(job, jobs.Job):
            self._timing["input_wait_seconds"] = self._monitor.input_wait
        self._tally_time()

    def _is_served_by_cache(self, task: Task, extract: Extract) -> bool:
        """Several hosts might see different files. A derived run's images may not be files."""
        only = self.method.reads_only_features
        applies = (only(task.options) if callable(only) else only) and reads_test_views(extract)
        is_possible = jax.process_count() == 1 and self.manifest.command == "train"
        return bool(self.settings.execution.feature_cache) and applies and is_possible

    @functools.cached_property
    def _feature_cache(self) -> FeatureCache:
        # Its files are its progress, so a checkpoint holds none.
        execution = self.settings.execution
        loop = Loop(execution, self.mesh, self._monitor, lambda _: self._save(None), self._saving)

        def run(extract: Extract) -> Updates:
            label = f"task {self.record.task} {self.record.stage}"
            job = jobs.job_for(extract, label, self.settings.seed, self.context)
            return job.finish(loop.run(job))

        return FeatureCache(self.manifest, self.network, run)

    def _run_on_cached_features(self, task: Task, name: str, stage: Stage) -> Updates:
        network = cast(Branching, FeaturesAsImages(self.network.feature_size))
        job = self.prepare(dataclasses.replace(task, network=network), name, stage)
        assert isinstance(job, jobs.ExtractJob)
        return self._feature_cache.run(job.extract, self.state["model"]["backbone"])

    def _fit_base(self, job: jobs.FitJob, progress: jobs.Progress | None) -> Updates:
        signature = base_reuse.signature(job.fit, self.manifest, self.task_data)
        if base_source := self.settings.execution.base_from:
            result, base = base_reuse.reuse_base(base_source, signature)
            self._timing |= Timing(seconds=base.seconds, borrowed=True)
            _log.info("Took the base from '%s'", base_source)
        else:
            result = self._loop.run(job, progress)
        self._tally_time()
        self.record.base = BaseFit(signature, self._timing["seconds"])
        return job.finish(result) | {BASE_ENTRY: result}

    def _tally_time(self) -> None:
        self._timing["seconds"] += time.monotonic() - self._timed_at
        self._timed_at = time.monotonic()

    def _save(self, progress: jobs.Progress | None) -> None:
        self._tally_time()
        if not self._writes:
            return
        # The run goes on meanwhile. It changes its record, but only ever replaces an entry.
        record = copy.deepcopy(self.record)
        unfinished = {PROGRESS: as_entry(PROGRESS, progress._asdict())} if progress else {}
        state = self.state | unfinished

        def write() -> None:
            self._checkpoints.save(record.as_json(), state)
            if not record.stage:
                self._publish(record)

        self._saving.start(write)
        self._monitor.flush()

    def _publish(self, record: Record) -> None:
        content = results.results_of(self.manifest, self.method, record)
        fileio.write_json(self._workdir / "results.json", content)

    def _log_step(self, index: int) -> None:
        step = self.record.steps[-1]
        for variant in self.method.variants:
            measured = {name: step[variant][name] for name in ("acc_all", "acc_avg")}
            self._monitor.scalars({f"{k}/{variant}": v for k, v in measured.items()}, index)
            if None not in measured.values():
                _log.debug(
                    "task %d %s: Acc_all %.2f, Acc_avg %.2f", index, variant, *measured.values()
                )


def execute(
    workdir: epath.Path,
    manifest: run_folder.Manifest,
    task_data: TaskData,
    start: Start = lambda: (Record(), {}),
    method: Method | None = None,
    pretrained: ModelReader | None = None,
) -> Json:
    """Starts, resumes or re-reads the run in `workdir`, and returns its results.

    `method` is the manifest's with other stages, for a command that brings its own. `pretrained`
    may have read the manifest's model already.
    """
    runner = _Runner(workdir, manifest, task_data)
    runner.method = method or runner.method
    runner.pretrained = pretrained or runner.pretrained
    with run_folder.claimed(workdir, manifest):
        trust.note_as_own(manifest.settings.method)
        return runner.run(start)
