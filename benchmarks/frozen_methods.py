"""The methods that train nothing, on CIFAR-100 in ten tasks, from one stored pass of a backbone.

The features are kept in a file, so other runs read no image. Each method's own stages and scores
then run on them, with the options of `cifar100_vit:METHOD`. Prints a line of JSON for each.
"""

import argparse
import dataclasses
import functools
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import jax
import numpy as np
from etils import epath

import cil_jax
from cil_jax import Batch, Extract, Method, Tree
from cil_jax._config import keys, loading, schema
from cil_jax._data.images.augment import normalise
from cil_jax._devices import allocator
from cil_jax._inference.evaluating import TestSet
from cil_jax._math import randomness
from cil_jax._methods import find_method
from cil_jax._models.pretrained.reading import Pretrained
from cil_jax._run.operations import training

METHODS = ("ncm", "fecam", "acil", "ranpac")
_SPLITS = ("train", "test")
_ORDER_SEED = 1993
_TASKS = 10


@dataclasses.dataclass(frozen=True)
class Rows:
    features: np.ndarray
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)

    def of_classes(self, first: int, end: int) -> "Rows":
        chosen = (self.labels >= first) & (self.labels < end)
        return Rows(self.features[chosen], self.labels[chosen])


@dataclasses.dataclass(frozen=True)
class Stored:
    """A backbone whose images are its features already."""

    feature_size: int

    def features(self, variables: Tree, images: jax.Array) -> tuple[jax.Array, Tree]:
        return images, {}


def embedded(data: Path, model: str, size: int) -> dict[str, np.ndarray]:
    """Each split's features and labels, with the classes in the protocol's order."""
    given = {"model.pretrained": model, "data.image_size": size, "data.path": str(data)}
    config = loading.override(cil_jax.load_config("photos"), given)
    with tempfile.TemporaryDirectory() as no_run:
        chosen = schema.settings_of(training.complete_config(config, epath.Path(no_run))[0])
    network = chosen.network(jax.default_backend())
    variables = jax.device_put(Pretrained(model).variables(chosen.architecture))

    @jax.jit
    def embed(variables: Tree, views: jax.Array) -> jax.Array:
        return network.features(variables, normalise(chosen.transform, views))[0]

    names = sorted(path.name for path in (data / "train").iterdir())
    names = [names[i] for i in np.random.RandomState(_ORDER_SEED).permutation(len(names))]
    stored = {}
    for split in _SPLITS:
        images = TestSet(data / split, names)
        batches = images.batches(chosen.transform)
        parts = [(np.asarray(embed(variables, views)), images.labels[at]) for views, at in batches]
        stored[split], stored[f"{split}_labels"] = map(np.concatenate, zip(*parts))
    return stored


def _updates(extract: Extract) -> Tree:
    """All of a task's rows are one batch."""
    rows: Any = extract.data
    batch = Batch(images=rows.features, labels=rows.labels, weights=np.ones(len(rows), np.float32))
    return extract.then(jax.device_get(extract.forward(extract.frozen, batch)), rows)


def accuracies(
    method: Method, options: Any, train: Rows, test: Rows, tasks: int
) -> Iterator[float]:
    """After each task, on all the classes seen."""
    network = Stored(train.features.shape[1])
    state: dict[str, Tree] = {"model": {"backbone": {}}}
    for index, labels in enumerate(np.array_split(np.unique(train.labels), tasks)):
        seen = int(labels[-1]) + 1
        task: Any = SimpleNamespace(
            index=index,
            network=network,
            options=options,
            seen_classes=seen,
            padded_classes=seen,
            train=train.of_classes(labels[0], seen),
            rng=functools.partial(randomness.generator, 0, index),
        )
        for stage in method.stages(task):
            if stage.__name__ != "train":  # That one only brings the backbone.
                work = stage(task, state)
                state |= _updates(work) if isinstance(work, Extract) else work
        known = test.of_classes(0, seen)
        logits = method.scores(network, method.model(state), known.features)[method.variants[0]]
        yield 100 * float(np.mean(logits.argmax(1) == known.labels))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with train/<class>/ and test/<class>/")
    parser.add_argument("store", type=Path, help="a folder for the features")
    parser.add_argument("--model", default="facebook/dinov2-small")
    parser.add_argument("--image_size", type=int, default=224)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    flags = parser.parse_args()
    allocator.keep_freed_memory()
    file = flags.store / f"{flags.data.name}_{Path(flags.model).name}_{flags.image_size}.npz"
    if not file.exists():
        flags.store.mkdir(parents=True, exist_ok=True)
        np.savez(file, **embedded(flags.data, flags.model, flags.image_size))
    stored = np.load(file)
    train, test = (Rows(stored[split], stored[f"{split}_labels"]) for split in _SPLITS)
    for name in flags.methods:
        method = find_method(name)
        config = keys.flatten(cil_jax.load_config(f"cifar100_vit:{name}"))
        steps = list(accuracies(method, schema.options_of(method, config), train, test, _TASKS))
        print(json.dumps({"method": name, "mean": np.mean(steps), "steps": steps}), flush=True)


if __name__ == "__main__":
    main()
