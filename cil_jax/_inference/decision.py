"""One decision rule of a finished run, as a pure function from pixels to logits."""

import functools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax import Array

from cil_jax._config.settings import computing
from cil_jax._data.augment import normalise
from cil_jax._engine.method import Method
from cil_jax._errors import InputError, did_you_mean
from cil_jax._math.trees import Tree
from cil_jax._run.folder import FinishedRun

BATCH = 32


def _first_new_label(tasks: list[list[int]], new_since: int) -> int:
    if len(tasks) == 1:
        raise InputError("This run has no added classes to balance. Leave the balance at 0.")
    if not isinstance(new_since, int | np.integer) or not 0 < abs(new_since) < len(tasks):
        raise InputError(
            f"new_since can't be {new_since!r}. Give a step from 1 to {len(tasks) - 1}."
        )
    first = max(map(max, tasks[:new_since])) + 1
    if first > max(map(max, tasks)):
        raise InputError(
            f"No class is new since step {new_since}: only known ones were added. Give an earlier "
            "new_since, or leave the balance at 0."
        )
    return first


class Decision:
    """It computes in float32 on every platform, so that an export can agree with it."""

    def __init__(
        self,
        run: FinishedRun,
        method: Method,
        variant: str | None = None,
        balance: float = 0,
        new_since: int = 1,
    ) -> None:
        settings = run.manifest.settings
        variants = method.variants
        self._method = method
        self.classes = run.manifest.classes
        self.transform = settings.transform
        self.variant = variants[0] if variant is None else variant
        if self.variant not in variants:
            hint = did_you_mean(self.variant, variants)
            raise InputError(f"A {settings.method} run has no variant {variant!r}. {hint}")
        if not isinstance(balance, int | float | np.number) or not math.isfinite(balance):
            raise InputError(f"balance can't be {balance!r}. Give a number, such as 1.5 or -1.")
        self.balance = balance
        self._offsets = np.zeros(len(self.classes), np.float32)
        if balance or new_since != 1:
            self._offsets[_first_new_label(run.manifest.tasks, new_since) :] = balance
        self.weights = method.narrowed(method.model(run.state), self.variant)
        self._network = settings.network(jax.default_backend(), "float32")
        self._compiled = jax.jit(self.apply)

    def apply(self, weights: Tree, pixels: Array, exportable: bool = False) -> Array:
        """Logits of uint8 [batch, size, size, 3]."""
        network = computing(self._network, exportable=exportable)
        scores = self._method.scores(network, weights, normalise(self.transform, pixels))
        return scores[self.variant] + self._offsets

    @functools.cached_property
    def _on_device(self) -> Tree:
        return jax.device_put(self.weights)

    def logits(self, views: np.ndarray) -> np.ndarray:
        found = [np.zeros((0, len(self.classes)), np.float32)]
        width = 1 if len(views) == 1 else BATCH  # Each width compiles once.
        for start in range(0, len(views), BATCH):
            part = views[start : start + BATCH]
            with jax.default_matmul_precision("highest"):
                logits = self._compiled(self._on_device, np.resize(part, (width, *part.shape[1:])))
            found.append(np.asarray(logits)[: len(part)])
        return np.concatenate(found)

    def each(
        self, items: Sequence[Any], view: Callable[[Any], np.ndarray | str]
    ) -> Iterator[np.ndarray | str]:
        """Each item's logits in order; where `view` gives a reason for failing, that reason."""
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
            for start in range(0, len(items), 4 * BATCH):
                views = list(pool.map(view, items[start : start + 4 * BATCH]))
                logits = iter(self.logits(np.array([v for v in views if not isinstance(v, str)])))
                yield from [v if isinstance(v, str) else next(logits) for v in views]


def softmax(logits: np.ndarray) -> np.ndarray:
    exponentials = np.exp(logits - logits.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)
