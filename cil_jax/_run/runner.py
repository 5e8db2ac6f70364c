"""Walks a run through its tasks and stages, from wherever it last saved."""

import contextlib
import hashlib
import logging
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from etils import epath

from cil_jax._backbones.resnet import network_of
from cil_jax._cpu import allocator
from cil_jax._data.catalog import DEV, TEST
from cil_jax._devices import sharding
from cil_jax._engine import jobs
from cil_jax._engine.loop import Loop
from cil_jax._engine.monitor import Monitor
from cil_jax._engine.stages import Extract, Fit, Stage, State, Task, Updates, named
from cil_jax._errors import InputError
from cil_jax._math import randomness
from cil_jax._methods import find_method
from cil_jax._run import base_sharing, folder, results
from cil_jax._run.curriculum import KEPT, Curriculum
from cil_jax._run.evaluation import evaluation
from cil_jax._storage import fileio
from cil_jax._storage.checkpoint import Checkpoints, as_entry

_PROGRESS = "progress"
Start = Callable[[], tuple[dict[str, Any], dict[str, Any]]]  # A new run's record and state.
_log = logging.getLogger(__name__)


def new_record() -> dict[str, Any]:
    """What a checkpoint holds besides arrays. `task` and `stage` are the next to run."""
    return {"task": 0, "stage": "", "steps": [], "timings": {}, "broken_files": {}}


class Walk:
    """The order of a run's stages, and the state that passes between them."""

    def __init__(self, manifest: folder.Manifest, curriculum: Curriculum) -> None:
        self.manifest, self.curriculum, self.config = manifest, curriculum, manifest.config
        self.method, self.mesh = find_method(self.config.method), sharding.all_devices()
        self.network = network_of(self.config, jax.default_backend())
        self.record, self.state = new_record(), dict[str, Any]()

    def task(self, index: int) -> Task:
        return Task(
            index=index,
            config=self.config,
            network=self.network,
            tasks=self.curriculum.tasks[: index + 1],
            _planned_classes=len(self.manifest.classes),
            _read_train=self.curriculum.train,
            _read_dev=lambda: self.curriculum.held_out(DEV, index, self.state),
            _first_readable=self.curriculum.first_readable,
        )

    def stages(self, task: Task) -> dict[str, Stage]:
        own = [named("keep_held_out", self._keep), named("evaluate", self._evaluate)]
        listed = [*self.method.stages(task), *own]
        stages = {getattr(stage, "__name__", ""): stage for stage in listed}
        if len(stages) < len(listed) or "" in stages:
            raise InputError(
                f"The stages of {self.config.method!r} must be functions with distinct names, "
                "other than 'evaluate' and 'keep_held_out'. Rename them."
            )
        return stages

    def prepare(self, task: Task, name: str, stage: Stage) -> jobs.Job | Updates:
        allocator.release_freed_memory()
        visible = {k: v for k, v in self.state.items() if not k.startswith(tuple(KEPT.values()))}
        work = stage(task, visible)
        if not isinstance(work, Fit | Extract):
            return work
        seed = randomness.derive(self.config.seed, task.index, name.partition("#")[0])
        return jobs.job_for(work, f"task {task.index} {name}", seed, self.config, self.mesh)

    def apply(self, updates: Updates) -> None:
        changed = {k: None if v is None else as_entry(k, v) for k, v in updates.items()}
        self.state = {k: v for k, v in (self.state | changed).items() if v is not None}

    def _keep(self, task: Task, state: State) -> Updates:
        return self.curriculum.keep(task.index)

    def _evaluate(self, task: Task, state: State) -> Extract | Updates:
        test = self.curriculum.held_out(TEST, task.index, self.state)
        self.record["data"] = self.curriculum.described()
        self.record["sizes"] = results.sizes(self.method, state)

        def record(step: Any, scored: np.ndarray) -> None:
            digest = hashlib.sha256(np.sort(scored).tobytes()).hexdigest()[:12]
            self.record["test_split"] = {"images": len(scored), "digest": digest}
            self.record["steps"].append(step)

        return evaluation(self.method, task, state, test, record)


