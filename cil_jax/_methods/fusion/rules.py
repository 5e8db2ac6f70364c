"""Inference. Every combiner is linear in the branches' features, so each is stored as one map.

A rule is {"weight": [slots, branches * dim], "bias": [slots]} on the features at length 4. With
an imported linear head it also has "raw" [slots, dim], on branch 0's unnormalised feature. With a
"power", the features are first raised to it.
"""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from cil_jax import Batch, Branching, State, Task, Tree, Updates, Variables, heads, largest, padded
from cil_jax._methods.fusion import imported

VARIANTS = ("best_all", "best_balanced", "best_avg")
Rule = dict[str, np.ndarray]
Pooling = Mapping[str, np.ndarray]  # "slots" [classes, most slots], and for a mean their "shares".
# An imported head is scaled so that its winning logit leads its mean one by this, on average:
# what a cosine head gives at a cosine of one half.
_TYPICAL_LEAD = heads.RADIUS**2 / 2


def stacked_branches(state: State, tasks: Sequence[int], count: int = 0) -> Tree:
    """With a `count`, the stack is built as `padded_branches` would pad it, in one copy."""

    def stack(*leaves: np.ndarray) -> np.ndarray:
        whole = np.zeros((count or len(tasks), *leaves[0].shape), leaves[0].dtype)
        np.stack(leaves, out=whole[: len(tasks)])
        return whole

    return {
        "trunk": state["trunk"],
        "branches": jax.tree.map(stack, *(state[f"branch/{task}"] for task in tasks)),
        # These give the stack its length when the split leaves a branch no layers.
        "tasks": stack(*np.array(tasks, np.int32)),
    } | ({"real_branches": np.int32(len(tasks))} if count else {})


def padded_branches(stack: Tree, count: int) -> Tree:
    """A stack of `count` branches, of which only the real ones are run."""
    longer = jax.tree.map(lambda x: padded(x, count), {k: stack[k] for k in ("branches", "tasks")})
    return stack | longer | {"real_branches": np.int32(len(stack["tasks"]))}


def branch_features(network: Branching, model: Tree, batch: Batch) -> Array:
    """Raw pooled features [batch, branches, dim]: the trunk once, then the stack of branches."""
    shared, _ = network.taps(model["trunk"], batch.images)

    def pooled(branch: tuple[Variables, Array]) -> Array:
        taps, _ = network.taps(branch[0], shared[-1])
        return network.pool(taps[-1])

    stack = model["branches"], model["tasks"]
    if "real_branches" not in model:
        return lax.map(pooled, stack).swapaxes(0, 1)

    def fill(index: Array, features: Array) -> Array:
        return features.at[:, index].set(pooled(jax.tree.map(lambda x: x[index], stack)))

    blank = jnp.zeros((len(batch.images), len(model["tasks"]), network.feature_size))
    return lax.fori_loop(0, model["real_branches"], fill, blank)


def head_logits(head: Mapping[str, np.ndarray], features: np.ndarray) -> np.ndarray:
    """A head's logits for its branch's raw features [..., dim], on the host."""
    # Unlike `@`, tensordot makes one large product of a stack of small ones.
    if "bias" in head:
        return np.tensordot(features, head["weight"].T, 1) + head["bias"]
    return np.tensordot(heads.on_sphere(features), heads.on_sphere(head["weight"]).T, 1)


def reconciled(head: Mapping[str, np.ndarray], features: np.ndarray) -> dict[str, np.ndarray]:
    """A linear head at the cosine heads' scale. It ranks its own classes as before."""
    centred = {name: values - values.mean(0) for name, values in head.items()}
    lead = head_logits(centred, features).max(-1).mean()
    scale = np.float32(_TYPICAL_LEAD / lead if lead > 0 else 1)
    return {name: scale * values for name, values in centred.items()}


def head_of(state: State, task: int, step: int) -> Mapping[str, np.ndarray]:
    if step and not task and "reconciled_head" in state:
        return state["reconciled_head"]
    return state[f"head/{task}"]


def concatenation(task: Task, state: State) -> Rule:
    """The rule that only joins the heads' logits."""
    dim = task.network.feature_size
    slots = sum(map(len, task.tasks))
    rule = {
        "weight": np.zeros((slots, len(task.tasks) * dim), np.float32),
        "bias": np.zeros(slots, np.float32),
    }
    start = 0
    for d, labels in enumerate(task.tasks):
        head = head_of(state, d, task.index)
        rows = slice(start, start + len(labels))
        if "bias" in head:
            rule["raw"] = np.zeros((slots, dim), np.float32)
            rule["raw"][rows] = head["weight"]
            rule["bias"][rows] = head["bias"]
        else:
            rule["weight"][rows, d * dim : (d + 1) * dim] = heads.on_sphere(head["weight"])
        start += len(labels)
    return rule


