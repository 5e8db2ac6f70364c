"""Fit and Extract stages as jobs that the loop can start, advance, snapshot and finish."""

from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from ml_collections import ConfigDict

from cil_jax._data import feeds
from cil_jax._data.examples import Examples
from cil_jax._data.plans import Epochs, OnePass
from cil_jax._data.transform import transform_of
from cil_jax._devices import sharding
from cil_jax._engine import steps
from cil_jax._engine.stages import Extract, Fit, Updates
from cil_jax._errors import Stop
from cil_jax._math import randomness, recipes


class NotFinite(Stop):
    """Training diverged."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f"{what}. It was not saved; the last good checkpoint stands. Start a new run with a "
            "lower learning rate."
        )


def _feed(data: Any, plan: feeds.Plan, mesh: Mesh, config: ConfigDict, kind: str, seed: int) -> Any:
    if isinstance(data, feeds.Table):
        return feeds.table_feed(data, plan, mesh)
    return feeds.image_feed(data, plan, mesh, transform_of(config), kind, seed)


def _stored_view_seed(config: ConfigDict) -> int:
    return randomness.derive(config.seed, "stored views")


class FitJob:
    def __init__(self, fit: Fit, label: str, seed: int, config: ConfigDict, mesh: Mesh) -> None:
        self.fit, self.label, self._seed, self._mesh = fit, label, seed, mesh
        self._recipe = recipe = recipes.scaled_to(fit.recipe, len(fit.data))
        self.plan = Epochs(
            len(fit.data), recipe.batch_size, recipe.epochs, seed, fit.views, mesh.size
        )
        view_seed = _stored_view_seed(config) if fit.views else seed
        self.feed = _feed(fit.data, self.plan, mesh, config, feeds.AUGMENTED, view_seed)
        self.frozen = fit.frozen
        self.cells = len(next(iter(fit.grid.values()))) if fit.grid else 0
        step = steps.Step(steps.by_value(fit.loss), fit.clip, fit.decay_norms)
        self.program = steps.compile_step(step, mesh, bool(self.cells))

    def initial_state(self) -> steps.TrainState:
        zeros = jax.tree.map(np.zeros_like, self.fit.params)
        state = {"params": self.fit.params, "momentum": zeros, "stats": self.fit.stats}
        if not self.cells:
            return state
        copies = jax.tree.map(lambda x: np.broadcast_to(x, (self.cells, *np.shape(x))), state)
        return copies | {"cell": self.fit.grid}

    def schedule(self, step: int) -> dict[str, Any]:
        return {
            "rate": np.float32(recipes.rate_at(self._recipe, step, self.plan.steps_per_epoch)),
            "decay": np.float32(self._recipe.weight_decay),
            "key": randomness.mix(self._seed, step).view(np.uint32),
        }

    def start(self, snapshot: Any) -> None:
        place = sharding.split if self.cells else sharding.replicate
        # A copy, since the CPU may alias the host's array and the step overwrites its state.
        self._state = place(jax.tree.map(self._own, snapshot or self.initial_state()), self._mesh)
        self._frozen = sharding.replicate(self.frozen, self._mesh)

    def _own(self, leaf: np.ndarray) -> np.ndarray:
        return leaf if self.cells else np.array(leaf)  # Splitting copies by itself.

    def advance(self, step: int, batch: feeds.Batch) -> Any:
        self._state, loss = self.program(self._state, self._frozen, batch, self.schedule(step))
        return loss

    def collect(self, first: int, pending: list[Any]) -> dict[str, float]:
        losses = np.array(jax.device_get(pending))
        if not np.isfinite(losses).all():
            step = first + int(np.argmin(np.isfinite(losses))) + 1
            raise NotFinite(f"The loss is not finite in {self.label}, at step {step}")
        self._done = first + len(pending)
        return {"loss": float(losses.mean()), "rate": float(self.schedule(self._done - 1)["rate"])}

    def _fetch(self, names: list[str]) -> steps.TrainState:
        state = sharding.to_host({name: self._state[name] for name in names})
        if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state)):
            raise NotFinite(f"The weights are not finite in {self.label}, after step {self._done}")
        return jax.tree.map(lambda x: x[: self.cells], state) if self.cells else state

    def snapshot(self) -> steps.TrainState:
        return self._fetch(list(self._state))

    def result(self) -> steps.TrainState:
        return self._fetch(["params", "stats"])

    def finish(self, result: steps.TrainState) -> Updates:
        return self.fit.then(result["params"], result["stats"])


class ExtractJob:
    def __init__(self, extract: Extract, label: str, config: ConfigDict, mesh: Mesh) -> None:
        self.extract, self.label, self._mesh = extract, label, mesh
        usual = 64 if mesh.devices.flat[0].platform == "cpu" else 128 * mesh.size
        if isinstance(extract.data, feeds.Table):
            usual = max(usual, 256)
        width = sharding.round_up(config.run.forward_batch or usual, mesh.size)
        self.plan = OnePass(len(extract.data), width, max(extract.views, 1))
        seed = _stored_view_seed(config)
        self.feed = _feed(extract.data, self.plan, mesh, config, extract.kind, seed)
        self.frozen = extract.frozen
        self.program = steps.compile_forward(steps.by_value(extract.forward), mesh)

    def start(self, snapshot: Any) -> None:
        # The batch follows the devices, so a resumed pass may begin part-way through one.
        self._frozen = sharding.replicate(self.frozen, self._mesh)
        self._rows, self._filled = None, 0
        if snapshot:
            self._write(0, snapshot)

    def first_step(self) -> int:
        return self._filled // self.plan.width

    def advance(self, step: int, batch: feeds.Batch) -> Any:
        return self.program(self._frozen, batch)

    def _write(self, start: int, rows: Any) -> None:
        total = self.plan.count * self.plan.views
        if self._rows is None:
            self._rows = jax.tree.map(lambda x: np.empty((total, *x.shape[1:]), x.dtype), rows)
        self._filled = min(total, start + len(rows["readable"]))
        for whole, part in zip(jax.tree.leaves(self._rows), jax.tree.leaves(rows)):
            whole[start : self._filled] = part[: self._filled - start]

    def collect(self, first: int, pending: list[Any]) -> dict[str, float]:
        for step, rows in enumerate(pending, first):
            self._write(step * self.plan.width, sharding.to_host(rows))
        return {}

    def snapshot(self) -> Any:
        return jax.tree.map(lambda x: x[: self._filled], self._rows)

    result = snapshot

    def finish(self, result: Any) -> Updates:
        data, views = self.extract.data, self.plan.views
        shape = (len(data), views) if self.extract.views else (len(data),)
        outputs = jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]), result["outputs"])
        readable = result["readable"].reshape(-1, views).all(1)
        if isinstance(data, Examples) and not readable.all():
            outputs, data = jax.tree.map(lambda x: x[readable], outputs), data[readable]
        return self.extract.then(outputs, data)


Job = FitJob | ExtractJob


def job_for(work: Fit | Extract, label: str, seed: int, config: ConfigDict, mesh: Mesh) -> Job:
    if not len(work.data):
        raise Stop(f"There are no readable images for {label}. Run `cil-jax check` on the data.")
    if isinstance(work, Fit):
        return FitJob(work, label, seed, config, mesh)
    return ExtractJob(work, label, config, mesh)
