"""Walks every stage with made-up outputs, to size a run without training it."""

import dataclasses
from collections.abc import Iterator, Mapping

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.stages import Traced
from jax.typing import DTypeLike

from cil_jax._data import examples
from cil_jax._data.images.transform import Transform
from cil_jax._data.loader.prefetching import SpanLoader
from cil_jax._devices.sharding import REPLICATED, SHARDED, STACKED, round_up
from cil_jax._engine import jobs
from cil_jax._engine.gathering import compile_gather
from cil_jax._engine.task import Task, Updates
from cil_jax._math.trees import Tree
from cil_jax._run import base_reuse
from cil_jax._run.store.record import Json
from cil_jax._run.task_sequence import EVALUATE, TaskSequence

_SAMPLED_FILES = 200
_ENOUGH_FOR_A_CLASS = 64


@dataclasses.dataclass(frozen=True)
class Cost:
    """Of one step on one device, as the compiler counts it."""

    device_bytes: int  # The resident arrays are among them.
    flops: float


@dataclasses.dataclass(frozen=True)
class PlannedStage:
    task: int
    name: str
    job: jobs.Job
    mesh: Mesh
    pools: Mapping[str, jax.ShapeDtypeStruct]  # Of its resident arrays that fit on the devices.
    resident_bytes: int  # On each device: its share of every pool, other stages' too.
    _traces: dict[int, Traced] = dataclasses.field(default_factory=dict)

    @property
    def phases(self) -> list[range]:
        """The steps that each of its programs runs, one for each image size."""
        edges = sorted({0, *self.job.program_changes, len(self.job.sampler)})
        return list(map(range, edges, edges[1:]))

    def _abstract(self, tree: Tree, spec: PartitionSpec, rows: int = 0) -> Tree:
        """Shapes on the mesh. `rows` is the length of the axis that `spec` splits."""

        def describe(leaf: Tree) -> jax.ShapeDtypeStruct:
            shape = list(np.shape(leaf))
            if rows:
                shape[len(spec) - 1] = round_up(rows, self.mesh.size)
            dtype = jax.dtypes.canonicalize_dtype(np.result_type(leaf))
            return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(self.mesh, spec))

        return jax.tree.map(describe, tree)

    def _for_each_example(self, values: int, dtype: DTypeLike) -> jax.ShapeDtypeStruct:
        shape = self.job.depth, self.job.sampler.batch_size, values
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(self.mesh, STACKED))

    def gathering(self) -> Traced | None:
        """The program that reads the pools, if there are any."""
        resident = self.job.feed.resident
        rows = {n: self._for_each_example(resident[n].index.shape[1], np.int32) for n in self.pools}
        return compile_gather(self.mesh).trace(self.pools, rows) if rows else None

    def trace(self, step: int = -1) -> Traced:
        """The program of a step, by default the last, ready to lower."""
        step %= len(self.job.sampler)
        if step not in self._traces:
            self._traces[step] = self._trace(step)
        return self._traces[step]

    def _trace(self, step: int) -> Traced:
        job = self.job
        span = range(step, step + 1)
        loaded, _ = SpanLoader(job.feed.load, job.depth)(span)
        gathered = {
            name: self._for_each_example(resident.index.shape[1] * resident.width, resident.dtype)
            for name, resident in job.feed.resident.items()
        }
        inputs = gathered, self._abstract(loaded, STACKED, job.sampler.batch_size)
        program = job.program_at(step)
        if isinstance(job, jobs.FitJob):
            state = self._abstract(
                job.initial_state(), SHARDED if job.cells else REPLICATED, job.cells
            )
            frozen = self._abstract(job.fit.frozen, REPLICATED)
            return program.trace(state, frozen, *inputs, job.schedule(span), np.int32(1))
        assert isinstance(job, jobs.ExtractJob)
        sums = [None] if job.extract.summed else []
        return program.trace(self._abstract(job.extract.frozen, REPLICATED), *inputs, *sums)

    def _gathering_bytes(self) -> int:
        """What reading the pools takes beyond their values: a layout's padding, and any copies."""
        if (gathering := self.gathering()) is None:
            return 0
        used = gathering.lower().compile().memory_analysis()
        assert used
        values = sum(x.size * x.dtype.itemsize for x in self.pools.values()) // self.mesh.size
        return used.argument_size_in_bytes - values + used.temp_size_in_bytes

    def cost(self, step: int = -1) -> Cost:
        compiled = self.trace(step).lower().compile()
        used = compiled.memory_analysis()
        assert used
        outputs = used.output_size_in_bytes - used.alias_size_in_bytes
        held = used.argument_size_in_bytes + used.temp_size_in_bytes + outputs
        held += self.resident_bytes + self._gathering_bytes()
        return Cost(held, (compiled.cost_analysis() or {}).get("flops", 0.0))


