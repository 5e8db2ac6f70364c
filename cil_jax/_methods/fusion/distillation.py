"""Teaches one branch what a finished run's branches and combiner say together.

The student sees just what the teacher sees, and both see blends of two photos, which cover far
more inputs than a few exemplars do. No label is read.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from cil_jax import Batch, Branching, Examples, Fit, State, Task, Tree, Updates, Variables, heads
from cil_jax._methods.fusion import rules

_BYTES_OF_REPEATS = 1 << 30


def divergence(logits: Array, teacher: Array) -> Array:
    """KL(softmax(teacher), softmax(logits)) for each row of [batch, classes]."""
    return optax.kl_divergence(jax.nn.log_softmax(logits), jax.nn.softmax(teacher))


def blended(images: Array, draws: Array) -> Array:
    """Gives each image a share of its neighbour: all over (mixup), or as a square (CutMix).

    Four uniform `draws` choose the kind, the share and the square's place. A pair stays on one
    device, however many there are.
    """
    kind, share, top, left = draws
    side = jnp.sqrt(share)
    centres = (np.arange(images.shape[1]) + 0.5) / images.shape[1]
    rows, columns = (abs(centres - at * (1 - side) - side / 2) < side / 2 for at in (top, left))
    weights = jnp.where(kind < 0.5, share, rows[:, None] & columns)[..., None]
    partners = np.minimum(np.arange(len(images)) ^ 1, len(images) - 1)
    return (1 - weights) * images + weights * images[partners]


def loss(
    network: Branching, params: Tree, stats: Tree, teacher: Tree, batch: Batch
) -> tuple[Array, Tree]:
    images = blended(batch.images, jax.random.uniform(jax.random.wrap_key_data(batch.key), (4,)))
    (wanted,) = rules.scores(network, teacher["model"], images).values()
    shared, _ = network.taps(teacher["model"]["trunk"], images)  # The compiler runs it once.
    branch = Variables(params=params["backbone"], batch_stats=stats)
    taps, stats = network.taps(branch, shared[-1], train=True)
    logits = heads.cosine(params["head"]["weight"], network.pool(taps[-1]))
    return divergence(logits, wanted + teacher["offsets"]), stats


def _first_rows(task: Task, model: Tree) -> np.ndarray:
    """What the teacher's rule makes of the first branch, from which the student starts."""
    (rule,) = model["rules"].values()
    dim = task.network.feature_size
    rows = rule["weight"][:, :dim] + rule.get("raw", 0)
    rows = rows[model["pooling"]["slots"][:, 0]] if model["pooling"] else rows
    blank = ~rows.any(1, keepdims=True)
    return heads.on_sphere(rows + blank * heads.cosine_rows(task.rng("head"), len(rows), dim), 1)


def distil(task: Task, state: State, teacher: Tree, images: Examples) -> Fit:
    """The exemplars repeat until they match the other images, which may show few classes."""
    exemplars = task.train
    most = max(1, _BYTES_OF_REPEATS // (3 * task.image_size**2 * max(len(exemplars), 1)))
    repeats = np.clip(round(len(images) / max(len(exemplars), 1)), 1, most)
    model = teacher["model"]
    first: Variables = jax.tree.map(lambda stack: stack[0], model["branches"])

    def as_base(params: Tree, stats: Tree) -> Updates:
        branch = Variables(params=params["backbone"], batch_stats=stats)
        return {"trunk": model["trunk"], "branch/0": branch, "head/0": params["head"]}

    return Fit(
        data=images + exemplars[np.tile(np.arange(len(exemplars)), repeats)],
        params={"backbone": first["params"], "head": {"weight": _first_rows(task, model)}},
        stats=first["batch_stats"],
        frozen=teacher,
        loss=functools.partial(loss, task.network),
        recipe=task.recipe,
        then=as_base,
    )
