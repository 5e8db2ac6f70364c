import dataclasses
import functools
import os
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special
from support import assert_close, mesh_of

from cil_jax import Batch, Recipe
from cil_jax._config.defaults import with_defaults
from cil_jax._config.schema import settings_of
from cil_jax._data.images import augment
from cil_jax._devices import sharding
from cil_jax._engine import steps
from cil_jax._engine.optimisation.optimisers import optimiser_of
from cil_jax._methods import common
from cil_jax._models import ops, resnet
from cil_jax._models.batch_norm import batch_norm
from cil_jax._models.cpu import native, transformer_ops
from cil_jax._models.cpu import ops as cpu_ops
from cil_jax._models.cpu.cpu_batch_norm import cpu_batch_norm
from cil_jax._models.vit import VisionTransformer

SMALL = resnet.ResNet(depth=10, width=4, stem="3x3")
SMALL_VIT = VisionTransformer(depth=2, width=8, heads=2, hidden=16, patch=4, grid=2)


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def require_kernels(kind="convolution"):
    if not shutil.which(os.environ.get("CXX", "c++")):
        pytest.skip("There is no C++ compiler")
    assert native.available(kind)


def with_gradients(function, *arguments):
    def both(*arguments):
        value, pull_back = jax.vjp(function, *arguments)
        return value, pull_back(normal(*value.shape))

    return jax.jit(both)(*arguments)


@pytest.mark.parametrize(
    ("network", "count"),
    [
        (resnet.ResNet(18), 11_176_512),  # torchvision's, less the classifier.
        (resnet.ResNet(34), 21_284_672),
        (resnet.ResNet(50), 23_508_032),
        (resnet.ResNet(101), 42_500_160),
        (VisionTransformer(), 85_798_656),
        (resnet.ResNet(10), 4_905_792),
        (resnet.ResNet(32, 16, "3x3"), 463_504),
        (resnet.ResNet(32, 16, "3x3", "podnet"), 463_504),
    ],
)
def test_parameter_counts_are_the_known_ones(network, count):
    assert sum(x.size for x in jax.tree.leaves(network.shapes()["params"])) == count


@pytest.mark.parametrize("split", ["layer3", "layer4", "fc"])
def test_trunk_then_branch_is_the_whole_network(split):
    network, x = dataclasses.replace(SMALL, split=split), normal(2, 8, 8, 3)
    whole = network.init(np.random.default_rng(0))
    trunk, branch = network.divide(whole)
    assert min(branch["params"], default="fc") == split
    run = jax.jit(lambda variables, x: network.taps(variables, x)[0][-1])
    assert_close(run(branch, run(trunk, x)), run(whole, x), 1e-6)


@pytest.mark.parametrize(
    ("changes", "with_relu"),
    [({}, 15), ({"last_relu": False}, 14), ({"style": "podnet"}, 0)],
    ids=["standard", "lucir", "podnet"],
)
def test_each_resnet_32_equals_its_reference(changes, with_relu):
    """`with_relu` counts the first blocks that end in a ReLU."""
    network, rng = resnet.ResNet(32, 2, "3x3", **changes), np.random.default_rng(0)
    network.check(8)
    variables = jax.tree.map(lambda x: x / 2 + rng.normal(0, 0.1, x.shape), network.init(rng))
    images = normal(2, 8, 8, 3)

    def conv_norm(x, *path, stride=1):
        params, stats = (functools.reduce(dict.get, path, variables[kind]) for kind in kinds)
        padded = np.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)))
        windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))
        y = np.einsum("bhwcij,ijco->bhwo", windows[:, ::stride, ::stride], params["kernel"])
        y = (y - stats["mean"]) / np.sqrt(stats["var"] + 1e-5)
        return y * params["norm_scale"] + params["norm_bias"]

    kinds = "params", "batch_stats"
    blocks = [(part, block) for part in resnet.PARTS[1:] for block in variables["params"][part]]
    x = conv_norm(images, "stem").clip(0)
    for index, block in enumerate(blocks):
        stride = 2 if index in (5, 10) else 1
        y = conv_norm(conv_norm(x, *block, "conv1", stride=stride).clip(0), *block, "conv2")
        y[..., : x.shape[3]] += x[:, ::stride, ::stride]
        x = y.clip(0) if index < with_relu else y
    assert (x.min() < 0) == (with_relu < 15)
    found, _ = jax.jit(network.features)(variables, images)
    assert np.abs(found - x.mean((1, 2))).max() < 1e-5 * np.abs(x).max()


