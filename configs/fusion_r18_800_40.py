"""Score fusion with ResNet-18 on ImageNet: 800 base classes, then one task of 40."""

from typing import Any

from cil_jax import load_config

PRESET = True  # Its keys yield to those of a model that you give as model.pretrained.


def get_config() -> Any:
    config = load_config("fusion_r18")
    config.protocol.update(base_classes=800, increment=40, max_tasks=2)
    config.memory.per_class = 10
    config.fusion.epochs = 10
    return config
