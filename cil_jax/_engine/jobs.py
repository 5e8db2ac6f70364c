"""Fit and Extract stages as jobs that the loop can start, advance, snapshot and finish."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.stages import Wrapped

from cil_jax._data.batches import Table
from cil_jax._data.examples import Examples
from cil_jax._data.feeds import Feed, Loaded, table_feed
from cil_jax._data.image_feed import AUGMENTED, Viewing, image_feed
from cil_jax._data.plans import Epochs, OnePass, Plan
from cil_jax._data.transform import Transform
from cil_jax._devices import sharding
from cil_jax._engine import steps
from cil_jax._engine.execution import Execution
from cil_jax._engine.stages import Extract, Fit
from cil_jax._engine.task import Updates
from cil_jax._errors import Stop
from cil_jax._math import randomness, recipes
from cil_jax._math.optimisers import optimiser_of
from cil_jax._math.trees import Tree


class NotFinite(Stop):
    """Training diverged."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f"{what}. It was not saved; the last good checkpoint stands. Start a new run with a "
            "lower learning rate."
        )


@dataclasses.dataclass(frozen=True)
class Workshop:
    """What all of a run's jobs share."""

    mesh: Mesh
    execution: Execution
    transform: Transform
    seed: int

    @property
    def stored_view_seed(self) -> int:
        return randomness.derive(self.seed, "stored views")


class Progress(NamedTuple):
    """Where an interrupted job stood."""

    step: int
    snapshot: Tree


class Job(abc.ABC):
    label: str
    plan: Plan
    feed: Feed
    depth = 1  # The most steps in one dispatch.
    turns: Sequence[int] = ()  # The steps at which its program changes.

    @abc.abstractmethod
    def start(self, progress: Progress | None) -> int:
        """Places its arrays on the devices, and returns the first step to run."""

    @abc.abstractmethod
    def program_at(self, step: int) -> Wrapped: ...

    @abc.abstractmethod
    def advance(self, span: range, loaded: Loaded) -> Tree:
        """Dispatches some steps, and returns what `collect` will wait for."""

    @abc.abstractmethod
    def collect(self, spans: Sequence[range], pending: Sequence[Tree]) -> dict[str, float]:
        """Waits for dispatches, and returns the scalars to report."""

    @abc.abstractmethod
    def snapshot(self) -> Tree:
        """What `start` needs to go on from here, as an entry of the state."""

    def result(self) -> Tree:
        return self.snapshot()

    @abc.abstractmethod
    def finish(self, result: Tree) -> Updates: ...