class _BlankSource(examples.Source):
    def load(self, rows: np.ndarray, transform: Transform, for_training: bool) -> examples.Decoded:
        (pixels,) = examples.blank(1, transform, for_training).pixels
        whole = for_training and transform.keeps_whole_picture
        return examples.Decoded(
            pixels=np.broadcast_to(np.uint8(0), (len(rows), *pixels.shape)),
            shapes=np.full((len(rows), 2), len(pixels) * whole, np.int32),
            readable=np.ones(len(rows), bool),
        )


def _pretend(stage: PlannedStage, task: Task) -> Updates:
    job = stage.job
    if isinstance(job, jobs.FitJob):
        return job.finish(job.initial_state()._asdict())
    assert isinstance(job, jobs.ExtractJob)
    extract = job.extract
    data = extract.data
    # Herding and clustering need only a few images of a class.
    if isinstance(data, examples.Examples) and not extract.feeds_fit:
        data = data.first_of_each_class(max(_ENOUGH_FOR_A_CLASS, task.quota))
    rows = (len(data), extract.views) if extract.views else (len(data),)

    def made_up(like: jax.ShapeDtypeStruct) -> np.ndarray:
        shape = like.shape if extract.summed else (*rows, *like.shape[1:])
        if like.dtype != np.float32 or extract.feeds_fit or len(shape) > 4:
            return np.zeros(shape, like.dtype)
        return task.rng("rehearsal").random(shape, np.float32)

    outputs, _ = stage.trace().out_info
    return extract.then(jax.tree.map(made_up, outputs.total if extract.summed else outputs), data)


def blinded(sequence: TaskSequence) -> TaskSequence:
    """The same walk, in which a sample of the files was decoded, and all now read as black."""
    settings = sequence.settings
    source = sequence.task_data.source
    assert source
    count = len(source.catalog.names)
    source.load(np.arange(0, count, -(-count // _SAMPLED_FILES)), settings.transform, False)
    sequence.task_data.source = _BlankSource(source.catalog, settings.data.max_broken)
    return sequence


def base_signature(sequence: TaskSequence) -> Json:
    """Of a new run's base. Empty unless that is its first work, since only then is it known."""
    task = sequence.task(0)
    for name, stage in sequence.stages(task).items():
        job = sequence.prepare(task, name, stage)
        if isinstance(job, jobs.FitJob):
            return base_reuse.signature(job.fit, sequence.manifest, sequence.task_data)
        if isinstance(job, jobs.Job):
            break
        sequence.apply(job)
    return {}


def plan_stages(sequence: TaskSequence) -> Iterator[PlannedStage]:
    """Each stage that would run on the devices."""
    sequence = blinded(sequence)
    base_source = sequence.settings.execution.base_from
    # Which images are broken isn't known here, so the base's files stand for them.
    unknown = [base_reuse.IMAGES]
    for index in range(len(sequence.manifest.tasks)):
        task = sequence.task(index)
        for name, stage in sequence.stages(task).items():
            job = sequence.prepare(task, name, stage)
            if not isinstance(job, jobs.Job):
                sequence.apply(job)
                continue
            if isinstance(job, jobs.FitJob) and not index and base_source:
                wanted = base_reuse.signature(job.fit, sequence.manifest, sequence.task_data)
                base_reuse.reuse_base(base_source, wanted, unknown)
                base_source = ""
            pools = {
                n: pool.like
                for n, pool in sequence.context.pools.arrange(job.feed.resident).items()
            }
            each = sequence.context.pools.bytes // sequence.mesh.size
            planned = PlannedStage(index, name, job, sequence.mesh, pools, each)
            yield planned
            unknown = [base_reuse.IMAGES, base_reuse.WEIGHTS]  # They may follow made-up outputs.
            if name != EVALUATE:
                sequence.apply(_pretend(planned, task))
