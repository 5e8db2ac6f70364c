"""iCaRL's original recipe on the protocol and standard ResNet-18 of fusion_r18."""

from typing import Any

from cil_jax import load_config

PRESET = True  # Its keys yield to those of a model that you give as model.pretrained.


def get_config() -> Any:
    config = load_config("fusion_r18")
    config.method = "icarl"
    config.data.jitter = (0.0,) * 4
    for recipe in (config.base, config.incremental):
        recipe.update(epochs=60, batch_size=128, learning_rate=2.0, weight_decay=1e-5)
        recipe.update(drops=(20 / 60, 30 / 60, 40 / 60, 50 / 60), drop_factor=0.2)
    return config
