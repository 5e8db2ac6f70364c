"""Turns whatever a user asks to classify into test views."""

import io
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np
from PIL import Image

from cil_jax._data.images.cropping import centre_view, fit_pixels
from cil_jax._data.images.decoding import BrokenImage, to_rgb
from cil_jax._data.images.transform import Transform
from cil_jax._data.sources import folders
from cil_jax._data.sources.catalog import Catalog
from cil_jax._devices.threads import thread_map
from cil_jax._errors import InputError

Picture = str | bytes | np.ndarray | Image.Image  # A string is a path, and bytes a file's content.
_DECODED_AT_ONCE = 128
Item = TypeVar("Item")
_log = logging.getLogger(__name__)


def pictures_in(images: object) -> Iterator[Picture]:
    """Flattens paths, folders, bytes, open files, PIL images, uint8 arrays, and lists of them."""
    if isinstance(images, str | os.PathLike):
        yield from folders.files_at(os.fspath(images))
    elif isinstance(images, Image.Image):
        yield images
    elif isinstance(images, bytes | bytearray | memoryview):
        yield bytes(images)
    elif isinstance(images, io.TextIOBase):
        raise InputError("A file that is open as text is not an image. Open it with 'rb'.")
    elif hasattr(images, "read"):
        yield from pictures_in(images.read())
    elif hasattr(images, "shape") and np.asarray(images).dtype.kind not in "OU":
        array = np.asarray(images)
        shaped = array.ndim == 2 or (array.ndim in (3, 4) and array.shape[-1] in (1, 3, 4))
        if array.dtype != np.uint8 or not shaped or 0 in array.shape[-3:]:
            raise InputError(
                f"An array of {array.dtype} {list(array.shape)} is not an image. Give uint8 "
                "[height, width, 3], or a batch of those."
            )
        yield from array if array.ndim == 4 else [array]
    elif isinstance(images, Iterable):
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
            return fit_pixels(transform, to_rgb(picture))
        content = picture if isinstance(picture, bytes) else folders.read_picture(picture)
        return centre_view(transform, content)
    except (BrokenImage, OSError) as error:
        return str(error)


def in_chunks(
    items: Sequence[Item], view: Callable[[Item], np.ndarray | str]
) -> Iterator[tuple[dict[int, str], list[int], np.ndarray]]:
    """The reasons of the broken items, and the others' positions and stacked views."""
    for start in range(0, len(items), _DECODED_AT_ONCE):
        found = dict(enumerate(thread_map(view, items[start : start + _DECODED_AT_ONCE]), start))
        broken = {i: reason for i, reason in found.items() if isinstance(reason, str)}
        readable = [i for i in found if i not in broken]
        yield broken, readable, np.array([found[i] for i in readable])


def catalog_views(
    transform: Transform, catalog: Catalog, rows: Sequence[int], broken: dict[str, str]
) -> Iterator[tuple[np.ndarray, list[int]]]:
    """Test views and their rows. A broken image is named, and its reason noted in `broken`."""

    def view(row: int) -> np.ndarray | str:
        try:
            return centre_view(transform, catalog.read(row))
        except (BrokenImage, OSError) as error:
            return str(error)

    for reasons, readable, views in in_chunks(rows, view):
        for position, reason in reasons.items():
            name = catalog.names[rows[position]]
            broken[name] = reason
            _log.warning("Skipping the broken image '%s': %s", name, reason)
        if readable:
            yield views, [rows[position] for position in readable]