class FitJob(Job):
    plan: Epochs

    def __init__(self, fit: Fit, label: str, seed: int, shop: Workshop) -> None:
        self.fit = fit
        self.label = label
        self.cells = len(next(iter(fit.grid.values()))) if fit.grid else 0
        self._seed = seed
        self._mesh = mesh = shop.mesh
        self._recipe = recipe = fit.recipe.scaled_to(len(fit.data))
        self.plan = Epochs(
            len(fit.data), recipe.batch_size, recipe.epochs, seed, fit.views, mesh.size
        )
        if isinstance(fit.data, Table):
            self.feed = table_feed(fit.data, self.plan, mesh)
        else:
            sizes = recipes.small_sizes(recipe, self.plan.steps_per_epoch)
            view_seed = shop.stored_view_seed if fit.views else seed
            viewing = Viewing(shop.transform, AUGMENTED, view_seed, sizes)
            room = shop.execution.room_for_images(mesh)
            self.feed = image_feed(fit.data, self.plan, mesh, viewing, room)
            self.turns = [end for _, end in sizes]
        if self.feed.source is None:
            self.depth = shop.execution.dispatch_depth(mesh)
        optimiser = optimiser_of(recipe, fit.clip, fit.decay_norms)
        self._step = steps.Step(steps.by_value(fit.loss), optimiser)

    def initial_state(self) -> steps.TrainState:
        shapes = jax.eval_shape(self._step.optimiser.init, self.fit.params)
        # Every optimiser on offer starts from zeros, which need no device.
        moments = jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), shapes)
        state = steps.TrainState(self.fit.params, moments, self.fit.stats)
        if not self.cells:
            return state
        copies = jax.tree.map(lambda x: np.broadcast_to(x, (self.cells, *np.shape(x))), state)
        return copies._replace(cell=self.fit.grid)

    def _restored(self, snapshot: Tree) -> steps.TrainState:
        initial = self.initial_state()
        # Format 1 knew only SGD, whose state is its momentum.
        stored = snapshot["optimiser" if "optimiser" in snapshot else "momentum"]
        moments = jax.tree.unflatten(jax.tree.structure(initial.optimiser), jax.tree.leaves(stored))
        return steps.TrainState(snapshot["params"], moments, snapshot["stats"], initial.cell)

    def start(self, progress: Progress | None) -> int:
        state = self._restored(progress.snapshot) if progress else self.initial_state()
        if self.cells and not progress:
            alike = jax.tree.map(lambda x: x[0], state._replace(cell=None))
            cell = sharding.split(state.cell, self._mesh)
            self._state = sharding.repeated(alike, self.cells, self._mesh)._replace(cell=cell)
        elif self.cells:
            self._state = sharding.split(state, self._mesh)
        else:  # A copy, since the CPU may alias the host's array and the step overwrites its state.
            self._state = sharding.replicate(jax.tree.map(np.array, state), self._mesh)
        self._frozen = sharding.replicate(self.fit.frozen, self._mesh)
        self._resident = self.feed.place(self._mesh)
        return progress.step if progress else 0

    def _rate(self, step: int) -> float:
        return recipes.rate_at(self._recipe, step, self.plan.steps_per_epoch)

    def schedule(self, span: range) -> steps.Schedule:
        numbers = np.minimum(span.start + np.arange(self.depth), span[-1])
        return steps.Schedule(
            rate=np.array([self._rate(step) for step in numbers.tolist()], np.float32),
            decay=np.full(self.depth, self._recipe.weight_decay, np.float32),
            key=randomness.mix(self._seed, numbers).view(np.uint32).reshape(-1, 2),
        )

    def program_at(self, step: int) -> Wrapped:
        finish = self.feed.finish_at(step)
        return steps.compile_steps(self._step, finish, self._mesh, bool(self.cells))

    def advance(self, span: range, loaded: Loaded) -> Array:
        self._state, losses = self.program_at(span.start)(
            self._state,
            self._frozen,
            self._resident,
            loaded,
            self.schedule(span),
            np.int32(len(span)),
        )
        return losses

    def collect(self, spans: Sequence[range], pending: Sequence[Array]) -> dict[str, float]:
        fetched = jax.device_get(pending)
        losses = np.concatenate([each[: len(span)] for span, each in zip(spans, fetched)])
        if not np.isfinite(losses).all():
            step = spans[0].start + int(np.argmin(np.isfinite(losses))) + 1
            raise NotFinite(f"The loss is not finite in {self.label}, at step {step}")
        self._done = spans[-1].stop
        return {"loss": float(losses.mean()), "rate": self._rate(self._done - 1)}

    def _fetch(self, copy: bool, **trees: Tree) -> Tree:
        found = sharding.to_host(trees, copy)
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(found)):
            raise NotFinite(f"The weights are not finite in {self.label}, after step {self._done}")
        return jax.tree.map(lambda x: x[: self.cells], found) if self.cells else found

    def snapshot(self) -> Tree:
        state = self._state
        moments = {f"{i:06d}": leaf for i, leaf in enumerate(jax.tree.leaves(state.optimiser))}
        return self._fetch(True, params=state.params, stats=state.stats, optimiser=moments)

    def result(self) -> Tree:
        # A grid is gigabytes, and nothing steps it again. Other results are a method's to change.
        return self._fetch(not self.cells, params=self._state.params, stats=self._state.stats)

    def finish(self, result: Tree) -> Updates:
        return self.fit.then(result["params"], result["stats"])


