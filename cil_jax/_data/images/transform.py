"""The keys that shape an image, and which part of a picture a view shows."""

import dataclasses

import numpy as np

# How a view spends its uniform numbers. A new use goes last, so that earlier ones keep theirs.
POSITION = slice(0, 2)
FLIP = 2
JITTER = slice(3, 8)
CROP_TRIES = slice(8, 28)
TRIVIAL = slice(28, 31)
ERASING = slice(31, 36)
DRAWS = 36

# A box is (top, left, height, width), as shares of the picture's sides.
WHOLE_PICTURE = np.array([0.0, 0.0, 1.0, 1.0])


@dataclasses.dataclass(frozen=True)
class Transform:
    """The `data.*` keys that shape an image. `docs/configuration.md` explains each."""

    image_size: int = 224
    test_size: int = 0
    canvas_size: int = 0
    crop_fraction: float = 0.875
    interpolation: str = "bilinear"
    resize: str = "region"
    max_aspect: float = 0.0
    augment: str = "resized_crop"
    min_area: float = 0.08
    padding: int = 4
    flip: bool = True
    jitter: tuple[float, ...] = (0.4, 0.4, 0.4, 0.2)
    trivial_augment: bool = False
    erasing: float = 0.0
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)

    @property
    def view_size(self) -> int:
        """The side of a test view."""
        return self.test_size or self.image_size

    @property
    def short_side(self) -> int:
        """What the test transform resizes the short side to, before its centre crop."""
        return round(self.view_size / self.crop_fraction)

    @property
    def keeps_whole_picture(self) -> bool:
        """Whether a canvas is the whole picture. Otherwise it is the centre view."""
        return self.augment == "resized_crop"

    @property
    def canvas_side(self) -> int:
        if not self.keeps_whole_picture:
            return self.image_size
        return self.canvas_size or round(max(self.image_size, self.view_size) / self.crop_fraction)

    @property
    def is_random(self) -> bool:
        """Whether two training views of a picture can differ."""
        changes_pixels = any(self.jitter) or self.trivial_augment or self.erasing > 0
        return self.augment != "none" or self.flip or changes_pixels


def _are_long(transform: Transform, shapes: np.ndarray) -> np.ndarray:
    """Bool [n, 1]: whether a square cut from each picture would leave out too much of it."""
    limit = transform.max_aspect or np.inf
    return shapes.max(1, keepdims=True) > limit * shapes.min(1, keepdims=True)


def centre_boxes(transform: Transform, shapes: np.ndarray) -> np.ndarray:
    """Test views [n, 4] of pictures of `shapes` [n, 2], rounded as torchvision rounds them."""
    if transform.resize == "squash":
        resized = np.full(shapes.shape, transform.short_side)
    else:
        resized = np.floor(transform.short_side * shapes / shapes.min(1, keepdims=True))
    rounded = np.floor if transform.resize == "transformers" else np.round
    corner = rounded((resized - transform.view_size) / 2)
    boxes = np.hstack([corner / resized, transform.view_size / resized])
    return np.where(_are_long(transform, shapes), WHOLE_PICTURE, boxes)


def shifts(transform: Transform, draws: np.ndarray) -> np.ndarray:
    """How far [n, 2] a `pad_crop` view lies from the centre view, in pixels."""
    padding = transform.padding if transform.augment == "pad_crop" else 0
    return (draws[:, POSITION] * (2 * padding + 1)).astype(int) - padding


def random_boxes(transform: Transform, shapes: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """Training views [n, 4]. For `pad_crop` they are shifts of the canvas, and may leave it."""
    if not transform.keeps_whole_picture:
        corner = shifts(transform, draws) / transform.image_size
        return np.hstack([corner, np.ones_like(corner)])
    # A long picture is cropped as the square that its test view squeezes it into.
    shapes = np.where(_are_long(transform, shapes), shapes.max(1, keepdims=True), shapes)
    tries = draws[:, CROP_TRIES].reshape(len(draws), -1, 2)
    share = transform.min_area + (1 - transform.min_area) * tries[..., 0]
    area = shapes.prod(1, keepdims=True) * share
    aspect = (4 / 3) ** (2 * tries[..., 1] - 1)
    sides = np.round(np.sqrt(np.stack([area / aspect, area * aspect], -1)))  # [n, tries, 2]
    fits = ((sides > 0) & (sides <= shapes[:, None])).all(-1)
    sides = sides[np.arange(len(draws)), fits.argmax(1)]
    corner = np.floor(draws[:, POSITION] * (shapes - sides + 1))
    # If no try fits: the largest central crop whose shape is allowed.
    largest = np.minimum(shapes, np.round(shapes[:, ::-1] * 4 / 3))
    central = np.hstack([(shapes - largest) // 2, largest])
    boxes = np.where(fits.any(1, keepdims=True), np.hstack([corner, sides]), central)
    return boxes / np.tile(shapes, 2)