def test_a_parameter_of_another_shape_is_named():
    variables = dataclasses.replace(SMALL, width=8).init(np.random.default_rng(0))
    with pytest.raises(ValueError, match=r"stem/kernel has shape \(3, 3, 3, 8\), not"):
        SMALL.features(variables, normal(1, 8, 8, 3))


def test_folded_batch_norm_equals_the_formula():
    params = {"kernel": normal(3, 3, 3, 4), "norm_scale": normal(4), "norm_bias": normal(5)[:4]}
    stats, x = {"mean": normal(6)[:4], "var": normal(7)[:4] ** 2}, normal(2, 5, 5, 3)
    found = SMALL.taps({"params": {"stem": params}, "batch_stats": {"stem": stats}}, x)
    scaled = (ops.conv(x, params["kernel"], 1) - stats["mean"]) / np.sqrt(stats["var"] + 1e-5)
    expected = np.maximum(0, scaled * params["norm_scale"] + params["norm_bias"])
    assert_close(found[0][-1], expected, 1e-4)


def test_batch_norm_over_devices_equals_the_plain_formula_on_the_whole_batch():
    def plain(x, scale, bias):
        return (x - x.mean((0, 1, 2))) / jnp.sqrt(x.var((0, 1, 2)) + 1e-5) * scale + bias

    def ours(x, scale, bias, cotangent):
        value, pull_back = jax.vjp(lambda *given: batch_norm(*given)[0], x, scale, bias)
        d_x, *shared = pull_back(cotangent)
        return value, (d_x, *jax.lax.psum(shared, sharding.AXIS))

    split, whole = sharding.SHARDED, sharding.REPLICATED
    specs = (split, whole, whole, split), (split, (split, whole, whole))
    arguments = normal(8, 3, 3, 5) ** 2, normal(5), normal(6)[:5]
    found = sharding.jit_shard_map(ours, mesh_of(4), *specs)(*arguments, normal(8, 3, 3, 5))
    assert_close(found, with_gradients(plain, *arguments), 1e-4)


@pytest.mark.parametrize("compiler", [True, False], ids=["kernels", "no_compiler"])
@pytest.mark.parametrize(
    ("shape", "size", "outputs", "stride"),
    [
        ((13, 9, 14, 16), 3, 48, 1),  # Winograd, with ragged tiles and an odd panel.
        ((2, 3, 3, 32), 3, 32, 1),
        ((700, 2, 2, 16), 3, 48, 1),  # A map of 2x2, in enough blocks for threads to claim ahead.
        ((3, 1, 2, 16), 3, 16, 1),
        ((5, 9, 8, 16), 3, 32, 2),
        ((21, 15, 14, 16), 3, 48, 2),  # Winograd at stride 2, with ragged tiles that overlap.
        ((2, 56, 64, 32), 3, 16, 2),  # An image has more tiles than a block.
        ((150, 4, 3, 16), 3, 32, 2),  # A map that shrinks to 2x2.
        ((5, 7, 7, 304), 1, 16, 2),
        ((40, 8, 5, 3), 7, 48, 2),  # The stem takes three rows at a time, and one is left here.
        ((3, 17, 20, 3), 7, 16, 2),
        ((3, 6, 6, 3), 3, 16, 1),
    ],
)
@jax.default_device(jax.devices("cpu")[0])
def test_cpu_convolution_equals_the_plain_one(shape, size, outputs, stride, compiler, monkeypatch):
    if compiler:
        require_kernels()
    monkeypatch.setattr(native, "available", lambda *_: compiler)
    x, w = normal(*shape), normal(size, size, shape[3], outputs)
    found, expected = (
        with_gradients(lambda x, w, o=o: o.conv(x, w, stride), x, w) for o in (cpu_ops, ops)
    )
    for one, other in zip(jax.tree.leaves(found), jax.tree.leaves(expected)):
        assert np.abs(one - other).max() < 2e-5 * np.abs(other).max()


