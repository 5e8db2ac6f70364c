"""An Extract as a job."""

from collections.abc import Sequence

import jax
import numpy as np
from jax.stages import Wrapped

from cil_jax._data.batches import Table
from cil_jax._data.examples import Examples
from cil_jax._data.loader.feeds import HostBatch, table_feed
from cil_jax._data.loader.image_loader import Viewing
from cil_jax._data.loader.samplers import OnePass
from cil_jax._devices import sharding
from cil_jax._engine import steps
from cil_jax._engine.jobs.context import JobContext
from cil_jax._engine.jobs.job import Job, Progress
from cil_jax._engine.stages import Extract
from cil_jax._engine.task import Updates
from cil_jax._math.trees import Tree


class ExtractJob(Job):
    """Gathers every row's outputs on the host."""

    sampler: OnePass

    def __init__(self, extract: Extract, label: str, context: JobContext) -> None:
        self.extract = extract
        self.label = label
        self._context = context
        self._forward = steps.by_value(extract.forward)
        self._sample_from(0)

    def _sample_from(self, done: int) -> None:
        data = self.extract.data
        mesh = self._context.mesh
        views = max(self.extract.views, 1)
        of_table = isinstance(data, Table)
        batch_size = self._context.execution.forward_batch_size(mesh, len(data) * views, of_table)
        self.sampler = OnePass(len(data), batch_size, views, done)
        if isinstance(data, Table):
            self.feed = table_feed(data, self.sampler, mesh)
        else:
            viewing = Viewing(
                self._context.transform, self.extract.kind, self._context.stored_view_seed
            )
            self.feed = self._context.image_feed(data, self.sampler, viewing, self.extract.recurs)

    def start(self, progress: Progress | None) -> int:
        self._rows: steps.Extracted | None = None
        self._filled = 0
        if progress:
            self._write(0, self._stored_rows(progress.snapshot))
            # The batch follows the devices, so a resumed pass may begin part-way through one.
            self._sample_from(self._filled)
        self._place(self._context)
        self._frozen = sharding.replicate(self.extract.frozen, self._context.mesh)
        return self._filled // self.sampler.batch_size

    def _stored_rows(self, snapshot: Tree) -> steps.Extracted:
        return steps.Extracted(**snapshot)

    def program_at(self, step: int) -> Wrapped:
        return steps.compile_forward(
            self._forward, self.feed.transform_at(step), self._context.mesh
        )

    def advance(self, span: range, loaded: HostBatch) -> steps.Extracted:
        return self.program_at(span.start)(self._frozen, self._gathered(loaded), loaded)

    def _write(self, start: int, rows: steps.Extracted) -> None:
        total = self.sampler.count * self.sampler.views
        if self._rows is None:
            self._rows = jax.tree.map(lambda x: np.empty((total, *x.shape[1:]), x.dtype), rows)
        first = self._filled
        self._filled = min(total, start + len(rows.readable))
        for whole, part in zip(jax.tree.leaves(self._rows), jax.tree.leaves(rows)):
            whole[first : self._filled] = part[first - start : self._filled - start]

    def collect(
        self, spans: Sequence[range], pending: Sequence[steps.Extracted]
    ) -> dict[str, float]:
        for span, rows in zip(spans, pending):
            self._write(span.start * self.sampler.batch_size, sharding.to_host(rows))
        return {}

    def result(self) -> Tree:
        return jax.tree.map(lambda x: x[: self._filled], self._rows)._asdict()

    def snapshot(self) -> Tree:
        return jax.tree.map(np.array, self.result())  # A method may change the result in place.

    def _readable(self, result: Tree) -> np.ndarray | slice:
        readable = result["readable"].reshape(-1, self.sampler.views).all(1)
        return slice(None) if readable.all() else readable  # A slice copies nothing.

    def _data_at(self, rows: np.ndarray | slice) -> Examples | Table:
        data = self.extract.data
        return data[rows] if isinstance(data, Examples) else data

    def finish(self, result: Tree) -> Updates:
        views = (self.sampler.views,) if self.extract.views else ()
        shape = (self.sampler.count, *views)
        rows = self._readable(result)
        outputs = jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:])[rows], result["outputs"])
        return self.extract.then(outputs, self._data_at(rows))


class SumJob(ExtractJob):
    """Adds up the batches' outputs on the devices, so no row travels."""

    def start(self, progress: Progress | None) -> int:
        stored = steps.Sums(**progress.snapshot["sums"]) if progress else None
        self._sums = sharding.replicate(jax.tree.map(np.array, stored), self._context.mesh)
        return super().start(progress)

    def _stored_rows(self, snapshot: Tree) -> steps.Extracted:
        return steps.Extracted({}, snapshot["readable"])

    def program_at(self, step: int) -> Wrapped:
        return steps.compile_sum(self._forward, self.feed.transform_at(step), self._context.mesh)

    def advance(self, span: range, loaded: HostBatch) -> steps.Extracted:
        program = self.program_at(span.start)
        self._sums, readable = program(self._frozen, self._gathered(loaded), loaded, self._sums)
        return steps.Extracted({}, readable)

    def result(self) -> Tree:
        return super().result() | {"sums": sharding.to_host(self._sums)._asdict()}

    def finish(self, result: Tree) -> Updates:
        def joined(total: np.ndarray, lost: np.ndarray) -> np.ndarray:
            return total.astype(np.float64) + lost

        sums = jax.tree.map(joined, *steps.Sums(**result["sums"]))
        return self.extract.then(sums, self._data_at(self._readable(result)))
