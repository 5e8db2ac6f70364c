"""Turns an image file's bytes into upright 8-bit RGB, choosing the decoder by content."""

import io
import re
import threading
import warnings
from collections.abc import Sequence

import numpy as np
import pillow_heif
import simplejpeg
from PIL import Image, ImageOps

MAX_PIXELS = 500_000_000  # Above the 400 million of a pixel-shift camera.
# Pillow also knows formats that run other programs, such as EPS.
_FORMATS = ("JPEG", "PNG", "WEBP", "HEIF", "AVIF", "BMP", "GIF", "TIFF", "PPM")
_ORIENTATION = 0x0112
_RAW_HEADER = re.compile(rb"P6\n([1-9]\d{0,8}) ([1-9]\d{0,8})\n255\n")
Shape = tuple[int, int]  # Height and width.
# Where libjpeg-turbo, and so `pack`, writes a baseline colour frame's header and its height.
_FRAME = b"\xff\xc0\x00\x11\x08"
_HEIGHT_AT = 163
_CHROMA_ROWS = 2  # A row's colour is interpolated from the pair of rows below it too.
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
        limit = Image.MAX_IMAGE_PIXELS
        Image.MAX_IMAGE_PIXELS = None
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


def _upright_jpeg_shape(content: bytes) -> Shape | None:
    """The shape, if libjpeg-turbo alone decodes this correctly, from the header only."""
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


def as_raw(pixels: np.ndarray) -> bytes:
    """A PPM file: a line of text, and then the pixels as they are."""
    return b"P6\n%d %d\n255\n" % (pixels.shape[1], pixels.shape[0]) + pixels.tobytes()


def _raw_pixels(content: bytes) -> np.ndarray | None:
    """What `as_raw` wrote, without a copy."""
    header = _RAW_HEADER.match(content)
    if header is None:
        return None
    width, height = map(int, header.groups())
    if len(content) - header.end() != 3 * height * width:
        return None
    _refuse_if_huge(height, width)
    return np.frombuffer(content, np.uint8, offset=header.end()).reshape(height, width, 3)


class Encoded:
    """A picture whose `shape` is known. A plain JPEG is decoded only when its rows are asked for.

    Given `at_least`, a JPEG is decoded at a half, a quarter or an eighth of its size, if that is
    no smaller.
    """

    def __init__(self, content: bytes) -> None:
        self._content = content
        self._pixels = _raw_pixels(content)
        shape = _upright_jpeg_shape(content)
        if shape is None:
            self._pixels = _decode_any(content) if self._pixels is None else self._pixels
            shape = self._pixels.shape[0], self._pixels.shape[1]
        self.shape = shape

    def _reduction(self, at_least: Shape | None) -> int:
        if at_least is None or self._pixels is not None:
            return 1
        spare = min(side // max(least, 1) for side, least in zip(self.shape, at_least))
        return next((reduction for reduction in (8, 4, 2) if spare >= reduction), 1)

    def _reduced_shape(self, at_least: Shape | None) -> Shape:
        reduction = self._reduction(at_least)
        return -(-self.shape[0] // reduction), -(-self.shape[1] // reduction)

    def whole(self, at_least: Shape | None) -> np.ndarray:
        if self._pixels is not None:
            return self._pixels
        height, width = self._reduced_shape(at_least) if self._reduction(at_least) > 1 else (0, 0)
        try:
            return simplejpeg.decode_jpeg(self._content, min_height=height, min_width=width)
        except ValueError:  # It also refuses harmless flaws, which Pillow tells from real damage.
            self._pixels = _decode_any(self._content)
            return self._pixels

    def _top(self, rows: int) -> np.ndarray:
        """Told of a smaller height, the decoder stops there. It then can't report damage."""
        height = min(rows + _CHROMA_ROWS, self.shape[0]).to_bytes(2)
        shortened = self._content[:_HEIGHT_AT] + height + self._content[_HEIGHT_AT + 2 :]
        try:
            return simplejpeg.decode_jpeg(shortened, strict=False)
        except ValueError:
            return self.whole(None)

    def cut(self, box: Sequence[float], at_least: Shape, known_whole: bool = False) -> np.ndarray:
        """The pixels of a box (top, left, height, width), given as shares of the sides."""
        plain = self._pixels is None and self._content.startswith(_FRAME, _HEIGHT_AT - len(_FRAME))
        stops_early = known_whole and plain and self._reduction(at_least) == 1
        pixels = None if stops_early else self.whole(at_least)
        shape = self.shape if pixels is None else pixels.shape[:2]
        top, left, tall, wide = (round(share * side) for share, side in zip(box, shape * 2))
        bottom = top + max(tall, 1)
        pixels = self._top(bottom) if pixels is None else pixels
        return pixels[top:bottom, left : left + max(wide, 1)]


def decode(content: bytes, at_least: Shape | None = None) -> np.ndarray:
    """Returns uint8 [height, width, 3], or raises BrokenImage."""
    return Encoded(content).whole(at_least)


warnings.filterwarnings("ignore", "(Possibly c|C)orrupt EXIF", module="PIL")
