"""Score fusion with ResNet-10 on ImageNet, 500 + 10x50."""

from typing import Any

from cil_jax import load_config

PRESET = True  # Its keys yield to those of a model that you give as model.pretrained.


def get_config() -> Any:
    config = load_config("fusion_r18")
    config.model.depth = 10
    config.memory.per_class = 10
    config.fusion.epochs = 10
    return config
