"""Serves an exported model with onnxruntime, numpy and Pillow: python serve.py MODEL PHOTO..."""

import json
import sys

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

session = onnxruntime.InferenceSession(sys.argv[1])
about = session.get_modelmeta().custom_metadata_map
classes = json.loads(about["classes"])
resize = json.loads(about["resize"])


def view_of(path: str) -> np.ndarray:
    photo = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
    side = resize["short_side"]
    crop = resize["centre_crop"]
    size = [side * n // min(photo.size) if resize["keeps_shape"] else side for n in photo.size]
    rounded = int if "rounded down" in resize["rounding"] else round
    left, top = (rounded((n - crop) / 2) for n in size)
    resampling = Image.Resampling[resize["filter"].partition(",")[0].upper()]
    return np.asarray(photo.resize(size, resampling))[top : top + crop, left : left + crop]


for path in sys.argv[2:]:
    (probabilities,), (familiarity,) = session.run(None, {"images": view_of(path)[None]})
    answer = {
        "path": path,
        "class": classes[probabilities.argmax()],
        "probability": float(probabilities.max()),
        "known": bool(familiarity >= float(about["threshold"])),
    }
    print(json.dumps(answer))
