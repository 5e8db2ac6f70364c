"""Each method's logits and loss, beside a numpy reference and its authors' own program."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
import reference
import support
from flax.traverse_util import unflatten_dict
from reference import unit
from support import assert_close

from cil_jax import Adaptation, Batch, InputError, common
from cil_jax._methods import aper, coda_prompt, dualprompt, ease, inflora, l2p
from cil_jax._methods.common import adapters, task_heads
from cil_jax._models.vit import VisionTransformer


def recorded(name):
    arrays = np.load(support.ROOT / f"tests/stored/authors/{name}.npz")
    return unflatten_dict(dict(arrays), sep="/")


SHARED = recorded("shared")
IMAGES, LABELS, HEAD = SHARED["images"], SHARED["labels"], SHARED["head"]
BACKBONE = {"params": SHARED["backbone"], "batch_stats": {}}
NETWORK = VisionTransformer(depth=3, width=8, heads=2, hidden=16, patch=4, grid=2)
GOOGLES = dataclasses.replace(NETWORK, activation="gelu_tanh")
ROWS = np.arange(len(IMAGES))
BATCH = Batch(images=IMAGES, labels=LABELS, rows=ROWS, key=None)
FROZEN = {"backbone": BACKBONE, "classes": np.array([2, 3])}


def outputs(image, params=BACKBONE["params"], **additions):
    return reference.transformer(params, image, 2, **additions)[0]


def linear(features):
    return np.array(features) @ HEAD["weight"].T + HEAD["bias"]


def local_loss(logits):
    return reference.cross_entropy(logits[:, 2:], LABELS - 2)


def adapted(its):
    def adapter(block, x):
        hidden = np.maximum(x @ its["down"][block] + its["down_bias"][block], 0)
        return 0.1 * (hidden @ its["up"][block] + its["up_bias"][block])

    beside = {block: functools.partial(adapter, block) for block in range(3)}
    return np.array([outputs(image, beside=beside)[0] for image in IMAGES])


def assert_logits(method, network, model, expected, authors):
    (found,) = jax.jit(functools.partial(method.scores, network))(model, IMAGES).values()
    assert_close([found, found], [expected, authors], 1e-4)


def assert_loss(method, network, trained, frozen, expected, authors):
    loss = functools.partial(
        task_heads.task_head_loss, method.forward, network, method.Options(), 0
    )
    params = {"trained": trained, "head": jax.tree.map(lambda x: x[2:], HEAD)}
    found, _ = jax.jit(loss)(params, {}, FROZEN | frozen, BATCH)
    assert_close([found, found.mean()], [expected, authors], 1e-4)


def assert_adapter_loss(its, authors):
    params = {"adapters": its, "weight": HEAD["weight"][2:], "scale": 3.0}
    found, _ = jax.jit(functools.partial(adapters.adapter_loss, NETWORK, 0))(
        params, {}, FROZEN, BATCH
    )
    expected = local_loss(3 * unit(adapted(its)) @ unit(HEAD["weight"]).T)
    assert_close([found, found.mean()], [expected, authors], 1e-4)


def test_l2p():
    given = recorded("l2p")
    pool, features, closeness = given["pool"], [], []
    for image in IMAGES:
        cosines = unit(pool["keys"]) @ unit(outputs(image, tanh=True)[0])
        chosen = np.argsort(-cosines)[:2]
        prompts = {0: np.vstack(pool["prompts"][chosen])}
        features.append(outputs(image, tokens=prompts, tanh=True)[1:5].mean(0))
        closeness.append(cosines[chosen].sum())
    ranks = {"ranks": np.arange(2)}
    model = {"backbone": BACKBONE, "pool": pool, "head": HEAD} | ranks
    assert_logits(l2p, GOOGLES, model, linear(features), given["logits"])
    expected = local_loss(linear(features)) - 0.1 * np.array(closeness)
    assert_loss(l2p, GOOGLES, pool, ranks, expected, given["loss"])


def test_dualprompt():
    given = recorded("dualprompt")
    shared, experts = given["shared"], given["experts"]
    cosines = unit(np.array([outputs(x, tanh=True)[0] for x in IMAGES])) @ unit(experts["keys"]).T

    def logits(tasks):
        each = [dict(enumerate([*shared, *experts["prefixes"][task]])) for task in tasks]
        return linear([outputs(x, prefixes=p, tanh=True)[0] for x, p in zip(IMAGES, each)])

    assert set(cosines.argmax(1)) == {0, 1}
    model = {"backbone": BACKBONE, "shared": shared, "experts": experts, "head": HEAD}
    assert_logits(dualprompt, GOOGLES, model, logits(cosines.argmax(1)), given["logits"])
    trained = {"shared": shared} | jax.tree.map(lambda x: x[1], experts)
    expected = local_loss(logits([1] * 6)) - 0.1 * cosines[:, 1]
    assert_loss(dualprompt, GOOGLES, trained, {}, expected, given["loss"])


def test_coda_prompt():
    given = recorded("coda_prompt")
    parts, features = given["components"], []
    for image in IMAGES:
        weights = (unit(outputs(image)[0] * parts["masks"]) * unit(parts["keys"])).sum(2)
        rows = (weights[..., None, None] * parts["prompts"]).sum(0)
        prefixes = {block: np.vsplit(rows[block], 2) for block in (0, 1)}
        features.append(outputs(image, prefixes=prefixes)[0])
    model = {"backbone": BACKBONE, "components": parts, "head": HEAD}
    assert_logits(coda_prompt, NETWORK, model, linear(features), given["logits"])
    # The earlier components are padded with zeros, as under `static_shapes`.
    earlier = jax.tree.map(lambda x: np.concatenate([x[:2], 0 * x]), parts)
    new, expected = jax.tree.map(lambda x: x[2:], parts), local_loss(linear(features))
    assert_loss(coda_prompt, NETWORK, new, {"earlier": earlier}, expected, given["loss"])


@pytest.mark.parametrize(("count", "latest"), [(0, 0), (4, 4), (9, 5)])
def test_new_components_are_orthonormal_to_as_many_earlier_ones_as_leave_room(count, latest):
    rng = np.random.default_rng(count)
    earlier = rng.standard_normal((count, 2, 2, 4))
    new = coda_prompt.orthonormal(earlier, 3, rng)
    others = np.concatenate([earlier[count - latest :], new])
    for products in np.einsum("ibxy,jbxy->bij", new, others):
        np.testing.assert_allclose(products, np.eye(3, latest + 3, latest), atol=1e-5)


def test_aper():
    given = recorded("aper")
    joined = np.hstack([[outputs(image)[0] for image in IMAGES], adapted(given["adapters"])])
    model = {"backbone": BACKBONE, "adapters": given["adapters"], "means": given["means"]}
    expected = unit(joined) @ unit(given["means"]).T
    assert_logits(aper, NETWORK, model, 16 * expected, 16 * given["logits"])
    assert_adapter_loss(given["adapters"], given["loss"])


def test_ease():
    given = recorded("ease")
    sets = [jax.tree.map(lambda x, i=i: x[i], given["adapters"]) for i in range(3)]
    own, means = np.arange(6) // 2, given["means"].astype(float)
    counts = (np.arange(3) <= own[:, None]).astype(int)
    for label, space in np.argwhere(counts == 0):
        later = given["means"][2 * space :]
        weights = np.exp(unit(later[:, own[label]]) @ unit(means[label, own[label]]))
        means[label, space] = weights @ later[:, space] / weights.sum()
    found = ease.completed(given["means"], counts, own)
    assert_close([found, found], [means, given["completed"]], 1e-5)
    expected = sum(
        unit(adapted(its)) @ unit(means[:, space]).T * np.where(own == space, 1, 0.05)
        for space, its in enumerate(sets)
    )
    head = ease.head_of({"means": given["means"], "counts": counts}, own, 0.1)
    model = {"backbone": BACKBONE, "adapters": given["adapters"], "head": head}
    assert_logits(ease, NETWORK, model, 16 * expected, 16 * given["logits"])
    assert_adapter_loss(sets[2], given["loss"])


def test_inflora():
    given = recorded("inflora")
    moments_of = jax.jit(functools.partial(inflora.second_moments, NETWORK))
    backbone, params, protected = BACKBONE, BACKBONE["params"], np.zeros((3, 8, 8))
    for task, count, share in (("task0", 2, 0.9), ("task1", 6, 0.95)):
        batch = Batch(images=IMAGES, weights=np.float32(count > ROWS))
        inputs = np.array([reference.transformer(params, x, 2)[1] for x in IMAGES[:count]])
        moments = np.array(moments_of(backbone, batch), float)
        assert_close(moments, np.einsum("nbti,nbtj->bij", inputs, inputs), 1e-4)
        found = np.array([inflora.free_directions(*pair, 2) for pair in zip(moments, protected)])
        directions, ups = given[task]["directions"], given[task]["ups"]
        assert_close(found * np.sign((found * directions).sum(1, keepdims=True)), directions, 1e-3)
        assert np.abs(protected @ found).max() < 1e-6

        updates = {b: {name: (directions[b], ups[name][b]) for name in ups} for b in range(3)}
        frozen = {"backbone": backbone, "directions": directions}
        backbone = NETWORK.folded(backbone, {b: Adaptation(low_rank=updates[b]) for b in updates})
        params = reference.with_low_rank(params, updates)
        moments = np.array(moments_of(backbone, batch), float)
        protected = np.array(
            [inflora.extended(*pair, share, 2) for pair in zip(moments, protected)]
        )
        assert_close(protected, given[task]["protected"], 1e-3)
    expected = linear([outputs(image, params)[0] for image in IMAGES])
    assert_logits(inflora, NETWORK, {"backbone": backbone, "head": HEAD}, expected, given["logits"])
    assert_loss(inflora, NETWORK, ups, frozen, local_loss(expected), given["loss"])


def test_the_protected_inputs_never_take_the_last_free_directions():
    rng, projector = np.random.default_rng(0), np.zeros((8, 8))
    for _ in range(4):
        rows = rng.standard_normal((20, 8))
        projector = inflora.extended(rows.T @ rows, projector, 0.9999, 3)
        assert_close([projector @ projector, np.trace(projector)], [projector, 5.0], 1e-6)


def test_only_low_rank_updates_are_folded():
    with pytest.raises(InputError, match="Block 1 has more than `low_rank`"):
        NETWORK.folded(BACKBONE, {1: Adaptation(tokens=np.zeros((1, 8)))})


def test_an_images_dropout_follows_its_row_and_not_its_place_in_the_batch():
    its = recorded("aper")["adapters"]

    @jax.jit
    def dropped(rows, key):
        batch = Batch(rows=rows, key=key)
        return common.adapter_features(NETWORK, BACKBONE, its, jax.numpy.array(IMAGES)[rows], batch)

    first, other = (dropped(ROWS, np.uint32([0, seed])) for seed in (1, 2))
    assert_close(dropped(ROWS[::-1], np.uint32([0, 1]))[::-1], first, 1e-5)
    assert np.abs(first - other).max(1).min() > 1e-4 < np.abs(first - adapted(its)).max(1).min()
