"""Turns an image file's bytes into upright 8-bit RGB, choosing the decoder by content."""

import io
import threading
import warnings

import numpy as np
import pillow_heif
import simplejpeg
from PIL import Image, ImageOps

MAX_PIXELS = 500_000_000  # Above the 400 million of a pixel-shift camera.
# Pillow also knows formats that run other programs, such as EPS.
_FORMATS = ("JPEG", "PNG", "WEBP", "HEIF", "AVIF", "BMP", "GIF", "TIFF", "PPM")
_ORIENTATION = 0x0112
_header_lock = threading.Lock()

pillow_heif.register_heif_opener()


class BrokenImage(Exception):
    """The bytes are not a whole image. The message says why."""


def _refuse_if_huge(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise BrokenImage(f"{width}x{height} is past the limit of {MAX_PIXELS:,} pixels")


def _open(content: bytes) -> Image.Image:
    # Pillow's own limit is global and below real cameras'. It is lifted only while a header is
    # read, and ours applies instead.
    with _header_lock:
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            image = Image.open(io.BytesIO(content), formats=_FORMATS)
        finally:
            Image.MAX_IMAGE_PIXELS = limit
    _refuse_if_huge(image.height, image.width)
    return image


def to_rgb(image: Image.Image) -> np.ndarray:
    """Rescales 16 bits, and puts transparency on white."""
    if image.mode.startswith("I") or image.mode == "F":
        values = np.asarray(image, np.float32)
        full = 65535 if image.mode != "F" else 1 if values.max() <= 1 else 255
        image = Image.fromarray(np.rint(values.clip(0, full) * (255 / full)).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image.convert("RGB"))


def _decode_any(content: bytes) -> np.ndarray:
    if not content:
        raise BrokenImage("the file is empty")
    try:
        return to_rgb(ImageOps.exif_transpose(_open(content)))
    except Image.UnidentifiedImageError as error:
        raise BrokenImage("its content is not an image in a known format") from error
    except BrokenImage:
        raise
    except Exception as error:  # Pillow's decoders raise many kinds on damaged input.
        raise BrokenImage(str(error) or type(error).__name__) from error


def upright_jpeg_shape(content: bytes) -> tuple[int, int] | None:
    """(height, width) if libjpeg-turbo alone decodes this correctly, from the header only."""
    if not content.startswith(b"\xff\xd8"):
        return None
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(content)
        has_exif = content.find(b"Exif\0\0", 0, 1 << 17) >= 0
        turned = has_exif and _open(content).getexif().get(_ORIENTATION, 1) != 1
    except Exception:  # The general decoder names the fault, if there is one.
        return None
    _refuse_if_huge(height, width)
    return None if turned or colours in ("CMYK", "YCCK") else (height, width)


def decode(content: bytes, at_least: tuple[int, int] | None = None) -> np.ndarray:
    """Returns uint8 [height, width, 3], or raises BrokenImage.

    Given `at_least`, a JPEG may be decoded at a half, a quarter or an eighth of its size, if
    that is no smaller.
    """
    shape = upright_jpeg_shape(content)
    if shape is None:
        return _decode_any(content)
    reduction = 1
    while (
        at_least and reduction < 8 and all(s >= 2 * reduction * a for s, a in zip(shape, at_least))
    ):
        reduction *= 2
    height, width = (-(-side // reduction) if reduction > 1 else 0 for side in shape)
    try:
        return simplejpeg.decode_jpeg(content, min_height=height, min_width=width)
    except ValueError:  # It also refuses harmless flaws, which Pillow tells from real damage.
        return _decode_any(content)


warnings.filterwarnings("ignore", "(Possibly c|C)orrupt EXIF", module="PIL")
