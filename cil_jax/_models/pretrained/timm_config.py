"""Reads timm's `config.json`."""

import math
import re
from collections.abc import Sequence

from cil_jax._models.pretrained.files import Json
from cil_jax._models.pretrained.layout import Keys, Reader

_HARMLESS = re.compile(r"num_classes|img_size|in_chans|dynamic_img_size|pretrained|.*drop.*")


def as_nested(config: Json) -> Json:
    """Earlier versions of timm wrote the preprocessing beside the architecture's name."""
    if "pretrained_cfg" in config or not {"architecture", "input_size"} <= config.keys():
        return config
    return {"label_names": config.get("labels"), **config, "pretrained_cfg": config}


def require_plain(
    reader: Reader, config: Json, architectures: str, pooling: str, harmless: Sequence[str] = ()
) -> None:
    """Refuses timm's variants, many of which have the plain model's tensors."""
    if "pretrained_cfg" not in config:
        return
    name = str(config.get("architecture"))
    if not re.fullmatch(architectures, name):
        reader.refuse(f"is timm's {name!r}, a variant that is not supported.")
    arguments = dict(config.get("model_args", {}))
    for source in (config, arguments):
        reader.require_plain(source, {"global_pool": (pooling,)})
    for key in arguments.keys() - {"global_pool", *harmless}:
        if not _HARMLESS.fullmatch(key):
            reader.refuse(f"was built with {key}={arguments[key]!r}, which is not supported.")


def preprocessing(reader: Reader, config: Json) -> Keys:
    stated = config["pretrained_cfg"]
    allowed = {"interpolation": ("bicubic", "bilinear"), "crop_mode": ("center", "squash")}
    reader.require_plain(stated, allowed)
    _, size, across = stated["input_size"]
    if size != across:
        reader.refuse(f"reads pictures of {across}x{size}, and only squares are supported.")
    return {
        "data.image_size": size,
        "data.crop_fraction": size / math.floor(size / stated.get("crop_pct", 0.875)),
        "data.interpolation": stated.get("interpolation", "bicubic"),
        "data.resize": "squash" if stated.get("crop_mode") == "squash" else "torchvision",
        "data.mean": tuple(stated["mean"]),
        "data.std": tuple(stated["std"]),
    }


def class_names(config: Json) -> list[str]:
    names = config.get("label_names") or config["pretrained_cfg"].get("label_names") or []
    if isinstance(names, dict):
        return [str(names[str(label)]) for label in range(len(names))]
    return list(map(str, names))
