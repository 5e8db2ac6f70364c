"""CIFAR-100, 50 + 5x10, with ResNet-32 and each method's published recipe.

Name the method after a colon, as in cifar100.py:podnet. Score fusion has no published CIFAR
recipe; it and the two bounds take PODNet's schedule.
"""

from typing import Any

from cil_jax import load_config

RECIPES: dict[str, dict[str, Any]] = {
    "bic": {"epochs": 250, "schedule": "step", "drops": (0.4, 0.6, 0.8), "weight_decay": 2e-4},
    "icarl": {"epochs": 70, "schedule": "step", "drops": (0.7, 0.9), "drop_factor": 0.2},
}


def get_config(method: str = "fusion") -> Any:
    config = load_config(f"cifar100_cpu:{method}")
    config.model.update(depth=32, style="podnet", split="layer3")
    if method == "podnet":
        config.data.jitter = (63 / 255, 0.0, 0.0, 0.0)
    for recipe in (config.base, config.incremental):
        recipe.update(RECIPES.get(method, {"epochs": 160}))
    return config
