"""Serves an exported model with onnxruntime, numpy and Pillow: python serve.py MODEL PHOTO...

For HEIC photos, also `pip install pi-heif`.
"""

import contextlib
import json
import sys

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

FORMATS = ["JPEG", "PNG", "WEBP", "AVIF", "BMP", "GIF", "TIFF", "PPM"]
Image.MAX_IMAGE_PIXELS = 125_000_000  # Pillow refuses twice this, as `predict` does.
with contextlib.suppress(ImportError):
    import pi_heif

    pi_heif.register_heif_opener()
    FORMATS.append("HEIF")


def decoded(path: str) -> Image.Image:
    """Upright, in 8-bit RGB, with transparency on white."""
    photo = Image.open(path, formats=FORMATS)
    photo.load()
    white_is_zero = getattr(photo, "tag_v2", {}).get(262) == 0  # Pillow follows it up to 8 bits.
    with contextlib.suppress(Exception):  # With unreadable metadata, it stays as it is stored.
        photo = ImageOps.exif_transpose(photo)
    if photo.mode.startswith("I") or photo.mode == "F":
        values = np.array(photo, np.float32)
        whites = (1, 255, 65535) if photo.mode == "F" else (65535,)
        white = next((white for white in whites if values.max() <= 1.25 * white), None)
        if white is None or not values.min() >= -0.25 * values.max():
            raise ValueError("its values don't say what is black and what is white")
        hidden = values == photo.info.get("transparency")
        values = np.where(hidden, white, white - values if white_is_zero else values)
        photo = Image.fromarray(np.rint(values.clip(0, white) * (255 / white)).astype(np.uint8))
    if photo.has_transparency_data:
        photo = Image.alpha_composite(Image.new("RGBA", photo.size, "white"), photo.convert("RGBA"))
    return photo.convert("RGB")


def view_of(photo: Image.Image, resize: dict) -> np.ndarray:
    """What the model sees: uint8 [size, size, 3]. `resize` is from its metadata."""
    side = resize["short_side"]
    crop = resize["centre_crop"]
    resampling = Image.Resampling[resize["filter"].partition(",")[0].upper()]
    if max(photo.size) > resize.get("max_aspect", np.inf) * min(photo.size):
        return np.asarray(photo.resize((crop, crop), resampling))
    size = [side * n // min(photo.size) if resize["keeps_shape"] else side for n in photo.size]
    rounded = int if "rounded down" in resize["rounding"] else round
    left, top = (rounded((n - crop) / 2) for n in size)
    return np.asarray(photo.resize(size, resampling))[top : top + crop, left : left + crop]


def main(model: str, *paths: str) -> int:
    session = onnxruntime.InferenceSession(model)
    about = session.get_modelmeta().custom_metadata_map
    classes = json.loads(about["classes"])
    status = 0
    for path in paths:
        try:
            photo = decoded(path)
        except Exception as error:  # Decoders raise many kinds.
            hint = "" if "HEIF" in FORMATS else " For HEIC, `pip install pi-heif`."
            print(f"Can't read {path!r}: {error}.{hint}", file=sys.stderr)
            status = 2
            continue
        view = view_of(photo, json.loads(about["resize"]))
        (probabilities,), (familiarity,) = session.run(None, {"images": view[None]})
        answer = {
            "path": path,
            "class": classes[probabilities.argmax()],
            "probability": float(probabilities.max()),
            "known": bool(familiarity >= float(about["threshold"])),
        }
        print(json.dumps(answer))
    return status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
