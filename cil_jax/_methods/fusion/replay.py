"""Stage II by replay: one combiner, fitted to features sampled from stored class statistics."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from threadpoolctl import threadpool_limits

from cil_jax import (
    NEVER,
    Batch,
    Examples,
    Extract,
    Fit,
    Recipe,
    Stage,
    State,
    Table,
    Task,
    Tree,
    Updates,
    cross_entropy,
    heads,
    herd,
    named,
    padded,
)
from cil_jax._methods.fusion import gaussians, rules, scoring, selection
from cil_jax._methods.fusion.options import Options

_MOST_IMAGES = 1000  # Of a class, in its statistics.
_DRAWS = 32  # For each class of a batch.
_CLASSES_IN_A_BATCH = 256
# The loss is a mean over classes, so the rate grows with a batch's, and the decay falls with all.
_RATE_FOR_EACH_CLASS = 1 / 400
_POWER = 0.8
_MET_SHARE = 0.1  # Of the penalty, on the branches whose statistics a class has.
_OFFSETS = np.arange(-24, 33, dtype=np.float32) / 4


class Start(NamedTuple):
    """The concatenated heads, in whitened coordinates, to which the fit adds a change."""

    weight: np.ndarray  # [slots, branches * dim]
    bias: np.ndarray
    penalties: np.ndarray  # [slots, branches]
    taught: np.ndarray  # [slots]
    pooling: rules.Pooling


class _Candidate(NamedTuple):
    """A fitted rule, before its offset is chosen."""

    head: rules.Rule
    power: np.ndarray
    branches: np.ndarray  # Only its length is read.
    imported: np.ndarray  # [slots]. Raw features aren't stored, but that head's logits are.
    pooling: rules.Pooling
    novel: np.ndarray  # [classes]


def _kept(state: State, tasks: range) -> list[tuple[int, gaussians.Statistics]]:
    names = sorted(name for name in state if name.startswith("statistics/"))
    return [
        (task, gaussians.Statistics(**state[name]))
        for task in tasks
        for name in names
        if name.split("/")[1] == str(task)
    ]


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
        labels = np.setdiff1d(labels, block.labels)
    if not len(labels) or task.index < task.first_readable:
        return {}
    data = task.train[np.isin(task.train.labels, labels)].first_of_each_class(_MOST_IMAGES)
    dim = task.network.feature_size

    def keep(features: np.ndarray, data: Examples) -> Updates:
        if not len(data):
            return {}
        power = _power(state)
        joined = features.reshape(*features.shape[:2], -1)
        joined = gaussians.raised(joined, float(power), dim)
        with threadpool_limits(1):  # The products are thin, and threads only wait for each other.
            block = gaussians.describe(joined, data.labels, task.options.replay.rank)
        means = padded(
            joined.mean(1), len(data), rules.padded_shape(task)[1] if task.index else dim
        )
        chosen = data[herd(means, data.labels, task.quota, repeats=False)]
        return {
            f"statistics/{task.index}/{labels[0]:06d}": block._asdict(),
            "statistics/power": power,
            "herded": np.concatenate([state.get("herded", np.zeros(0, int)), chosen.ids]),
        }

    return scoring.extract(task, state, data, 0, keep, *scoring.views_of(task)) if len(data) else {}


def sampled_logits(weight: Array, bias: Array, batch: Batch, along: Array, noise: Array) -> Array:
    """Logits [classes, draws, slots] of samples that are never built.

    All classes share the normal numbers `along` [draws, rank] and `noise` [draws, branches, dim],
    so each is projected once.
    """
    basis = heads.project(batch["basis"], weight)
    blocks = jnp.einsum("mbk,sbk->bms", noise, weight.reshape(-1, *noise.shape[1:]))
    spread = jnp.einsum("mr,crs->cms", along, basis[:, 1:])
    return basis[:, :1] + bias + spread + jnp.einsum("cb,bms->cms", batch["scales"], blocks)


def loss(params: Tree, stats: Tree, start: Start, batch: Batch) -> tuple[Array, Tree]:
    _, rows, width = batch["basis"].shape
    change = params["weight"]
    rank = rows - 1
    # In this order, padding the width leaves the other numbers as they are.
    half = jax.random.normal(jax.random.wrap_key_data(batch.key), (rank + width, _DRAWS // 2)).T
    draws = jnp.concatenate([half, -half])  # Opposite pairs cancel most of the sampling error.
    logits = sampled_logits(
        start.weight + change * start.taught[:, None],
        start.bias + params["bias"] * start.taught,
        batch,
        draws[:, :rank],
        draws[:, rank:].reshape(_DRAWS, start.penalties.shape[1], -1),
    )
    pooled = rules.pool_slots(start.pooling, logits.reshape(-1, logits.shape[2]))
    losses = cross_entropy(pooled, jnp.repeat(batch.labels, _DRAWS))
    squares = jnp.sum(change.reshape(*start.penalties.shape, -1) ** 2, -1)
    return losses.reshape(-1, _DRAWS).mean(1) + jnp.sum(start.penalties * squares) / 2, stats


def _classes(task: Task, state: State, draw: int) -> tuple[Table, gaussians.Whitening]:
    """A row for each class of each task that has both statistics and exemplars."""
    data = scoring.exemplars(task, state, draw)
    owners = data.tasks * task.seen_classes + data.labels
    kept = []
    keys = []
    for index, block in _kept(state, range(task.index + 1)):
        present = np.isin(index * task.seen_classes + block.labels, owners)
        kept.append(gaussians.Statistics(*(values[present] for values in block)))
        keys.append(index * task.seen_classes + block.labels[present])
    wanted = np.concatenate(keys)
    known, groups, counts = np.unique(owners, return_inverse=True, return_counts=True)
    rows = np.searchsorted(known, wanted)
    dim = task.network.feature_size
    features = scoring.stored(task, state, scoring.shelf_of(task), data, "features")
    features = gaussians.raised(features, float(_power(state)), dim)
    space, means = gaussians.whitening(features, groups)
    found = gaussians.class_gaussians(kept, space, means[rows], counts[rows], dim)
    slots, width = rules.padded_shape(task)
    basis = padded(found.basis, *found.basis.shape[:2], width)
    scales = padded(found.scales, len(basis), len(task.padded_tasks))
    plain = {"scales": scales, "labels": (wanted % task.seen_classes).astype(np.int32)}
    return Table({"basis": basis[:, None]}, plain, planned_rows=slots), space


def fit(task: Task, state: State, draw: int) -> Fit:
    options: Options = task.options
    table, space = _classes(task, state, draw)
    plain = rules.concatenation(task, state)
    weight = plain["weight"]
    if (raw := plain.get("raw")) is not None:
        # Statistics are of features at one length, so samples get the mean one.
        weight[:, : raw.shape[1]] += raw * state["feature_length"] / heads.RADIUS
    batch = min(len(table), _CLASSES_IN_A_BATCH)
    rate = batch * _RATE_FOR_EACH_CLASS
    decay = options.replay.penalty / len(table)
    unmet = rules.slot_tasks(task.tasks)[:, None] < np.arange(len(task.tasks))
    slots, width = rules.padded_shape(task)
    penalties = np.float32((1 - _MET_SHARE) * decay) * unmet
    recipe = Recipe(
        options.replay.epochs, batch, rate, "smooth_cosine", weight_decay=_MET_SHARE * decay
    )

    def keep(params: Tree, _: Tree) -> Updates:
        real = {name: x[tuple(map(slice, plain[name].shape))] for name, x in params.items()}
        change = dict(zip(("weight", "bias"), space.on_features(**real)))
        return {f"change/{draw}": change}

    return Fit(
        data=table,
        params={
            "weight": np.zeros((slots, width), np.float32),
            "bias": np.zeros(slots, np.float32),
        },
        frozen=Start(
            weight=padded(weight @ space.lower, slots, width),
            bias=padded(plain["bias"] + weight @ space.centre, slots, fill=NEVER),
            penalties=padded(penalties, slots, len(task.padded_tasks)),
            taught=padded(np.isin(np.concatenate(task.tasks), table.plain["labels"]), slots),
            pooling=rules.pooling_of(task.tasks, options.pooling),
        ),
        loss=loss,
        recipe=recipe,
        least_batch=min(slots, _CLASSES_IN_A_BATCH) if task.static_shapes else 0,
        then=keep,
    )


def _correct(candidate: Tree, batch: Batch) -> Array:
    features = batch["features"].reshape(len(batch.labels), len(candidate.branches), -1)
    slots = heads.linear(candidate.head, rules.rule_inputs(features, candidate.power))
    slots += batch["logits"] * candidate.imported
    logits = rules.pool_slots(candidate.pooling, slots)[:, None]
    return (logits + _OFFSETS[:, None] * candidate.novel).argmax(2) == batch.labels[:, None]


def select(task: Task, state: State) -> Extract | Updates:
    dev = scoring.scored_dev(task, state)

    def choose(correct: np.ndarray, _: object = None) -> Updates:
        best = selection.smoothed_best(scoring.criteria(task, correct, dev), _OFFSETS)
        return {"notes": {variant: {"offset": at} for variant, at in zip(rules.VARIANTS, best)}}

    if not len(dev):
        return choose(np.zeros((0, len(_OFFSETS)), bool))
    plain = rules.concatenation(task, state)
    change = state["change/0"]
    slots, width = rules.padded_shape(task)
    pooling = rules.pooling_of(task.tasks, task.options.pooling)
    candidate = _Candidate(
        head={
            "weight": padded(plain["weight"] + change["weight"], slots, width),
            "bias": padded(change["bias"], slots, fill=NEVER),
        },
        power=_power(state),
        branches=np.arange(len(task.padded_tasks)),
        imported=(rules.slot_tasks(task.padded_tasks) == 0) & ("raw" in plain),
        pooling=pooling,
        novel=np.arange(task.seen_classes if pooling else slots) >= len(task.tasks[0]),
    )
    table = scoring.table(task, state, scoring.DEV, dev)
    return Extract(data=table, forward=_correct, frozen=candidate, then=choose)


def publish(task: Task, state: State) -> Updates:
    plain = rules.concatenation(task, state) | {"power": _power(state)}
    novel = np.concatenate(task.tasks) >= len(task.tasks[0])
    draws = range(task.options.seeds)
    chosen = {}
    for draw in draws:
        rule = plain | {name: plain[name] + x for name, x in state[f"change/{draw}"].items()}
        for variant, note in state["notes"].items():
            name = f"{variant}#{draw}" if draw else variant
            chosen[name] = rule | {"bias": rule["bias"] + note["offset"] * novel}
    return rules.publish(task, state, chosen) | {f"change/{draw}": None for draw in draws}


def stages(task: Task) -> list[Stage]:
    """Classes are measured in groups, whose features take a quarter of the budget at most."""
    options: Options = task.options
    labels = task.tasks[-1]
    _, views = scoring.views_of(task)
    branches = len(task.padded_tasks) if task.index else 1
    class_bytes = 4 * _MOST_IMAGES * views * branches * task.network.feature_size
    in_a_group = max(1, options.grid_bytes // 4 // class_bytes)
    groups = np.array_split(labels, math.ceil(len(labels) / in_a_group))
    listed = [
        named(f"statistics#{part}" if part else "statistics", measure, labels=group)
        for part, group in enumerate(groups)
    ]
    listed += scoring.stages(task)
    if not task.index:
        return [*listed, rules.publish_base]
    fits = [named(f"replay{draw or ''}", fit, draw=draw) for draw in range(options.seeds)]
    return [*listed, *fits, select, publish]