class _Runner(Walk):
    def __init__(
        self, workdir: epath.Path, manifest: folder.Manifest, curriculum: Curriculum
    ) -> None:
        super().__init__(manifest, curriculum)
        self._workdir, self._writes = workdir, jax.process_index() == 0
        self._checkpoints = Checkpoints(workdir)
        self._monitor = Monitor(workdir if self._writes else None, self.config.run.profile)
        self._loop = Loop(self.config, self.mesh, self._monitor, self._save)
        self._timing, self._timed_at = {"seconds": 0.0}, time.monotonic()

    def run(self, start: Start) -> dict[str, Any]:
        with contextlib.closing(self._monitor), self._loop.catching_sigterm():
            restored = self._checkpoints.restore()
            sharding.from_each_process(np.zeros(1))  # Nobody prunes while another still reads.
            self.record, self.state = restored or start()
            if self.curriculum.source:
                self.curriculum.source.broken = self.record["broken_files"]
            if restored and self.record["task"] < len(self.manifest.tasks):
                step = int(self.state.get(_PROGRESS, {}).get("step", 0))
                where = self.record["stage"] or "its start"
                _log.info("Resuming task %d at %s, step %d", self.record["task"], where, step)
            if restored and self.record["steps"]:
                self._publish()
            while self.record["task"] < len(self.manifest.tasks):
                self._run_task(self.task(self.record["task"]))
        return results.results_of(self.manifest, self.method, self.record)

    def _run_task(self, task: Task) -> None:
        stages = self.stages(task)
        names = list(stages)
        if self.record["stage"] not in ("", *names):
            raise InputError(
                f"'{self._workdir}' stopped in the stage {self.record['stage']!r}, which "
                f"{self.config.method!r} no longer has. Restore it, or give a new --workdir."
            )
        first = names.index(self.record["stage"] or names[0])
        for name, following in zip(names[first:], [*names[first + 1 :], ""]):
            self.record["stage"], had_base = name, "base" in self.record
            self._run_stage(task, name, stages[name])
            self.record["stage"] = following
            if following:  # The base is saved at once, so that other runs can start from it.
                self._loop.checkpoint(force="base" in self.record and not had_base)
        environment = results.environment(self.config.method)
        self.record |= {"task": task.index + 1, "stage": "", "environment": environment}
        self._log_step(task.index)
        self._loop.checkpoint(force=True)

    def _run_stage(self, task: Task, name: str, stage: Stage) -> None:
        progress = self.state.pop(_PROGRESS, None)
        self._timed_at = time.monotonic()
        self._timing = self.record["timings"].setdefault(
            f"task {task.index} {name}", {"seconds": 0.0}
        )
        job = self.prepare(task, name, stage)
        if isinstance(job, jobs.FitJob) and not task.index and "base" not in self.record:
            self.apply(self._fit_base(job, progress))
        elif isinstance(job, jobs.Job):
            self.apply(job.finish(self._loop.run(job, progress)))
        else:
            self.apply(job)
        if isinstance(job, jobs.Job):
            self._timing["input_wait_seconds"] = self._monitor.input_wait
        self._tally_time()

    def _fit_base(self, job: jobs.FitJob, progress: Any) -> Updates:
        signature = base_sharing.signature(job.fit, self.manifest)
        if self.config.run.base_from:
            result, seconds = base_sharing.borrow(self.config, signature)
            self._timing |= {"seconds": seconds, "borrowed": True}
            _log.info("Took the base from '%s'", self.config.run.base_from)
        else:
            result = self._loop.run(job, progress)
        self._tally_time()
        self.record["base"] = {"signature": signature, "seconds": self._timing["seconds"]}
        return job.finish(result) | {base_sharing.ENTRY: result}

    def _tally_time(self) -> None:
        self._timing["seconds"] += time.monotonic() - self._timed_at
        self._timed_at = time.monotonic()

    def _save(self, progress: Mapping[str, Any] | None) -> None:
        self._tally_time()
        if self._writes:
            unfinished = {_PROGRESS: as_entry(_PROGRESS, progress)} if progress else {}
            self._checkpoints.save(self.record, self.state | unfinished)
            self._monitor.flush()
        if not self.record["stage"]:
            self._publish()

    def _publish(self) -> None:
        if self._writes:
            content = results.results_of(self.manifest, self.method, self.record)
            fileio.write_json(self._workdir / "results.json", content)

    def _log_step(self, index: int) -> None:
        step = self.record["steps"][-1]
        for variant in self.method.variants:
            measured = {name: step[variant][name] for name in ("acc_all", "acc_avg")}
            self._monitor.scalars({f"{k}/{variant}": v for k, v in measured.items()}, index)
            if measured["acc_all"] is not None:
                _log.info(
                    "task %d %s: Acc_all %.2f, Acc_avg %.2f", index, variant, *measured.values()
                )


def execute(
    workdir: epath.Path,
    manifest: folder.Manifest,
    curriculum: Curriculum,
    start: Start = lambda: (new_record(), {}),
) -> dict[str, Any]:
    """Starts, resumes or re-reads the run in `workdir`, and returns its results."""
    runner = _Runner(workdir, manifest, curriculum)
    with folder.claimed(workdir, manifest):
        return runner.run(start)
