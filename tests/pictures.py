"""Small picture files, and what a data set makes of them."""

import io
import struct

import numpy as np
from PIL import Image

from cil_jax._data.images import cropping
from cil_jax._data.images.decoding import Encoded
from cil_jax._data.images.transform import random_boxes, shifts
from cil_jax._data.sources import catalog


def encoded(pixels, kind="PNG", **options):
    Image.fromarray(pixels).save(content := io.BytesIO(), kind, **options)
    return content.getvalue()


def grey_tiff(stored, photometric):
    """Pillow writes no TIFF of more than 8 bits in which 0 is white."""
    height, width = stored.shape
    tags = {256: width, 257: height, 258: 8 * stored.itemsize, 259: 1, 262: photometric, 273: 256}
    tags |= {278: height, 279: stored.nbytes, 339: 3 if stored.dtype.kind == "f" else 1}
    table = b"".join(struct.pack("<HHII", tag, 3, 1, value) for tag, value in tags.items())
    header = b"II*\0" + struct.pack("<IH", 8, len(tags)) + table
    return header.ljust(256, b"\0") + stored.tobytes()


def smooth_picture(height, width):
    coarse = np.random.default_rng(0).integers(0, 256, (4, 5, 3), np.uint8)
    return np.asarray(Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC))


def write(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(encoded(smooth_picture(9, 9)))
    return root


def listed(found):
    rows = zip(found.names, found.labels, found.splits)
    return {name: (found.classes[label], catalog.SPLIT_NAMES[split]) for name, label, split in rows}


def scene(seed, colour=(128, 128, 128), size=(96, 72)):
    """A smooth picture round a colour, which no other seed's resembles."""
    coarse = np.random.default_rng([seed, *colour]).normal(colour, 30, (6, 6, 3)).clip(0, 255)
    return Image.fromarray(coarse.astype(np.uint8)).resize(size, Image.Resampling.BICUBIC)


def write_scenes(root, colours, seeds):
    for name, colour in colours.items():
        (root / name).mkdir(parents=True, exist_ok=True)
        for seed in seeds:
            scene(seed, colour).save(root / name / f"scene{seed}.png")
    return root


def mailed(source, target):
    """Writes a shrunk JPEG copy."""
    target.parent.mkdir(parents=True, exist_ok=True)
    Image.open(source).resize((64, 48)).save(target, quality=80)
    return target


def training_view(transform, content, draws):
    out = np.zeros((transform.image_size,) * 2 + (3,), np.uint8)
    if transform.augment == "pad_crop":
        cropping.cut_shifted(transform, content, shifts(transform, np.array([draws]))[0], out)
    else:
        picture = Encoded(content)
        (box,) = random_boxes(transform, np.array([picture.shape]), np.array([draws]))
        cropping.cut_crop(picture, box, out)
    return out
