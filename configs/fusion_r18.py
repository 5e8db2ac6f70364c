"""Score fusion with ResNet-18 on ImageNet, 500 + 10x50 (Wu et al., CVPR 2022)."""

from typing import Any

from cil_jax import default_config

PRESET = True  # Its keys yield to those of a model that you give as model.pretrained.


def get_config() -> Any:
    config = default_config()
    config.memory.held_out = 0
    return config
