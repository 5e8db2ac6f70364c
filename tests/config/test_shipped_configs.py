"""The shipped configs are valid, and every key is documented."""

import re

import numpy as np
import pytest
import support
from PIL import Image

import cil_jax
from cil_jax._config import keys, loading, validation
from cil_jax._config.schema import settings_of
from cil_jax._data.images.cropping import fit_pixels
from cil_jax._data.sources.catalog import Catalog
from cil_jax._methods import BUILT_IN
from cil_jax._run.task_data import plan_tasks


def test_every_shipped_config_is_valid_and_the_imagenet_ones_share_a_protocol():
    names = [path.stem for path in (support.ROOT / "configs").glob("*.py")]
    names += [
        f"{n}:{m}"
        for n in (
            "cifar100",
            "cifar100_cpu",
            "cifar100_cpu_fast",
            "fusion_r18_fast",
            "cifar100_b0",
            "imagenet100",
        )
        for m in set(BUILT_IN) - set(support.FOR_TRANSFORMERS)
    ]
    names += [f"cifar100_vit_cpu:{m}" for m in {*BUILT_IN, "best"} - {"podnet"}]
    configs = {name: cil_jax.load_config(name) for name in names}
    for name, config in configs.items():
        assert not loading.given_by_user(config), f"{name} lacks PRESET = True"
        validation.validate(keys.flatten(config))
    for name in ("podnet_r18", "bic_r18", "icarl_r18"):
        for section in ("protocol", "model", "memory"):
            assert configs[name][section] == configs["fusion_r18"][section]


def test_best_takes_no_more_epochs_than_fusion_and_belongs_to_one_config():
    best = cil_jax.load_config("cifar100_cpu:best")
    fusion = cil_jax.load_config("cifar100_cpu:fusion")
    validation.validate(keys.flatten(best))
    assert best.protocol == fusion.protocol
    for stage in ("base", "incremental"):
        assert best[stage].epochs <= fusion[stage].epochs
    for name in ("cifar100", "cifar100_cpu_fast"):
        with pytest.raises(cil_jax.InputError, match="method can't be 'best'"):
            validation.validate(keys.flatten(cil_jax.load_config(f"{name}:best")))


@pytest.mark.parametrize(
    ("name", "classes", "sizes"),
    [
        ("cifar100_b0", 100, [10] * 10),
        ("imagenet100", 100, [50] + [10] * 5),
        ("imagenet100", 1000, [50] + [10] * 5),
        ("imagenet_r", 200, [20] * 10),
        ("cub200", 200, [20] * 10),
    ],
)
def test_a_benchmarks_config_has_the_fields_tasks_order_and_test_set(name, classes, sizes):
    names = [f"n{label:04}" for label in range(classes)]
    labels = np.arange(classes)
    catalog = Catalog("", names, names, labels, 0 * labels, labels, bytes)
    # The orders that PyCIL's and LAMDA-PILOT's seed 1993 gives.
    first = [68, 56, 78, 8, 23, 84, 90, 65] if sum(sizes) == 100 else [168, 136, 51, 9, 183, 101]
    for method in ("fusion", "ncm", "ranpac", "fecam", "slca", "der"):
        flat = keys.flatten(cil_jax.load_config(f"{name}:{method}"))
        validation.validate(flat)
        order, tasks = plan_tasks(settings_of(flat).protocol, catalog)
        assert list(map(len, tasks)) == sizes and flat["data.dev_from"] == "train"
        assert order[: len(first)] == [names[label] for label in first]


def test_each_published_cifar_recipe_has_its_own_resnet_32():
    def network(method):
        model = cil_jax.load_config(f"cifar100:{method}").model
        return model.depth, model.style, model.last_relu

    assert {network(m) for m in ("podnet", "bic", "icarl")} == {(32, "podnet", True)}
    assert {network(m) for m in ("lwf", "wa", "foster", "acil")} == {(32, "standard", True)}
    assert network("lucir") == (32, "standard", False)


def test_the_frozen_methods_see_cifar_as_ranpacs_authors_do():
    config = cil_jax.load_config("cifar100_vit:ncm")
    transform = settings_of(keys.flatten(config)).transform
    pixels = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    expected = Image.fromarray(pixels).resize((224, 224), Image.Resampling.BICUBIC)
    np.testing.assert_array_equal(fit_pixels(transform, pixels), expected)
    assert (transform.mean, transform.std) == ((0, 0, 0), (1, 1, 1))
    viewing = {f"data.{key}" for key in ("mean", "std", "resize", "interpolation", "crop_fraction")}
    assert viewing <= loading.kept_over_pretrained(config)


def test_every_config_key_is_documented():
    page = (support.ROOT / "docs/configuration.md").read_text()
    recipe = r"^(base|incremental|fusion)\."
    names = keys.flatten(cil_jax.default_config())
    assert [
        k for k in names if f"`{k}`" not in page and f"`{re.sub(recipe, '*.', k)}`" not in page
    ] == []


@pytest.mark.parametrize("name", ["tiny_imagenet_cpu", "fusion_r18_fast", "fusion_r10_fast"])
def test_best_has_the_network_recipe_and_views_of_the_other_rows(name):
    fusion, best = (cil_jax.load_config(f"{name}:{row}").to_dict() for row in ("fusion", "best"))
    assert best["fusion"] == fusion["fusion"] | {"combiner": "replay"}
    assert best["memory"]["per_class"] < fusion["memory"]["per_class"]
    assert {key for key in fusion if fusion[key] != best[key]} == {"fusion", "memory"}
