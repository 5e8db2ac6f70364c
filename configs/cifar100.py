"""CIFAR-100, 50 + 5x10, from scratch, with each method's published network and recipe.

Name the method after a colon, as in cifar100.py:podnet. Score fusion has no published CIFAR
recipe; it and the two bounds take PODNet's network and schedule. The methods that were published
only on pretrained weights take FeCAM's base. TrivialAugment and erasing replace AutoAugment and
Cutout.
"""

from typing import Any

from cil_jax import load_config

PRESET = True  # Its keys yield to those of a model that you give as model.pretrained.

Keys = dict[str, Any]


def steps(epochs: int, *drops: int, **others: float) -> Keys:
    shares = tuple(drop / epochs for drop in drops)
    return {"epochs": epochs, "schedule": "step", "drops": shares, **others}


def always(recipe: Keys) -> Keys:
    return {"base": recipe, "incremental": recipe}


RESNET_32 = {"depth": 32, "split": "layer3"}
# The published figures of iCaRL and BiC on this protocol are from PODNet's authors, on theirs.
PODNETS = {"model": {"style": "podnet"}}
RESNET_18 = {"depth": 18, "width": 64, "split": "layer4"}
BRIGHTNESS = {"jitter": (63 / 255, 0.0, 0.0, 0.0)}
FECAM = {
    "model": RESNET_18,
    "data": BRIGHTNESS | {"trivial_augment": True},
    "base": {"epochs": 200},
}
RECIPES: dict[str, Keys] = {
    "podnet": PODNETS | always({"epochs": 160}) | {"data": BRIGHTNESS},
    "bic": PODNETS | always(steps(250, 100, 150, 200, weight_decay=2e-4)),
    "icarl": PODNETS | always(steps(70, 49, 63, drop_factor=0.2)),
    "lwf": {
        "data": BRIGHTNESS,
        "base": steps(200, 60, 120, 160),
        "incremental": steps(250, 60, 120, 180, 220, weight_decay=2e-4),
    },
    "wa": {
        "data": BRIGHTNESS,
        "base": steps(200, 60, 120, 170),
        "incremental": steps(170, 60, 100, 140, weight_decay=2e-4),
        "wa": {"non_negative": False},
    },
    "lucir": always(steps(160, 80, 120)),
    "der": {
        "model": RESNET_18,
        "data": BRIGHTNESS,
        "base": steps(200, 70, 130, 170, warmup=10 / 200),
        "incremental": steps(170, 110, 130, warmup=10 / 170),
        "der": {"temperature": 5.0, "balance_views": 30},
    },
    "foster": {
        "data": BRIGHTNESS | {"trivial_augment": True, "erasing": 1.0},
        "base": {"epochs": 200},
        "incremental": {"epochs": 170},
    },
    "acil": {
        "data": {"trivial_augment": True},
        "base": {"epochs": 300, "batch_size": 256, "learning_rate": 0.5},
        "acil": {"width": 8192},
    },
    "fecam": FECAM,
    "ncm": FECAM,
    "ranpac": FECAM | {"ranpac": {"width": 10000}},
    "slca": FECAM | {"incremental": steps(20, 18, learning_rate=0.01)},
}


def get_config(method: str = "fusion") -> Any:
    config = load_config(f"cifar100_cpu:{method}")
    config.method = method  # So that `best`, which is a recipe of its own, is refused.
    config.data.dev_from = "train"
    config.model.update(RESNET_32)
    config.update(RECIPES.get(method, PODNETS | always({"epochs": 160})))
    return config
