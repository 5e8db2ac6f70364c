"""The host's half of a view: decoding a file, and cutting uint8 pixels from it."""

import dataclasses
import math
from collections.abc import Sequence

import cv2
import numpy as np
from PIL import Image

from cil_jax._data.images.decoding import Encoded, decode
from cil_jax._data.images.transform import WHOLE_PICTURE, Transform, centre_boxes

_FILTERS = {"bilinear": Image.Resampling.BILINEAR, "bicubic": Image.Resampling.BICUBIC}
_LONGEST_ASPECT = 32  # Resizing all of a thinner strip could take gigabytes.


def _region(transform: Transform, pixels: np.ndarray, box: np.ndarray, size: int) -> np.ndarray:
    height, width = pixels.shape[:2]
    if height == width == size and (box == WHOLE_PICTURE).all():
        return pixels
    top, left, tall, wide = box.tolist()
    right = min(1, left + wide)
    bottom = min(1, top + tall)
    region = (left * width, top * height, right * width, bottom * height)
    image = Image.fromarray(pixels).resize((size, size), _FILTERS[transform.interpolation], region)
    return np.asarray(image)


def fit_pixels(transform: Transform, pixels: np.ndarray) -> np.ndarray:
    """The test view of decoded pixels: uint8 [view_size, view_size, 3]."""
    shape = pixels.shape[:2]
    size = transform.view_size
    (box,) = centre_boxes(transform, np.array([shape]))
    if transform.resize == "region" or max(shape) > _LONGEST_ASPECT * min(shape):
        return _region(transform, pixels, box, size)
    # Resizing first and cropping second rounds each pixel as a model's makers do.
    height, width = (round(size / share) for share in box[2:])
    resized = Image.fromarray(pixels).resize((width, height), _FILTERS[transform.interpolation])
    top = round(box[0] * height)
    left = round(box[1] * width)
    return np.asarray(resized)[top : top + size, left : left + size]


def centre_view(transform: Transform, content: bytes | Encoded) -> np.ndarray:
    """The test view of a file."""
    # With four times the pixels to spare, a reduced decode is lost in the resize's rounding.
    at_least = (4 * transform.short_side,) * 2 if transform.resize == "region" else None
    return fit_pixels(transform, decode(content, at_least))


def _resized(pixels: np.ndarray, size: int, out: np.ndarray | None = None) -> np.ndarray:
    # Bilinear sampling skips pixels once it shrinks by more than two.
    method = cv2.INTER_AREA if min(pixels.shape[:2]) > 2 * size else cv2.INTER_LINEAR
    return cv2.resize(pixels, (size, size), out, interpolation=method)


def canvas_of(transform: Transform, content: bytes | Encoded) -> tuple[np.ndarray, tuple[int, ...]]:
    """The square that training views are cut from, and the picture's true (height, width).

    The shape is zeros if the square is the centre view, and not the whole picture squeezed.
    """
    if not transform.keeps_whole_picture:
        return centre_view(dataclasses.replace(transform, test_size=0), content), (0, 0)
    side = transform.canvas_side
    if transform.canvas_size:  # It may be made again in every epoch, so it must be quick.
        pixels = decode(content, (side, side))
        return _resized(pixels, side), pixels.shape[:2]
    pixels = decode(content, (4 * side, 4 * side))
    return _region(transform, pixels, WHOLE_PICTURE, side), pixels.shape[:2]


def cut_crop(
    picture: Encoded, box: Sequence[float], out: np.ndarray, known_whole: bool = False
) -> None:
    """Writes a picture's box into `out` [size, size, 3], decoding no more than that needs."""
    size = len(out)
    at_least = math.ceil(size / box[2]), math.ceil(size / box[3])
    _resized(picture.cut(box, at_least, known_whole), size, out)


def cut_shifted(
    transform: Transform, content: bytes | Encoded, shift: np.ndarray, out: np.ndarray
) -> None:
    """Writes the canvas, moved by `shift` pixels and filled with black, into `out`."""
    canvas, _ = canvas_of(transform, content)
    movement = np.array([[1, 0, -shift[1]], [0, 1, -shift[0]]], np.float32)
    _resized(cv2.warpAffine(canvas, movement, canvas.shape[:2]), len(out), out)
