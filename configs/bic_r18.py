"""BiC's official recipe on the protocol and standard ResNet-18 of fusion_r18."""

from typing import Any

from cil_jax import load_config

PRESET = True  # Its keys yield to those of a model that you give as model.pretrained.


def get_config() -> Any:
    config = load_config("fusion_r18")
    config.method = "bic"
    config.data.jitter = (0.0,) * 4
    for recipe in (config.base, config.incremental):
        recipe.update(epochs=100, drops=(0.3, 0.6, 0.8, 0.9))
    return config