class ExtractJob(Job):
    """Gathers every row's outputs on the host."""

    plan: OnePass

    def __init__(self, extract: Extract, label: str, shop: Workshop) -> None:
        self.extract = extract
        self.label = label
        self._shop = shop
        self._forward = steps.by_value(extract.forward)
        self._plan_from(0)

    def _plan_from(self, done: int) -> None:
        data = self.extract.data
        mesh = self._shop.mesh
        views = max(self.extract.views, 1)
        width = self._shop.execution.forward_width(mesh, len(data) * views, isinstance(data, Table))
        self.plan = OnePass(len(data), width, views, done)
        if isinstance(data, Table):
            self.feed = table_feed(data, self.plan, mesh)
        else:
            viewing = Viewing(self._shop.transform, self.extract.kind, self._shop.stored_view_seed)
            self.feed = image_feed(data, self.plan, mesh, viewing)

    def start(self, progress: Progress | None) -> int:
        self._rows: steps.Extracted | None = None
        self._filled = 0
        if progress:
            self._write(0, self._stored_rows(progress.snapshot))
            # The batch follows the devices, so a resumed pass may begin part-way through one.
            self._plan_from(self._filled)
        self._frozen = sharding.replicate(self.extract.frozen, self._shop.mesh)
        self._resident = self.feed.place(self._shop.mesh)
        return self._filled // self.plan.width

    def _stored_rows(self, snapshot: Tree) -> steps.Extracted:
        return steps.Extracted(**snapshot)

    def program_at(self, step: int) -> Wrapped:
        return steps.compile_forward(self._forward, self.feed.finish_at(step), self._shop.mesh)

    def advance(self, span: range, loaded: Loaded) -> steps.Extracted:
        return self.program_at(span.start)(self._frozen, self._resident, loaded)

    def _write(self, start: int, rows: steps.Extracted) -> None:
        total = self.plan.count * self.plan.views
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
            self._write(span.start * self.plan.width, sharding.to_host(rows))
        return {}

    def snapshot(self) -> Tree:
        return jax.tree.map(lambda x: x[: self._filled], self._rows)._asdict()

    def _readable(self, result: Tree) -> np.ndarray | slice:
        readable = result["readable"].reshape(-1, self.plan.views).all(1)
        return slice(None) if readable.all() else readable  # A slice copies nothing.

    def _data_at(self, rows: np.ndarray | slice) -> Examples | Table:
        data = self.extract.data
        return data[rows] if isinstance(data, Examples) else data

    def finish(self, result: Tree) -> Updates:
        views = (self.plan.views,) if self.extract.views else ()
        shape = (self.plan.count, *views)
        rows = self._readable(result)
        outputs = jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:])[rows], result["outputs"])
        return self.extract.then(outputs, self._data_at(rows))


class SumJob(ExtractJob):
    """Adds up the batches' outputs on the devices, so no row travels."""

    def start(self, progress: Progress | None) -> int:
        stored = steps.Sums(**progress.snapshot["sums"]) if progress else None
        self._sums = sharding.replicate(jax.tree.map(np.array, stored), self._shop.mesh)
        return super().start(progress)

    def _stored_rows(self, snapshot: Tree) -> steps.Extracted:
        return steps.Extracted({}, snapshot["readable"])

    def program_at(self, step: int) -> Wrapped:
        return steps.compile_sum(self._forward, self.feed.finish_at(step), self._shop.mesh)

    def advance(self, span: range, loaded: Loaded) -> steps.Extracted:
        program = self.program_at(span.start)
        self._sums, readable = program(self._frozen, self._resident, loaded, self._sums)
        return steps.Extracted({}, readable)

    def snapshot(self) -> Tree:
        return super().snapshot() | {"sums": sharding.to_host(self._sums)._asdict()}

    def finish(self, result: Tree) -> Updates:
        def joined(total: np.ndarray, lost: np.ndarray) -> np.ndarray:
            return total.astype(np.float64) + lost

        sums = jax.tree.map(joined, *steps.Sums(**result["sums"]))
        return self.extract.then(sums, self._data_at(self._readable(result)))


def job_for(work: Fit | Extract, label: str, seed: int, shop: Workshop) -> Job:
    if not len(work.data):
        raise Stop(f"There are no readable images for {label}. Run `cil-jax check` on the data.")
    if isinstance(work, Fit):
        return FitJob(work, label, seed, shop)
    return (SumJob if work.summed else ExtractJob)(work, label, shop)
