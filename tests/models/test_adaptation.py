import dataclasses

import jax
import numpy as np
import pytest
import reference
from support import assert_close

from cil_jax import Adaptation, InputError, Transformer
from cil_jax._models.resnet import ResNet
from cil_jax._models.vit import VisionTransformer

NETWORK = VisionTransformer(depth=2, width=32, heads=2, hidden=48, patch=4, grid=2)
RNG = np.random.default_rng(0)


def drawn(*shape):
    return 0.3 * RNG.standard_normal(shape, np.float32)


IMAGES = drawn(3, 8, 8, 3)
LEARNED = {
    "shared": drawn(2, 32),
    "each": drawn(3, 1, 32),
    "prefix": drawn(2, 3, 4, 32),
    "low_rank": {"value": (drawn(32, 2), drawn(2, 32)), "key": (drawn(32, 3), drawn(3, 32))},
    "adapter": drawn(32, 32),
}


def variables_of(network):
    return jax.tree.map(lambda leaf: drawn(*leaf.shape), network.shapes())


def blocks_of(learned):
    return {
        0: Adaptation(tokens=learned["shared"], prefix=tuple(learned["prefix"])),
        1: Adaptation(
            tokens=learned["each"],
            prefix=tuple(learned["prefix"][:, 0]),
            low_rank=learned["low_rank"],
            beside_mlp=lambda x, key: x @ learned["adapter"],
        ),
    }


def expected_of(network, params, blocks):
    params = reference.with_low_rank(params, {i: each.low_rank for i, each in blocks.items()})

    def of_image(index):
        def own(rows):
            return rows[index] if rows.ndim == 3 else rows

        x, inputs = reference.transformer(
            params,
            IMAGES[index],
            network.heads,
            tokens={i: own(each.tokens) for i, each in blocks.items()},
            prefixes={i: list(map(own, each.prefix)) for i, each in blocks.items()},
            beside={1: lambda x: blocks[1].beside_mlp(x, None)},
        )
        features = x[0] if network.pooling == "token" else np.hstack([x[0], x[-4:].mean(0)])
        return features, x[1:-4], *inputs

    return [np.stack(each) for each in zip(*map(of_image, range(len(IMAGES))))]


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"cpu_kernels": True},
        {"exportable": True, "pooling": "token_and_mean", "layer_scale": True},
    ],
    ids=["plain", "cpu_kernels", "exportable"],
)
@jax.default_device(jax.devices("cpu")[0])
def test_adaptations_and_their_gradient_equal_the_reference(changes):
    network = dataclasses.replace(NETWORK, **changes)
    variables = variables_of(network)

    def loss(learned):
        found = network.adapted(variables, IMAGES, blocks_of(learned))
        return (found.features**3).sum() + (found.tokens**2).sum(), found

    def reference_loss(step):
        learned = jax.tree.map(lambda x, d: x + step * d.astype(float), LEARNED, direction)
        features, tokens, *_ = expected_of(network, variables["params"], blocks_of(learned))
        return (features**3).sum() + (tokens**2).sum()

    expected = expected_of(network, variables["params"], blocks_of(LEARNED))
    gradient, found = jax.jit(jax.grad(loss, has_aux=True))(LEARNED)
    assert_close(jax.tree.leaves(found), expected, 1e-4)
    assert_close(jax.tree.leaves(jax.jit(loss)(LEARNED)[1]), expected, 1e-4)
    for name in LEARNED:
        direction = jax.tree.map(np.zeros_like, LEARNED)
        direction[name] = jax.tree.map(lambda x: drawn(*x.shape), LEARNED[name])
        slope = sum(jax.tree.leaves(jax.tree.map(np.vdot, gradient, direction)))
        difference = (reference_loss(1e-5) - reference_loss(-1e-5)) / 2e-5
        assert slope == pytest.approx(difference, rel=2e-3, abs=1e-5), name


def test_each_block_gets_its_own_random_key_or_none():
    def keys_given(key):
        keys = []
        blocks = dict.fromkeys((0, 1), Adaptation(beside_mlp=lambda x, key: keys.append(key) or x))
        NETWORK.adapted(NETWORK.init(RNG), IMAGES, blocks, key)
        return keys

    first, second = jax.jit(keys_given)(jax.random.PRNGKey(0))
    assert not np.array_equal(first, second)
    assert jax.eval_shape(keys_given, None) == [None, None]


@pytest.mark.parametrize(
    ("blocks", "message"),
    [
        ({2: Adaptation()}, "no block 2"),
        ({-1: Adaptation()}, "blocks are 0 to 1"),
        ({0: Adaptation(tokens=drawn(32))}, r"tokens are \[32\]"),
        ({0: Adaptation(tokens=drawn(2, 5, 32))}, r"\[3, n, 32\]"),
        ({1: Adaptation(prefix=(drawn(5, 16), drawn(5, 16)))}, "block 1: the prefix's keys"),
        ({0: Adaptation(prefix=(drawn(5, 32), drawn(4, 32)))}, r"values \[4, 32\]"),
        ({0: Adaptation(low_rank={"keys": (drawn(32, 2), drawn(2, 32))})}, "names 'keys'"),
        ({0: Adaptation(low_rank={"key": (drawn(2, 32), drawn(32, 2))})}, r"\[32, rank\]"),
    ],
)
def test_an_adaptation_that_fits_no_block_is_refused(blocks, message):
    with pytest.raises(InputError, match=message):
        NETWORK.adapted(NETWORK.shapes(), IMAGES, blocks)


def test_only_a_whole_transformer_can_be_adapted():
    assert isinstance(NETWORK.as_transformer(), Transformer)
    with pytest.raises(InputError, match=r"backbone is a ResNet\. Set model\.pretrained"):
        ResNet().as_transformer()
    with pytest.raises(InputError, match="lack 'block00'"):
        NETWORK.adapted(NETWORK.divide(NETWORK.shapes())[0], IMAGES, {})
