"""CIFAR-100 in ten tasks of ten classes, from scratch, with 2,000 exemplars in all. Not run.

Papers call this protocol "B0 Inc10". Name the method after a colon, as in cifar100_b0.py:der. Each
has the network and the recipe that it has in cifar100.py.
"""

from typing import Any

from cil_jax import load_config

PRESET = True  # Its keys yield to those of a model that you give as model.pretrained.


def get_config(method: str = "fusion") -> Any:
    config = load_config(f"cifar100:{method}")
    config.protocol.base_classes = 10
    config.memory.total = 2000
    if method == "der":  # Only a base of 50 classes has a longer schedule.
        later = config.incremental
        config.base.update(epochs=later.epochs, drops=later.drops, warmup=later.warmup)
    if method == "foster":  # PyCIL's. The authors' falls from 0.98 to 0.94 over the tasks.
        config.foster.boosting_beta = 0.96
    return config