@pytest.mark.parametrize("sides", [(9, 8), (1, 2)])
def test_max_pool_sends_its_gradient_to_the_first_winner_without_a_scatter(sides):
    x = normal(2, *sides, 3).round()
    padded = np.pad(x, ((0, 0), (1, 1), (1, 1), (0, 0)), constant_values=-np.inf)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))[:, ::2, ::2]
    flat = windows.reshape(*windows.shape[:4], 9)
    down, across = np.divmod(flat.argmax(4), 3)
    image, row, column, channel = np.indices(down.shape)
    gradient = np.zeros_like(padded)
    np.add.at(gradient, (image, 2 * row + down, 2 * column + across, channel), normal(*down.shape))
    expected = flat.max(4), (gradient[:, 1:-1, 1:-1],)
    assert_close(with_gradients(ops.max_pool, x), expected, 1e-6)
    assert_close(ops.max_pool(x), flat.max(4))
    summed = jax.jit(jax.value_and_grad(lambda x: ops.max_pool(x).sum()))
    assert "scatter(" not in summed.lower(x).as_text("hlo")
    x[0, 0, 0, 0] = np.nan
    assert np.isnan(summed(x)[0])


@jax.default_device(jax.devices("cpu")[0])
def test_cpu_max_pool_equals_the_plain_one_through_ties():
    require_kernels()
    x = normal(3, 9, 8, 16).round()
    assert_close(with_gradients(cpu_ops.max_pool, x), with_gradients(ops.max_pool, x), 1e-5)


@jax.default_device(jax.devices("cpu")[0])
def test_cpu_max_pool_hides_no_nan():
    require_kernels()
    x = normal(1, 6, 6, 16)
    x[0, 3, 2, 5] = np.nan
    assert np.array_equal(cpu_ops.max_pool(x), ops.max_pool(x), equal_nan=True)


@pytest.mark.parametrize(("relu", "pool"), [(False, False), (True, False), (True, True)])
@jax.default_device(jax.devices("cpu")[0])
def test_cpu_batch_norm_over_devices_equals_the_plain_formula(relu, pool):
    require_kernels()

    def plain(x, scale, bias):
        y = (x - x.mean((0, 1, 2))) / jnp.sqrt(x.var((0, 1, 2)) + 1e-5) * scale + bias
        y = jax.nn.relu(y) if relu else y
        return ops.max_pool(y) if pool else y

    def ours(x, scale, bias, g):
        outputs, pull_back = jax.vjp(lambda *a: cpu_batch_norm(*a, relu, pool), x, scale, bias)
        d_x, *shared = pull_back((g, scale, scale))
        return (outputs[0], (d_x, *jax.lax.psum(shared, sharding.AXIS))), outputs[1:]

    x = normal(9, 21, 18, 48)[:8].round(1) + 1  # With ties, and scales of both signs.
    arguments = x, normal(48), normal(49)[:48]
    expected = with_gradients(plain, *arguments)
    split, whole = sharding.SHARDED, sharding.REPLICATED
    specs = (split, whole, whole, split), ((split, (split, whole, whole)), whole)
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:2]), (sharding.AXIS,))
    found, stats = sharding.jit_shard_map(ours, mesh, *specs)(
        *arguments, normal(*expected[0].shape)
    )
    for one, other in zip(jax.tree.leaves(found), jax.tree.leaves(expected)):
        assert np.abs(one - other).max() < 2e-5 * np.abs(other).max()
    assert_close(stats, (x.mean((0, 1, 2), float), x.var((0, 1, 2), float)), 1e-5)


@pytest.mark.parametrize("train", [False, True])
@jax.default_device(jax.devices("cpu")[0])
def test_a_stem_on_the_cpus_kernels_equals_the_plain_one(train):
    params = {"kernel": normal(7, 7, 3, 16) / 9, "norm_scale": normal(16), "norm_bias": normal(16)}
    stats = {"mean": normal(17)[:16], "var": 1 + normal(18)[:16] ** 2}

    def stem(network, params):
        variables = {"params": {"stem": params}, "batch_stats": {"stem": stats}}
        return network.taps(variables, normal(2, 11, 14, 3), train)[0][-1]

    networks = (resnet.ResNet(width=16, cpu_kernels=kernels) for kernels in (True, False))
    assert_close(*(with_gradients(functools.partial(stem, n), params) for n in networks), 1e-4)


