"""The shipped configs are valid, and every key is documented."""

import re

import pytest
import support

import cil_jax
from cil_jax._config import keys, loading, validation
from cil_jax._methods import BUILT_IN


def test_every_shipped_config_is_valid_and_the_imagenet_ones_share_a_protocol():
    names = [path.stem for path in (support.ROOT / "configs").glob("*.py")]
    names += [
        f"{n}:{m}"
        for n in ("cifar100", "cifar100_cpu", "cifar100_cpu_fast", "fusion_r18_fast")
        for m in BUILT_IN
    ]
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


def test_every_config_key_is_documented():
    page = (support.ROOT / "docs/configuration.md").read_text()
    recipe = r"^(base|incremental|fusion)\."
    names = keys.flatten(cil_jax.default_config())
    assert [
        k for k in names if f"`{k}`" not in page and f"`{re.sub(recipe, '*.', k)}`" not in page
    ] == []