def slot_tasks(tasks: Sequence[np.ndarray]) -> np.ndarray:
    return np.repeat(np.arange(len(tasks), dtype=np.int32), list(map(len, tasks)))


def pooling_of(tasks: Sequence[np.ndarray], how: str) -> Pooling:
    """What `pool_slots` needs; nothing, when every class has one slot."""
    slot_class = np.concatenate(tasks)
    counts = np.bincount(slot_class)
    if counts.max() == 1:
        return {}
    order = np.argsort(slot_class, kind="stable")
    turns = np.arange(counts.max())
    # [classes, most slots], in which a class with fewer repeats its last.
    slots = order[(np.cumsum(counts) - counts)[:, None] + np.minimum(turns, counts[:, None] - 1)]
    shares = ((turns < counts[:, None]) / counts[:, None]).astype(np.float32)
    return {"slots": slots.astype(np.int32)} | ({"shares": shares} if how == "mean" else {})


def pool_slots(pooling: Pooling, logits: Array) -> Array:
    """Logits [batch, slots] to [batch, classes]."""
    if not pooling:
        return logits
    gathered = jnp.take(logits, pooling["slots"], axis=1, mode="clip")
    if "shares" in pooling:
        return (gathered * pooling["shares"]).sum(-1)
    return largest(gathered)


def rule_inputs(features: Array, power: Array | None) -> Array:
    """Features [batch, branches, dim] of any length, to [batch, branches * dim]."""
    if power is not None:
        features = jnp.sign(features) * jnp.abs(features) ** power
    return heads.RADIUS * heads.unit(features).reshape(-1, features.shape[1] * features.shape[2])


def joined_features(network: Branching, model: Tree, images: Array) -> Array:
    """Every branch's features at one length, side by side: [batch, branches * dim]."""
    return rule_inputs(branch_features(network, model, Batch(images=images)), None)


def apply_rule(rule: Mapping[str, Array], features: Array) -> Array:
    joined = rule_inputs(features, rule.get("power"))
    logits = heads.linear(rule, joined)
    return logits + heads.project(features[:, 0], rule["raw"]) if "raw" in rule else logits


def publish(task: Task, state: State, chosen: Mapping[str, Rule]) -> Updates:
    """The updates that make `chosen` the run's rules, beside plain concatenation."""
    rules = {**chosen, "concatenated": concatenation(task, state)}
    pooling = pooling_of(task.tasks, task.options.pooling)
    published = {"rules": rules, "pooling": pooling, "branches": len(task.tasks)}
    # Compiled code can ask only whether a key is there.
    return {"rules": published | ({"mirror": True} if task.options.mirror and task.flips else {})}


def publish_base(task: Task, state: State) -> Updates:
    return publish(task, state, dict.fromkeys(VARIANTS, concatenation(task, state)))


def model(state: State) -> Tree:
    published = dict(state["rules"])
    return stacked_branches(state, range(published.pop("branches"))) | published


def padded_shape(task: Task) -> tuple[int, int]:
    """Of a rule's weight in a compiled program: its slots, and its features."""
    return sum(map(len, task.padded_tasks)), len(task.padded_tasks) * task.network.feature_size


def padded_rule(task: Task, rule: Rule) -> Rule:
    slots, width = padded_shape(task)
    sizes = {"weight": (slots, width), "bias": (slots,), "raw": (slots,)}
    return {name: padded(values, *sizes.get(name, ())) for name, values in rule.items()}


def padded_model(task: Task, model: Tree) -> Tree:
    longer = {name: padded_rule(task, rule) for name, rule in model["rules"].items()}
    return padded_branches(model, len(task.padded_tasks)) | {"rules": longer}


def narrowed(model: Tree, variant: str) -> Tree:
    return model | {"rules": {variant: model["rules"][variant]}}


def scores(network: Branching, model: Tree, images: Array) -> dict[str, Array]:
    views = [images, images[:, :, ::-1]] if "mirror" in model else [images]
    features = [branch_features(network, model, Batch(images=view)) for view in views]

    def slots(rule: Mapping[str, Array], of_view: Array) -> Array:
        fused = apply_rule(rule, of_view)
        return imported.guarded(model["guard"], of_view[:, 0], fused) if "guard" in model else fused

    def pooled(rule: Mapping[str, Array]) -> Array:
        first, *others = (slots(rule, of_view) for of_view in features)
        return pool_slots(model["pooling"], sum(others, first) / len(views))

    return {name: pooled(rule) for name, rule in model["rules"].items()}