@pytest.mark.parametrize("zero_outside", [False, True])
@pytest.mark.parametrize(("canvas", "size"), [(16, 16), (37, 8), (5, 12), (1, 3)])
@jax.default_device(jax.devices("cpu")[0])
def test_the_cpus_crop_equals_the_plain_one(canvas, size, zero_outside):
    require_kernels("crop")
    rng = np.random.default_rng(0)
    canvases = rng.integers(0, 256, (40, canvas, canvas, 3), np.uint8)
    sides = rng.uniform(0.05, 1, (40, 2))
    beyond = zero_outside * rng.uniform(-0.4, 0.4, (40, 2))
    boxes = np.hstack([rng.random((40, 2)) * (1 - sides) + beyond, sides]).astype(np.float32)
    boxes[:2] = (0, 0, 1, 1), (0, 0, 0, 0)
    found, expected = (
        jax.jit(crop, static_argnums=(2, 3))(canvases, boxes, size, zero_outside)
        for crop in (cpu_ops.crop, augment.crop)
    )
    assert np.abs(found - expected).max() < 2e-3  # Of 255.
    assert size != canvas or np.array_equal(found[0], canvases[0])


@pytest.mark.parametrize(
    ("tokens", "queries", "each"), [(37, 37, 16), (300, 1, 48), (270, 262, 16), (5, 5, 6)]
)
@jax.default_device(jax.devices("cpu")[0])
def test_attention_equals_the_formula_on_both_paths(tokens, queries, each):
    qkv = 2 * normal(3, tokens, 6 * each)
    q, k, v = np.moveaxis(qkv.reshape(3, tokens, 3, 2, each).astype(float), (2, 3), (0, 2))
    weights = np.exp(q[:, :, :queries] @ k.swapaxes(2, 3) / each**0.5)
    expected = (weights / weights.sum(3, keepdims=True) @ v).swapaxes(1, 2)
    found, plain = (
        with_gradients(lambda x, o=o: o.attention(x, None, 2, queries), qkv)
        for o in (transformer_ops, ops)
    )
    for operations in (transformer_ops, ops):
        assert_close(
            operations.attention(qkv, None, 2, queries), expected.reshape(3, queries, -1), 5e-5
        )
    assert_close(found, plain, 5e-5)


@jax.default_device(jax.devices("cpu")[0])
def test_a_transformer_on_the_cpus_kernels_equals_the_plain_one():
    require_kernels("transformer")
    plain, x = dataclasses.replace(SMALL_VIT, width=32), normal(16, 8, 8, 3)
    variables, fast = (
        plain.init(np.random.default_rng(0)),
        dataclasses.replace(plain, cpu_kernels=True),
    )
    assert_close(jax.jit(fast.taps)(variables, x), jax.jit(plain.taps)(variables, x), 1e-4)


@jax.default_device(jax.devices("cpu")[0])
@pytest.mark.parametrize(("gelu", "depth"), [(False, 21), (True, 21), (True, 416)])
def test_the_cpus_dense_layer_and_its_gradient_equal_the_plain_ones(gelu, depth):
    arguments = normal(5, 41, depth), normal(depth, 400) * (21 / depth), normal(400)
    ours, plain = (functools.partial(o.dense, gelu=gelu) for o in (transformer_ops, ops))
    assert_close(jax.jit(ours)(*arguments), plain(*arguments), 2e-5)
    assert_close(with_gradients(ours, *arguments), with_gradients(plain, *arguments), 2e-5)


@jax.default_device(jax.devices("cpu")[0])
def test_the_cpus_dense_layer_sums_a_long_row_before_its_gelu():
    x, w, bias = normal(403, 777), normal(777, 48) / 9, normal(48)
    bias[:2] = 1e4, -1e4  # The series for erf overflows here, harmlessly.
    sums = x.astype(float) @ w + bias
    expected = sums * (1 + special.erf(sums / 2**0.5)) / 2
    np.testing.assert_allclose(transformer_ops.dense(x, w, bias, True), expected, 1e-5, 2e-5)


@jax.default_device(jax.devices("cpu")[0])
def test_layer_norm_equals_the_formula_on_both_paths():
    x, scale, bias = arguments = 5 + normal(3, 50, 48), normal(48), normal(49)[:48]
    expected = (x - x.mean(2, keepdims=True)) / np.sqrt(x.var(2, keepdims=True) + 0.1)
    both = [functools.partial(o.layer_norm, epsilon=0.1) for o in (transformer_ops, ops)]
    for layer_norm in both:
        assert_close(jax.jit(layer_norm)(*arguments), expected * scale + bias, 1e-5)
    assert_close(*(with_gradients(layer_norm, *arguments) for layer_norm in both), 1e-5)


