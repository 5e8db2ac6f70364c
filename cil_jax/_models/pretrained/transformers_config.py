"""Reads the `config.json` and `preprocessor_config.json` of Hugging Face's `transformers`."""

import numpy as np

from cil_jax._models.pretrained.files import Json
from cil_jax._models.pretrained.layout import Keys, Reader

_FILTERS = {2: "bilinear", 3: "bicubic"}  # By Pillow's numbers.
_CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
_CLIP_STD = (0.26862954, 0.26130258, 0.27577711)
# What each processor does where its file is silent.
_PROCESSORS: dict[str, Json] = {
    "ViT": {"resample": 2, "size": 224},
    "DeiT": {"resample": 3, "size": 256, "do_center_crop": True},
    "ConvNext": {"resample": 2, "size": 384},
    "Bit": {
        "resample": 3,
        "size": 224,
        "do_center_crop": True,
        "image_mean": _CLIP_MEAN,
        "image_std": _CLIP_STD,
    },
}
_USUAL_PROCESSOR = {"vit": "ViT", "resnet": "ConvNext", "dinov2": "Bit"}
_WARPED_FROM = 384  # From this size on, ConvNeXt's processor crops nothing.


def _side(reader: Reader, size: int | list[int] | Json) -> int:
    values = size.values() if isinstance(size, dict) else np.asarray(size).ravel().tolist()
    sides = {side for side in values if side is not None}
    if len(sides) != 1:
        reader.refuse(f"reads pictures of the size {size}, and only squares are supported.")
    return int(sides.pop())


def preprocessing(reader: Reader, config: Json, stated: Json) -> Keys:
    name = stated.get("image_processor_type") or stated.get("feature_extractor_type")
    name = name or _USUAL_PROCESSOR.get(config["model_type"], "")
    kind = name.partition("ImageProcessor")[0].removesuffix("FeatureExtractor")
    if kind not in _PROCESSORS:
        reader.refuse(f"prepares pictures with {name!r}, which is not supported.")
    stated = {**_PROCESSORS[kind], **{k: v for k, v in stated.items() if v is not None}}
    reader.require_plain(stated, {"resample": tuple(_FILTERS), "do_resize": (True,)})
    size = resized = _side(reader, stated["size"])
    if isinstance(stated["size"], dict):
        keeps_shape = bool(stated["size"].get("shortest_edge"))
    else:
        keeps_shape = kind == "Bit"
    if kind == "ConvNext":
        keeps_shape = size < _WARPED_FROM
        resized = int(size / stated.get("crop_pct", 0.875)) if keeps_shape else size
    elif stated.get("do_center_crop"):
        size = _side(reader, stated.get("crop_size", 224))
    elif keeps_shape:
        reader.refuse("keeps each picture's own shape, and only squares are supported.")
    if size > resized:
        reader.refuse("pads its pictures, which is not supported.")
    # Our mean and deviation are of pixels from 0 to 1, whatever the model's own scale.
    scale = 255 * stated.get("rescale_factor", 1 / 255) if stated.get("do_rescale", True) else 255

    def statistic(key: str, neutral: float) -> tuple[float, ...]:
        values = stated.get(key, 0.5) if stated.get("do_normalize", True) else neutral
        return tuple(np.broadcast_to(np.divide(values, scale), 3).round(12).tolist())

    return {
        "data.image_size": size,
        "data.crop_fraction": size / resized,
        "data.interpolation": _FILTERS[stated["resample"]],
        "data.resize": "transformers" if keeps_shape else "squash",
        "data.mean": statistic("image_mean", 0),
        "data.std": statistic("image_std", 1),
    }


def class_names(config: Json) -> list[str]:
    names = config.get("id2label", {})
    return [str(names[str(label)]) for label in range(len(names))]
