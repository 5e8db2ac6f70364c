"""The order of a run's stages, and the state that passes between them."""

import functools
import hashlib

import jax
import numpy as np
from jax.sharding import Mesh

from cil_jax._config.from_pretrained import ModelReader
from cil_jax._config.keys import as_config
from cil_jax._config.schema import options_of
from cil_jax._data.sources.catalog import DEV, TEST
from cil_jax._devices import allocator, sharding
from cil_jax._engine import jobs
from cil_jax._engine.stages import Extract, Fit, Stage, named
from cil_jax._engine.task import State, Task, Updates
from cil_jax._errors import InputError
from cil_jax._math import randomness
from cil_jax._methods import find_method
from cil_jax._run.evaluation import evaluation
from cil_jax._run.store import results
from cil_jax._run.store.record import Json, Record
from cil_jax._run.store.run_folder import Manifest
from cil_jax._run.task_data import KEPT, TaskData
from cil_jax._storage.checkpoint import as_entry

EVALUATE = "evaluate"
_KEEP = "keep_held_out"


class TaskSequence:
    """By default on all devices, with the network that their platform gets."""

    def __init__(
        self,
        manifest: Manifest,
        task_data: TaskData,
        platform: str = "",
        mesh: Mesh | None = None,
    ) -> None:
        self.manifest = manifest
        self.task_data = task_data
        self.settings = settings = manifest.settings
        self.method = find_method(settings.method)
        self.mesh = mesh or sharding.all_devices()
        self.network = settings.network(platform or jax.default_backend())
        planned = task_data.planned_images(settings.memory)
        self.context = jobs.JobContext(
            self.mesh, settings.execution, settings.transform, settings.seed, planned
        )
        self.pretrained = ModelReader(settings.model.pretrained, settings.model.prefix)
        self.record = Record()
        self.state: Updates = {}

    def task(self, index: int) -> Task:
        settings = self.settings
        read_pretrained = functools.partial(self.pretrained.take_variables, self.network)
        return Task(
            index=index,
            tasks=self.task_data.tasks[: index + 1],
            planned_classes=len(self.manifest.classes),
            planned_tasks=self.task_data.tasks,
            static_shapes=(
                self.record.static_shapes
                if self.record.stage
                else settings.execution.pads(self.mesh)
            ),
            first_readable=self.task_data.first_readable,
            network=self.network,
            recipe=settings.incremental if index else settings.base,
            options=options_of(self.method, self.manifest.config),
            seed=settings.seed,
            freeze_trunk=settings.freeze_trunk,
            views=settings.views if settings.transform.is_random else 1,
            cache_bytes=settings.execution.trunk_cache_bytes,
            config=as_config(self.manifest.config),
            _transform=settings.transform,
            _memory=settings.memory,
            _read_train=self.task_data.train,
            _read_dev=lambda: self.task_data.held_out(DEV, index, self.state),
            _read_pretrained=read_pretrained if settings.model.pretrained else None,
            _read_digests=self.task_data.digests,
        )

    def stages(self, task: Task) -> dict[str, Stage]:
        own = [named(_KEEP, self._keep), named(EVALUATE, self._evaluate)]
        listed = [*self.method.stages(task), *own]
        stages = {getattr(stage, "__name__", ""): stage for stage in listed}
        if len(stages) < len(listed) or "" in stages:
            raise InputError(
                f"The stages of {self.settings.method!r} must be functions with distinct names, "
                f"other than {EVALUATE!r} and {_KEEP!r}. Rename them."
            )
        return stages

    def prepare(self, task: Task, name: str, stage: Stage) -> jobs.Job | Updates:
        allocator.release_freed_memory()
        hidden = tuple(f"{shelf}/" for shelf in KEPT.values())
        work = stage(task, {k: v for k, v in self.state.items() if not k.startswith(hidden)})
        if not isinstance(work, Fit | Extract):
            return work
        seed = randomness.derive(self.settings.seed, task.index, name.partition("#")[0])
        return jobs.job_for(work, f"task {task.index} {name}", seed, self.context)

    def apply(self, updates: Updates) -> None:
        changed = {k: None if v is None else as_entry(k, v) for k, v in updates.items()}
        self.state = {k: v for k, v in (self.state | changed).items() if v is not None}

    def _keep(self, task: Task, state: State) -> Updates:
        return self.task_data.keep(task.index, self.state)

    def _evaluate(self, task: Task, state: State) -> Extract | Updates:
        test = self.task_data.held_out(TEST, task.index, self.state)
        self.record.data = self.task_data.described()
        counts = results.variant_parameters(self.method, state)
        memory = results.memory_bytes(self.method, state)
        self.record.variant_parameters = counts
        self.record.sizes = {"parameters": counts[self.method.variants[0]], **memory}

        def record(step: Json, scored: np.ndarray) -> None:
            digest = hashlib.sha256(np.sort(scored).tobytes()).hexdigest()[:12]
            self.record.test_split = {"images": len(scored), "digest": digest}
            self.record.steps.append(step)

        return evaluation(self.method, task, state, test, self.manifest.groups, record)
