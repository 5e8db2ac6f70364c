"""PODNet on the protocol and standard ResNet-18 of fusion_r18.

For its authors' costlier backbone: --config.model.style=podnet --config.model.stem=3x3_pool
"""

from typing import Any

from cil_jax import load_config

PRESET = True  # Its keys yield to those of a model that you give as model.pretrained.


def get_config() -> Any:
    config = load_config("fusion_r18")
    config.method = "podnet"
    config.data.jitter = (63 / 255, 0.0, 0.0, 0.0)
    for recipe in (config.base, config.incremental):
        recipe.update(epochs=90, learning_rate=0.2, schedule="cosine")
    return config
