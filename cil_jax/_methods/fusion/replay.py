"""Stage II by replay: one combiner, fitted to features sampled from stored class statistics."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from threadpoolctl import threadpool_limits

from cil_jax._data import examples, memory
from cil_jax._data.examples import Examples
from cil_jax._data.feeds import Batch, Table
from cil_jax._engine.stages import Extract, Fit, Stage, State, Task, Updates, named
from cil_jax._math import herding
from cil_jax._math.heads import RADIUS, linear, project
from cil_jax._math.losses import cross_entropy
from cil_jax._math.recipes import Recipe
from cil_jax._methods.fusion import gaussians, rules, scoring, selection

_MOST_IMAGES = 1000  # Of a class, in its statistics.
_DRAWS = 32  # For each class of a batch.
_CLASSES_IN_A_BATCH = 256
# The loss is a mean over classes, so the rate grows with a batch's, and the decay falls with all.
_RATE_FOR_EACH_CLASS = 1 / 400
_POWER = 0.8
_MET_SHARE = 0.1  # Of the penalty, on the branches whose statistics a class has.
_OFFSETS = np.arange(-24, 33, dtype=np.float32) / 4


def _kept(state: State, tasks: range) -> list[tuple[int, gaussians.Statistics]]:
    names = sorted(name for name in state if name.startswith("statistics/"))
    return [(t, state[name]) for t in tasks for name in names if name.split("/")[1] == str(t)]


def _power(state: State) -> np.ndarray:
    """The one that the run's statistics were taken with."""
    if "statistics/power" in state:
        return state["statistics/power"]
    # An imported head reads raw features, which the samples must be able to stand for.
    plain = "bias" in state["head/0"] or any(name.startswith("statistics/") for name in state)
    return np.array(1 if plain else _POWER, np.float32)


def measure(task: Task, state: State, labels: np.ndarray) -> Extract | Updates:
    """Keeps the statistics of some of this task's classes, and herds their exemplars."""
    for _, block in _kept(state, range(task.index, task.index + 1)):
        labels = np.setdiff1d(labels, block["labels"])
    if not len(labels) or task.index < task._first_readable:
        return {}
    data = memory.first_of_each_class(task.train[np.isin(task.train.labels, labels)], _MOST_IMAGES)

    def keep(features: np.ndarray, data: Examples) -> Updates:
        if not len(data):
            return {}
        power, dim = _power(state), features.shape[-1]
        joined = gaussians.raised(features.reshape(*features.shape[:2], -1), float(power), dim)
        with threadpool_limits(1):  # The products are thin, and threads only wait for each other.
            block = gaussians.describe(joined, data.labels, task.config.fusion.replay.rank)
        quota = memory.quota(task.config, task.seen_classes)
        chosen = data[herding.herd(joined.mean(1), data.labels, quota, repeats=False)]
        herded = np.concatenate([state.get("herded", np.zeros(0, int)), examples.ids_of(chosen)])
        name = f"statistics/{task.index}/{labels[0]:06d}"
        return {name: block, "statistics/power": power, "herded": herded}

    kind, views = scoring.views_of(task)
    return scoring.extract(task, state, data, 0, keep, kind=kind, views=views) if len(data) else {}


def sampled_logits(weight: Array, bias: Array, batch: Batch, along: Array, noise: Array) -> Array:
    """Logits [classes, draws, slots] of samples that are never built.

    All classes share the normal numbers `along` [draws, rank] and `noise` [draws, branches, dim],
    so each is projected once.
    """
    basis = project(batch["basis"], weight)
    blocks = jnp.einsum("mbk,sbk->bms", noise, weight.reshape(-1, *noise.shape[1:]))
    spread = jnp.einsum("mr,crs->cms", along, basis[:, 1:])
    return basis[:, :1] + bias + spread + jnp.einsum("cb,bms->cms", batch["scales"], blocks)


