"""ImageNet-R in ten tasks of twenty classes, on a pretrained ViT-B/16. Not run.

Name the method after a colon, as in imagenet_r.py:ranpac. `ncm`, `ranpac`, `fecam` and `slca` have
their published weights and recipes. The others have those of cifar100_vit.py.
"""

from typing import Any

from cil_jax import load_config

PRESET = True  # Its keys yield to those of a model that you give as model.pretrained.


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
        for recipe in (config.base, config.incremental):
            recipe.update(epochs=50, drops=(0.8,))
    return config
