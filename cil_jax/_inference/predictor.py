"""One decision rule of a finished run, as a pure function from pixels to logits."""

import functools
import hashlib
import math
import numbers
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.stages import Wrapped

from cil_jax._config.schema import computing
from cil_jax._data import examples, memory
from cil_jax._data.images.augment import normalise
from cil_jax._devices import sharding
from cil_jax._devices.sharding import REPLICATED, SHARDED
from cil_jax._engine.method import FAMILIARITY, Method
from cil_jax._errors import InputError, did_you_mean
from cil_jax._math.trees import Tree
from cil_jax._run.output_classes import lead_over_retired, outputs_of
from cil_jax._run.store.learned_images import Learned, learned_by
from cil_jax._run.store.run_folder import FinishedRun
from cil_jax._run.task_data import KEPT

BATCH = 32  # On each device.


class Scored(NamedTuple):
    logits: np.ndarray  # [batch, classes]
    rating: np.ndarray  # [batch]: the method's own familiarity, or else its top logit.
    lead: np.ndarray | None = None  # [batch]: over the retired classes, if there are any.


def finite(name: str, value: object) -> float:
    if not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise InputError(f"{name} can't be {value!r}. Give a number, such as 1.5 or -1.")
    return float(value)


def _local_mesh() -> Mesh:
    """The devices of this host alone, since only the first host of a cluster judges a run."""
    return Mesh(np.array(sharding.all_devices().local_devices), (sharding.AXIS,))


def _compile(function: Callable[[Tree, Array], Tree], mesh: Mesh) -> Wrapped:
    """Each device runs `function(weights, pixels)` on its share of a batch."""
    return sharding.jit_shard_map(function, mesh, (REPLICATED, SHARDED), SHARDED)


def _in_batches(compiled: Wrapped, mesh: Mesh, weights: Tree, views: np.ndarray) -> Tree:
    """Runs whole batches, and then one image on each device: so two programs serve any count."""
    batch = BATCH * mesh.size
    whole = len(views) - len(views) % batch
    starts = [*range(0, whole, batch), *range(whole, len(views), mesh.size)]
    parts = (sharding.split(part, mesh) for part in np.split(views, starts[1:]))
    with jax.default_matmul_precision("highest"):
        found = jax.device_get([compiled(weights, part) for part in parts])
    return jax.tree.map(lambda *arrays: np.concatenate(arrays)[: len(views)], *found)