def loss(params: Any, stats: Any, frozen: Any, batch: Batch) -> Any:
    (_, rows, width), branches = batch["basis"].shape, batch["scales"].shape[1]
    half = jax.random.normal(
        jax.random.wrap_key_data(batch["key"]), (_DRAWS // 2, width + rows - 1)
    )
    draws = jnp.concatenate([half, -half])  # Opposite pairs cancel most of the sampling error.
    logits = sampled_logits(
        frozen["weight"] + params["weight"] * frozen["taught"][:, None],
        frozen["bias"] + params["bias"] * frozen["taught"],
        batch,
        draws[:, width:],
        draws[:, :width].reshape(_DRAWS, branches, -1),
    )
    pooled = rules.pool_slots(frozen["pooling"], logits.reshape(-1, logits.shape[2]))
    losses = cross_entropy(pooled, jnp.repeat(batch["labels"], _DRAWS))
    squares = jnp.sum(params["weight"].reshape(*frozen["penalties"].shape, -1) ** 2, -1)
    return losses.reshape(-1, _DRAWS).mean(1) + jnp.sum(frozen["penalties"] * squares) / 2, stats


def _classes(task: Task, state: State, draw: int) -> tuple[Table, gaussians.Whitening]:
    """A row for each class of each task that has both statistics and exemplars."""
    data, kept, keys = scoring.exemplars(task, state, draw), [], []
    owners = examples.tasks_of(data) * task.seen_classes + data.labels
    for index, block in _kept(state, range(task.index + 1)):
        present = np.isin(index * task.seen_classes + block["labels"], owners)
        kept.append({name: values[present] for name, values in block.items()})
        keys.append(index * task.seen_classes + kept[-1]["labels"])
    wanted = np.concatenate(keys)
    known, groups, counts = np.unique(owners, return_inverse=True, return_counts=True)
    features = scoring.stored(task, state, scoring.shelf_of(task), data, "features")
    rows, dim = np.searchsorted(known, wanted), task.network.feature_size
    features = gaussians.raised(features, float(_power(state)), dim)
    space, means = gaussians.whitening(features, groups)
    found = gaussians.class_gaussians(kept, space, means[rows], counts[rows], dim)
    plain = {"scales": found["scales"], "labels": (wanted % task.seen_classes).astype(np.int32)}
    return Table({"basis": found["basis"][:, None]}, plain), space


def fit(task: Task, state: State, draw: int) -> Fit:
    options, plain = task.config.fusion, rules.concatenation(task, state)
    (table, space), weight = _classes(task, state, draw), plain["weight"]
    if "raw" in plain:  # Statistics are of features at one length, so samples get the mean one.
        weight[:, : plain["raw"].shape[1]] += plain["raw"] * state["feature_length"] / RADIUS
    batch, decay = min(len(table), _CLASSES_IN_A_BATCH), options.replay.penalty / len(table)
    rate = batch * _RATE_FOR_EACH_CLASS
    unmet = rules.slot_tasks(task.tasks)[:, None] < np.arange(len(task.tasks))

    def keep(params: Any, _: Any) -> Updates:
        change = dict(zip(("weight", "bias"), space.on_features(params["weight"], params["bias"])))
        return {f"change/{draw}": change}

    return Fit(
        data=table,
        params={name: np.zeros_like(plain[name]) for name in ("weight", "bias")},
        frozen={
            "weight": weight @ space.lower,
            "bias": plain["bias"] + weight @ space.centre,
            "penalties": np.float32((1 - _MET_SHARE) * decay) * unmet,
            "taught": np.isin(np.concatenate(task.tasks), table.plain["labels"]),
            "pooling": rules.pooling_of(task.tasks, options.pooling),
        },
        loss=loss,
        recipe=Recipe(
            options.replay.epochs, batch, rate, "smooth_cosine", weight_decay=_MET_SHARE * decay
        ),
        then=keep,
    )


def _correct(frozen: Any, batch: Batch) -> Array:
    features = batch["features"].reshape(len(batch["labels"]), len(frozen["branches"]), -1)
    slots = linear(frozen, rules.rule_inputs(features, frozen["power"]))
    slots += batch["logits"] * frozen["imported"]
    logits = rules.pool_slots(frozen["pooling"], slots)[:, None]
    return (logits + _OFFSETS[:, None] * frozen["novel"]).argmax(2) == batch["labels"][:, None]


def select(task: Task, state: State) -> Extract | Updates:
    dev = scoring.scored_dev(task, state)

    def choose(correct: np.ndarray, _: Any = None) -> Updates:
        best = selection.smoothed_best(scoring.merits(task, correct, dev), _OFFSETS)
        return {"notes": {variant: {"offset": at} for variant, at in zip(rules.VARIANTS, best)}}

    if not len(dev):
        return choose(np.zeros((0, len(_OFFSETS)), bool))
    plain = rules.concatenation(task, state)
    frozen = state["change/0"] | {
        "weight": plain["weight"] + state["change/0"]["weight"],
        "power": _power(state),
        "branches": np.arange(len(task.tasks)),
        # Raw features aren't stored, but the imported head's logits are.
        "imported": (rules.slot_tasks(task.tasks) == 0) & ("raw" in plain),
        "pooling": rules.pooling_of(task.tasks, task.config.fusion.pooling),
        "novel": np.arange(task.seen_classes) >= len(task.tasks[0]),
    }
    table = scoring.table(task, state, scoring.DEV, dev)
    return Extract(data=table, forward=_correct, frozen=frozen, then=choose)


def publish(task: Task, state: State) -> Updates:
    plain = rules.concatenation(task, state) | {"power": _power(state)}
    novel = np.concatenate(task.tasks) >= len(task.tasks[0])
    draws, chosen = range(task.config.fusion.seeds), {}
    for draw in draws:
        rule = plain | {name: plain[name] + x for name, x in state[f"change/{draw}"].items()}
        for variant, note in state["notes"].items():
            name = f"{variant}#{draw}" if draw else variant
            chosen[name] = rule | {"bias": rule["bias"] + note["offset"] * novel}
    return rules.publish(task, state, chosen) | {f"change/{draw}": None for draw in draws}


def stages(task: Task) -> list[Stage]:
    """Classes are measured in groups, whose features take a quarter of the budget at most."""
    options, labels = task.config.fusion, task.tasks[-1]
    each = (
        4 * _MOST_IMAGES * scoring.views_of(task)[1] * len(task.tasks) * task.network.feature_size
    )
    groups = np.array_split(labels, -(-len(labels) // max(1, options.grid_bytes // 4 // each)))
    listed = [
        named(f"statistics#{part}" if part else "statistics", measure, labels=group)
        for part, group in enumerate(groups)
    ]
    listed += scoring.stages(task)
    if not task.index:
        return [*listed, rules.publish_base]
    fits = [named(f"replay{draw or ''}", fit, draw=draw) for draw in range(options.seeds)]
    return [*listed, *fits, select, publish]
