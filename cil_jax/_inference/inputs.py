"""Turns whatever a user asks to classify into test views."""

import os
from collections.abc import Iterable, Iterator

import numpy as np
from PIL import Image, ImageOps

from cil_jax._data import folders
from cil_jax._data.decoding import BrokenImage, to_rgb
from cil_jax._data.transform import Transform
from cil_jax._data.views import centre_view, fit_pixels
from cil_jax._errors import InputError
from cil_jax._storage import fileio

Picture = str | np.ndarray | Image.Image  # A string is a file's path.


def _files_at(given: str) -> list[str]:
    path = fileio.resolve(given)
    if not given or not path.exists():
        raise InputError(f"{given!r} doesn't exist. Give an image file, or a folder of them.")
    if not path.is_dir():
        return [given]
    names = folders.list_images(str(path))[0]
    if not names:
        raise InputError(f"{given!r} holds no images. Give an image file, or a folder of them.")
    return [os.path.join(given, name) for name in names]


def pictures_in(images: object) -> Iterator[Picture]:
    """Flattens paths, folders, PIL images, uint8 arrays, batches and lists of any of them."""
    if isinstance(images, str | os.PathLike):
        yield from _files_at(os.fspath(images))
    elif isinstance(images, Image.Image):
        yield images
    elif hasattr(images, "shape") and np.asarray(images).dtype.kind not in "OU":
        array = np.asarray(images)
        shaped = array.ndim == 2 or (array.ndim in (3, 4) and array.shape[-1] in (1, 3, 4))
        if array.dtype != np.uint8 or not shaped or 0 in array.shape[-3:]:
            raise InputError(
                f"An array of {array.dtype} {list(array.shape)} is not an image. Give uint8 "
                "[height, width, 3], or a batch of those."
            )
        yield from array if array.ndim == 4 else [array]
    elif isinstance(images, Iterable) and not isinstance(images, bytes):
        for item in images:
            yield from pictures_in(item)
    else:
        raise InputError(f"A {type(images).__name__} is not an image. Give a path or an array.")


def view_of(transform: Transform, picture: Picture) -> np.ndarray | str:
    """The picture's test view, or the reason why it is broken."""
    if isinstance(picture, np.ndarray):
        picture = Image.fromarray(picture[..., 0] if picture.shape[2:] == (1,) else picture)
    try:
        if isinstance(picture, Image.Image):
            return fit_pixels(transform, to_rgb(ImageOps.exif_transpose(picture)))
        return centre_view(transform, fileio.resolve(picture).read_bytes())
    except (BrokenImage, OSError) as error:
        return str(error)
