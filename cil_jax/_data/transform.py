"""Which part of a picture a view shows, and the host's half of cutting it out."""

import dataclasses
import itertools
import math
from collections.abc import Sequence

import cv2
import numpy as np
from ml_collections import ConfigDict
from PIL import Image

from cil_jax._data.decoding import decode, upright_jpeg_shape

# A box is (top, left, height, width), as shares of the picture's sides.
Box = tuple[float, float, float, float]
WHOLE_PICTURE: Box = (0.0, 0.0, 1.0, 1.0)
# How a view spends its uniform numbers: position, flip, jitter amounts and order, ten crop tries.
DRAWS = 28
FLIP, _AMOUNTS, _ORDER, _TRIES = 2, slice(3, 7), 7, 8
_ORDERS = np.array(list(itertools.permutations(range(4))))
_HUE = 3

cv2.setNumThreads(0)  # Images are decoded in parallel, so each should keep to one thread.


@dataclasses.dataclass(frozen=True)
class Transform:
    """The `data.*` keys that shape an image."""

    image_size: int
    crop_fraction: float
    augment: str
    min_area: float
    padding: int
    flip: bool
    jitter: tuple[float, ...]
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @property
    def short_side(self) -> int:
        """What the test transform resizes the short side to, before its centre crop."""
        return round(self.image_size / self.crop_fraction)

    @property
    def keeps_whole_picture(self) -> bool:
        return self.augment == "resized_crop"


def transform_of(config: ConfigDict) -> Transform:
    return Transform(**{f.name: config.data[f.name] for f in dataclasses.fields(Transform)})


def centre_box(transform: Transform, height: int, width: int) -> Box:
    """The test view, rounded as torchvision's Resize and CenterCrop round it."""
    size, short = transform.image_size, min(height, width)
    tall, wide = (int(transform.short_side * side / short) for side in (height, width))
    return (
        round((tall - size) / 2) / tall,
        round((wide - size) / 2) / wide,
        size / tall,
        size / wide,
    )


def random_box(transform: Transform, height: int, width: int, draws: Sequence[float]) -> Box:
    """A training view. For `pad_crop` it is a shift of the test view, and may leave it."""
    if transform.augment == "none":
        return WHOLE_PICTURE
    if transform.augment == "pad_crop":
        pad, size = transform.padding, transform.image_size
        down, across = (int(draw * (2 * pad + 1)) - pad for draw in draws[:2])
        return down / size, across / size, 1.0, 1.0
    for attempt in range(_TRIES, DRAWS, 2):
        area = height * width * (transform.min_area + (1 - transform.min_area) * draws[attempt])
        aspect = (4 / 3) ** (2 * draws[attempt + 1] - 1)
        tall, wide = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < tall <= height and 0 < wide <= width:
            top, left = int(draws[0] * (height - tall + 1)), int(draws[1] * (width - wide + 1))
            break
    else:
        tall, wide = min(height, round(width * 4 / 3)), min(width, round(height * 4 / 3))
        top, left = (height - tall) // 2, (width - wide) // 2
    return top / height, left / width, tall / height, wide / width


def jitter_plan(transform: Transform, draws: np.ndarray) -> dict[str, np.ndarray]:
    """Colour jitter in a random order, as numbers for `augment.jitter`.

    Brightness, contrast and saturation each blend a pixel with its grey and the picture's mean
    grey. `blends` [batch, 6, 3] holds three such blends before the hue's turn and three after.
    """
    amounts = (2 * draws[:, _AMOUNTS] - 1) * transform.jitter
    order = _ORDERS[(draws[:, _ORDER] * len(_ORDERS)).astype(int)]
    hue_at = np.argmax(order == _HUE, 1) if transform.jitter[_HUE] else np.full(len(order), 4)
    blends = np.tile(np.array([1, 0, 0], np.float32), (len(draws), 6, 1))
    rows, blend_order = np.arange(len(draws)), order[order != _HUE].reshape(-1, 3)
    for turn, kind in enumerate(blend_order.T):
        change = amounts[rows, kind]
        blend = np.stack([1 + change, -change * (kind == 2), -change * (kind == 1)], 1)
        blends[rows, turn + 3 * (turn >= hue_at)] = blend
    return {"blends": blends, "hue": amounts[:, _HUE].astype(np.float32)}


def _antialiased(pixels: np.ndarray, box: Box, size: int) -> np.ndarray:
    height, width = pixels.shape[:2]
    if (height, width) == (size, size) and box == WHOLE_PICTURE:
        return pixels
    top, left, bottom, right = box[0], box[1], min(1, box[0] + box[2]), min(1, box[1] + box[3])
    region = (left * width, top * height, right * width, bottom * height)
    resized = Image.fromarray(pixels).resize((size, size), Image.Resampling.BILINEAR, region)
    return np.asarray(resized)


def fit_pixels(transform: Transform, pixels: np.ndarray) -> np.ndarray:
    return _antialiased(pixels, centre_box(transform, *pixels.shape[:2]), transform.image_size)


def _decode_for_resizing(transform: Transform, content: bytes) -> np.ndarray:
    # With four times the pixels to spare, a reduced decode is lost in the resize's rounding.
    return decode(content, (4 * transform.short_side,) * 2)


def centre_view(transform: Transform, content: bytes) -> np.ndarray:
    """The test transform of a file: uint8 [image_size, image_size, 3]."""
    return fit_pixels(transform, _decode_for_resizing(transform, content))


def canvas_of(transform: Transform, content: bytes) -> tuple[np.ndarray, tuple[int, ...]]:
    """The whole picture squeezed onto a square, and its true (height, width)."""
    pixels = _decode_for_resizing(transform, content)
    return _antialiased(pixels, WHOLE_PICTURE, transform.short_side), pixels.shape[:2]


def training_view(transform: Transform, content: bytes, draws: Sequence[float]) -> np.ndarray:
    """A file's random crop, before flip and jitter: uint8 [image_size, image_size, 3]."""
    size = transform.image_size
    if not transform.keeps_whole_picture:
        top, left = (round(share * size) for share in random_box(transform, size, size, draws)[:2])
        shift = np.array([[1, 0, -left], [0, 1, -top]], np.float32)
        return cv2.warpAffine(centre_view(transform, content), shift, (size, size))
    if shape := upright_jpeg_shape(content):  # The crop decides how far decoding may reduce.
        box = random_box(transform, *shape, draws)
        pixels = decode(content, (math.ceil(size / box[2]), math.ceil(size / box[3])))
    else:
        pixels = decode(content)
        box = random_box(transform, pixels.shape[0], pixels.shape[1], draws)
    top, left, tall, wide = (round(share * side) for share, side in zip(box, pixels.shape[:2] * 2))
    crop = pixels[top : top + max(tall, 1), left : left + max(wide, 1)]
    # Bilinear sampling skips pixels once it shrinks by more than two.
    method = cv2.INTER_AREA if min(tall, wide) > 2 * size else cv2.INTER_LINEAR
    return cv2.resize(crop, (size, size), interpolation=method)
