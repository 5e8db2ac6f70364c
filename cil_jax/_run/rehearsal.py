"""`--dry_run`: walks every stage with made-up outputs, to size a run without training it."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from cil_jax._backbones.resnet import network_of
from cil_jax._data import examples, memory
from cil_jax._data.transform import Transform, transform_of
from cil_jax._devices import sharding
from cil_jax._engine import jobs
from cil_jax._engine.stages import Task, Updates
from cil_jax._run import base_sharing
from cil_jax._run.curriculum import Curriculum
from cil_jax._run.folder import Manifest
from cil_jax._run.runner import Walk

_SAMPLED_FILES = 200
_ENOUGH_FOR_A_CLASS = 64


@dataclasses.dataclass(frozen=True)
class PlannedStage:
    task: int
    name: str
    steps: int
    batch: int
    resident_bytes: int  # On each device: its share of the exemplars or stored scores.
    trace: Callable[[], tuple[Any, Any]]  # The input program and the step, ready to lower.

    def device_bytes(self) -> int:
        """What the compiler sets aside on each device for the step, and the resident arrays."""
        used = self.trace()[1].lower().compile().memory_analysis()
        outputs = used.output_size_in_bytes - used.alias_size_in_bytes
        return used.argument_size_in_bytes + used.temp_size_in_bytes + outputs + self.resident_bytes


class _BlankSource(examples.Source):
    def load(self, rows: np.ndarray, transform: Transform, whole: bool) -> dict[str, np.ndarray]:
        side = transform.short_side if whole else transform.image_size
        return {
            "pixels": np.broadcast_to(np.uint8(0), (len(rows), side, side, 3)),
            "shapes": np.full((len(rows), 2), side * whole, np.int32),
            "readable": np.ones(len(rows), bool),
        }


def _abstract(tree: Any, mesh: Mesh, spec: Any, rows: int | None = None) -> Any:
    def describe(leaf: Any) -> jax.ShapeDtypeStruct:
        shape = np.shape(leaf) if rows is None else (rows, *np.shape(leaf)[1:])
        dtype = jax.dtypes.canonicalize_dtype(np.result_type(leaf))
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, spec))

    return jax.tree.map(describe, tree)


def _resident(job: jobs.Job, mesh: Mesh) -> dict[str, Any]:
    return {
        name: _abstract(read(np.arange(1)), mesh, sharding.SPLIT, sharding.round_up(n, mesh.size))
        for name, (n, read) in job.feed.resident.items()
    }


def _trace(job: jobs.Job, mesh: Mesh) -> tuple[Any, Any]:
    loaded = {name: values for name, values in job.feed.load(0).items() if name != "broken"}
    inputs = _resident(job, mesh), _abstract(loaded, mesh, sharding.SPLIT, job.plan.width)
    feeding = job.feed.finish.trace(*inputs)  # type: ignore[attr-defined]
    batch = _abstract(feeding.out_info, mesh, sharding.SPLIT)
    frozen = _abstract(job.frozen, mesh, sharding.WHOLE)
    if isinstance(job, jobs.ExtractJob):
        return feeding, job.program.trace(frozen, batch)
    cells = sharding.round_up(job.cells, mesh.size) or None
    spec = sharding.SPLIT if cells else sharding.WHOLE
    state = _abstract(job.initial_state(), mesh, spec, cells)
    return feeding, job.program.trace(state, frozen, batch, job.schedule(0))


def _pretend(job: jobs.Job, task: Task, trace: Callable[[], tuple[Any, Any]]) -> Updates:
    if isinstance(job, jobs.FitJob):
        return job.finish(job.initial_state())
    data, views = job.extract.data, (job.extract.views,) if job.extract.views else ()
    # Herding and clustering need only a few images of a class. A stored trunk output needs all,
    # because a fit's length is counted from it.
    if isinstance(data, examples.Examples) and not job.label.endswith("_trunk"):
        quota = memory.quota(task.config, task.seen_classes)
        data = memory.first_of_each_class(data, max(_ENOUGH_FOR_A_CLASS, quota))

    def made_up(like: Any) -> np.ndarray:
        shape = (len(data), *views, *like.shape[1:])
        if like.dtype != np.float32 or len(shape) > 4:
            return np.zeros(shape, like.dtype)
        return task.rng("rehearsal").random(shape, np.float32)

    return job.extract.then(jax.tree.map(made_up, trace()[1].out_info["outputs"]), data)


def rehearse(manifest: Manifest, curriculum: Curriculum, platform: str) -> Iterator[PlannedStage]:
    """Each stage that would run on the devices, with the network that `platform` would use."""
    source, config = curriculum.source, manifest.config
    assert source
    count = len(source.catalog.names)
    source.load(np.arange(0, count, -(-count // _SAMPLED_FILES)), transform_of(config), False)
    curriculum.source = _BlankSource(source.catalog, config.data.max_broken)
    walk = Walk(manifest, curriculum)
    walk.network, to_borrow = network_of(config, platform), bool(config.run.base_from)
    for index in range(len(manifest.tasks)):
        task = walk.task(index)
        for name, stage in walk.stages(task).items():
            job = walk.prepare(task, name, stage)
            if not isinstance(job, jobs.Job):
                walk.apply(job)
                continue
            if isinstance(job, jobs.FitJob) and not index and to_borrow:
                # Which images are broken isn't known here, so the base's files stand for them.
                wanted = base_sharing.signature(job.fit, manifest)
                base_sharing.borrow(config, wanted, unknown=[base_sharing.IMAGES])
                to_borrow = False
            held = sum(
                math.prod(array.sharding.shard_shape(array.shape)) * array.dtype.itemsize
                for array in _resident(job, walk.mesh).values()
            )
            trace = functools.cache(functools.partial(_trace, job, walk.mesh))
            yield PlannedStage(index, name, len(job.plan), job.plan.width, held, trace)
            if name != "evaluate":
                walk.apply(_pretend(job, task, trace))
