"""The protocol, network and combiner of cifar100_cpu, on a shorter recipe.

Name the method after a colon. `docs/results.md` says how the recipe was chosen.
"""

from typing import Any

from cil_jax import load_config

PRESET = True  # Its keys yield to those of a model that you give as model.pretrained.


def get_config(method: str = "fusion") -> Any:
    config = load_config(f"cifar100_cpu:{method}")
    config.method = method  # So that `best`, which is a recipe of its own, is refused.
    config.data.padding = 2
    for recipe in (config.base, config.incremental):
        recipe.update(optimiser="nesterov", schedule="linear", warmup=0.1)
    config.base.update(epochs=16, sizes=(24,), grow_at=(0.68,))
    config.base.update(weight_decay=2 * config.base.weight_decay, decay_norms_and_biases=False)
    config.incremental.epochs = 7
    return config
