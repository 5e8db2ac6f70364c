"""ImageNet-R in ten tasks of twenty classes, on a pretrained ViT-B/16. Not run.

Name the method after a colon, as in imagenet_r.py:ranpac. `ncm`, `ranpac`, `fecam`, `slca` and
the prompt and adapter methods have their published weights and recipes. The others have those of
cifar100_vit.py.
"""

from typing import Any

from cil_jax import load_config

PRESET = True  # Its keys yield to those of a model that you give as model.pretrained.

_ADAPTERS = {"learning_rate": 0.05, "weight_decay": 0.005, "batch_size": 16}
# Where a recipe differs from CIFAR-100's.
RECIPES: dict[str, dict[str, Any]] = {
    "slca": {"epochs": 50, "drops": (0.8,)},
    "l2p": {"epochs": 10, "batch_size": 32},
    "dualprompt": {"epochs": 10},
    "coda_prompt": {"epochs": 50},
    "aper": _ADAPTERS | {"epochs": 10},
    "ease": _ADAPTERS,
    "inflora": {"epochs": 50},
}


def get_config(method: str = "fusion") -> Any:
    config = load_config(f"cifar100_vit:{method}")
    config.data.update(name="imagenet_r", crop_fraction=0.875)
    config.protocol.update(base_classes=20, increment=20)
    if method in ("ncm", "ranpac"):
        config.model.pretrained = "timm/vit_base_patch16_224.augreg_in21k_ft_in1k"
    if method == "fecam":
        config.fecam.update(diagonal=10.0, off_diagonal=10.0)
    if method == "slca":
        config.data.jitter = (0.0,) * 4
    if method == "ranpac":
        config.ranpac.bottleneck = 0
    if method == "inflora":
        config.inflora.first_share = 0.98
    for recipe in (config.base, config.incremental):
        recipe.update(RECIPES.get(method, {}))
    return config