@pytest.mark.parametrize("platform", ["gpu", "tpu"])
def test_an_accelerator_gets_bfloat16_and_no_cpu_kernel(platform):
    network = settings_of(with_defaults({})).network(platform)
    assert (network.dtype, network.cpu_kernels) == ("bfloat16", False)


@pytest.mark.parametrize(("given", "used"), [("auto", "float32"), ("bfloat16", "bfloat16")])
def test_the_probe_is_fitted_in_the_precision_that_serves_it(given, used):
    settings = settings_of(with_defaults({"method": "probe", "model.precision": given}))
    assert settings.network("gpu").dtype == used


def step_inputs(network):
    variables = network.init(np.random.default_rng(0))
    params = {"backbone": variables["params"], "head": {"weight": normal(3, network.feature_size)}}
    optimiser = optimiser_of(Recipe(1, 16, 0.1))
    state = steps.TrainState(params, optimiser.init(params), variables["batch_stats"])
    batch = Batch(
        images=normal(16, 16, 16, 3), labels=np.arange(16) % 3, weights=(np.arange(16) < 13) / 16
    )
    schedule = steps.Schedule(np.float32(0.1), np.float32(1e-4), np.zeros(2, np.uint32))
    step = steps.Step(functools.partial(common.cosine_loss, network, 0), optimiser)
    return step, (jax.device_get(state), {}, batch, schedule)


def on_devices(step, count):
    whole = sharding.REPLICATED
    return sharding.jit_shard_map(
        step, mesh_of(count), (whole, whole, sharding.SHARDED, whole), whole
    )


def test_the_step_is_the_same_on_one_device_on_four_and_under_pmap():
    step, (state, frozen, batch, schedule) = step_inputs(SMALL)
    one, four = (on_devices(step, n)(state, frozen, batch, schedule) for n in (1, 4))
    parts = jax.tree.map(lambda x: x.reshape(4, -1, *x.shape[1:]), batch)
    devices = list(mesh_of(4).devices)
    mapped = jax.pmap(step, sharding.AXIS, in_axes=(None, None, 0, None), devices=devices)(
        state, frozen, parts, schedule
    )
    assert np.abs(one[0].params["head"]["weight"] - state.params["head"]["weight"]).max() > 1e-3
    assert_close(four, one, 1e-4)
    assert_close(jax.tree.map(lambda x: np.asarray(x)[3], mapped), one, 1e-4)


@pytest.mark.parametrize("network", [SMALL, SMALL_VIT], ids=["resnet", "vit"])
def test_bfloat16_keeps_float32_weights_and_nearly_the_same_loss(network):
    def stepped(dtype):
        step, arguments = step_inputs(dataclasses.replace(network, dtype=dtype))
        return on_devices(step, 1)(*arguments)

    rounded, exact = stepped("bfloat16"), stepped("float32")
    assert {leaf.dtype for leaf in jax.tree.leaves(rounded)} == {np.dtype("float32")}
    assert 0 < abs(rounded[1] - exact[1]) < 0.03 * exact[1]


def test_training_features_outside_the_loop_use_the_batchs_own_statistics():
    variables, images = SMALL.init(np.random.default_rng(0)), normal(4, 8, 8, 3)
    _, stats = jax.jit(functools.partial(SMALL.features, train=True))(variables, images)
    convolved = ops.conv(images, variables["params"]["stem"]["kernel"], 1)
    assert_close(stats["stem"]["mean"], 0.1 * convolved.mean((0, 1, 2)), 1e-5)


@pytest.mark.parametrize("blocks", [0, 1, 2])
def test_a_transformers_branch_is_its_last_blocks(blocks):
    network, x = dataclasses.replace(SMALL_VIT, branch_blocks=blocks), normal(2, 12, 12, 3)
    whole = network.init(np.random.default_rng(0))
    trunk, branch = network.divide(whole)
    assert sum(part.startswith("block") for part in branch["params"]) == blocks
    run = jax.jit(lambda variables, x: network.taps(variables, x)[0][-1])
    assert_close(network.pool(run(branch, run(trunk, x))), network.features(whole, x)[0], 1e-5)
