"""CUB-200-2011 in ten tasks of twenty classes, on a pretrained ViT-B/16. Not run.

Name the method after a colon, as in cub200.py:ranpac. The weights and recipes are those of
imagenet_r.py, but for RanPAC's adapters, and the split is the data's own.
"""

from typing import Any

from cil_jax import load_config

PRESET = True  # Its keys yield to those of a model that you give as model.pretrained.


def get_config(method: str = "fusion") -> Any:
    config = load_config(f"imagenet_r:{method}")
    config.data.name = "cub200"
    if method == "ranpac":
        config.ranpac.bottleneck = 64
    return config