class Predictor:
    """Runs a model on every device of this host, for all that follows training.

    It computes in float32 on every platform, so that an export can agree with it. A setting that
    is None is the one saved with the run.
    """

    def __init__(
        self,
        run: FinishedRun,
        method: Method,
        variant: str | None = None,
        balance: float | None = None,
        new_since: int | None = None,
        threshold: float | None = None,
    ) -> None:
        manifest = run.manifest
        settings = manifest.settings
        saved = manifest.serving
        self.run = run
        self.method = method
        self.classes = manifest.shown
        self.outputs = outputs_of(manifest.groups, len(manifest.classes))
        self.transform = settings.transform
        self.variant = method.variants[0] if variant is None else variant
        if self.variant not in method.variants:
            hint = did_you_mean(self.variant, method.variants)
            raise InputError(f"A {settings.method} run has no variant {variant!r}. {hint}")
        self.balance = finite("balance", saved.get("balance", 0) if balance is None else balance)
        threshold = saved.get("threshold", 0) if threshold is None else threshold
        self.threshold = finite("threshold", threshold)
        new_since = saved.get("new_since", 1) if new_since is None else new_since
        self._offsets = np.zeros(len(self.classes), np.float32)
        if self.balance or new_since != 1:
            is_new = self.outputs.members[:, 0] >= manifest.first_new_label(new_since)
            self._offsets[is_new] = self.balance
        self.weights = method.narrowed(method.model(run.state), self.variant)
        self._network = settings.network(jax.default_backend(), "float32")
        self._retired = np.array([i for labels in manifest.retired.values() for i in labels], int)
        self._mesh = _local_mesh()
        self._compiled = _compile(self.apply, self._mesh)
        self._compiled_features = _compile(self._features, self._mesh)

    def apply(
        self, weights: Tree, pixels: Array, exportable: bool = False
    ) -> tuple[Array, Array, Array | None]:
        """The fields of `Scored`, for uint8 [batch, size, size, 3]."""
        network = computing(self._network, exportable=exportable)
        scores = self.method.scores(network, weights, normalise(self.transform, pixels))
        logits = self.outputs.logits(scores[self.variant])
        rating = scores[FAMILIARITY] if self.method.rates_familiarity else logits.max(1)
        lead = lead_over_retired(logits, scores[self.variant], self._retired)
        return logits + self._offsets, rating, lead

    def _features(self, weights: Tree, pixels: Array) -> Array:
        return self.method.features(self._network, weights, normalise(self.transform, pixels))

    @functools.cached_property
    def _on_devices(self) -> Tree:
        return sharding.replicate(self.weights, self._mesh)

    @property
    def megabytes(self) -> float:
        return sum(leaf.nbytes for leaf in jax.tree.leaves(self.weights)) / 1e6

    @functools.cached_property
    def learned(self) -> Learned:
        self.run.require_in_place()
        return learned_by(self.run)

    def scored(self, views: np.ndarray) -> Scored:
        if not len(views):
            return Scored(np.zeros((0, len(self.classes)), np.float32), np.zeros(0, np.float32))
        return Scored(*_in_batches(self._compiled, self._mesh, self._on_devices, views))

    @property
    def has_features(self) -> bool:
        """A method of the user's own may have none."""
        with suppress(InputError):
            return self.features(np.zeros(0)).shape[1] > 0
        return False

    def features(self, views: np.ndarray) -> np.ndarray:
        """Float32 [views, features]."""
        if not len(views):
            one = np.zeros((1, *[self.transform.view_size] * 2, 3), np.uint8)
            width = jax.eval_shape(self._features, self.weights, one).shape[1]
            return np.zeros((0, width), np.float32)
        return _in_batches(self._compiled_features, self._mesh, self._on_devices, views)

    def kept(self, split: int) -> tuple[np.ndarray, np.ndarray]:
        """The test views that the run keeps of a held-out split, and their classes."""
        if any(name.startswith(KEPT[split]) for name in self.run.state):
            self.run.require_in_place()
        held = memory.recall(self.run.state, len(self.run.manifest.tasks) - 1, KEPT[split])
        if not len(held):
            return np.zeros((0, *[self.transform.view_size] * 2, 3), np.uint8), held.labels
        held = held.shuffled(KEPT[split])
        return examples.column(held, "pixels"), self.outputs.of_label[held.labels]


def scoring_together(predictors: Sequence[Predictor]) -> Callable[[np.ndarray], list[Scored]]:
    """Scores views under each predictor. What they compute alike, such as a trunk, runs once.

    Equal weights become one argument of one program, whose compiler then merges the equal work.
    """
    if len(predictors) == 1:
        return lambda views: [predictors[0].scored(views)]
    distinct: dict[tuple[object, ...], tuple[int, np.ndarray]] = {}

    def place(leaf: np.ndarray) -> int:
        key = leaf.shape, leaf.dtype, hashlib.sha256(leaf.tobytes()).digest()
        return distinct.setdefault(key, (len(distinct), leaf))[0]

    places = [jax.tree.map(place, predictor.weights) for predictor in predictors]
    mesh = _local_mesh()
    arrays = sharding.replicate([leaf for _, leaf in distinct.values()], mesh)

    def apply(arrays: list[Array], pixels: Array) -> list[tuple[Array, Array, Array | None]]:
        weights = jax.tree.map(arrays.__getitem__, places)
        return [predictor.apply(own, pixels) for predictor, own in zip(predictors, weights)]

    compiled = _compile(apply, mesh)
    return lambda views: [Scored(*each) for each in _in_batches(compiled, mesh, arrays, views)]


def softmax(logits: np.ndarray) -> np.ndarray:
    exponentials = np.exp(logits - logits.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)
