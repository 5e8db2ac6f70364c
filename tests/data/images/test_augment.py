"""The devices' augmentations against Pillow, and the test transforms against their makers'."""

import jax
import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageOps

from cil_jax._data.images import augment, cropping, trivial_augment
from cil_jax._data.images.transform import DRAWS, TRIVIAL, Transform

SIZE = 48


def picture(height=SIZE, width=SIZE):
    coarse = np.random.default_rng(0).integers(40, 200, (6, 7, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def affine(image, *matrix):
    return image.transform(image.size, Image.Transform.AFFINE, matrix)


# Each at 0.6 of its full strength.
BY_PILLOW = {
    "identity": lambda x: x,
    "shear_x": lambda x: affine(x, 1, 0.594, -0.594 * SIZE / 2, 0, 1, 0),
    "shear_y": lambda x: affine(x, 1, 0, 0, 0.594, 1, -0.594 * SIZE / 2),
    "translate_x": lambda x: affine(x, 1, 0, 19, 0, 1, 0),
    "translate_y": lambda x: affine(x, 1, 0, 0, 0, 1, 19),
    "rotate": lambda x: x.rotate(81),
    "brightness": lambda x: ImageEnhance.Brightness(x).enhance(1.594),
    "saturation": lambda x: ImageEnhance.Color(x).enhance(1.594),
    "contrast": lambda x: ImageEnhance.Contrast(x).enhance(1.594),
    "sharpness": lambda x: ImageEnhance.Sharpness(x).enhance(1.594),
    "posterise": lambda x: ImageOps.posterize(x, 4),
    "solarise": lambda x: ImageOps.solarize(x, 102),
    "autocontrast": ImageOps.autocontrast,
    "equalise": ImageOps.equalize,
}


def test_each_trivial_change_is_pillows():
    noise = np.random.default_rng(1).integers(0, 40, (SIZE, SIZE, 3), np.uint8)
    image = Image.fromarray(picture() + noise)  # With detail for sharpening to change.
    names, draws = trivial_augment.CHANGES, np.zeros((14, DRAWS))
    draws[:, TRIVIAL] = [[(i + 0.5) / 14, 18.5 / 31, 0.9] for i in range(14)]
    found = jax.jit(trivial_augment.apply)(np.float32([image] * 14), trivial_augment.plan(draws))
    for name, ours in zip(names, np.asarray(found), strict=True):
        assert np.abs(ours - np.asarray(BY_PILLOW[name](image))).mean() < 0.8, name
        assert (np.abs(ours - np.asarray(image)).mean() > 2) == (name != "identity"), name


@pytest.mark.parametrize("seed", range(3))
def test_erasing_blanks_one_box_of_its_share_of_the_images(seed):
    draws = np.random.default_rng(seed).random((400, DRAWS))
    boxes = augment.erasing_plan(Transform(erasing=0.25), draws)
    blank = np.asarray(augment.erase(np.ones((400, 64, 64, 1)), boxes))[..., 0] == 0
    area = blank.mean((1, 2))
    assert 0.18 < (area > 0).mean() < 0.32 and 0.01 < area[area > 0].min() < area.max() < 0.36
    np.testing.assert_array_equal(blank, blank.any(2, keepdims=True) & blank.any(1, keepdims=True))


def test_a_small_test_size_leaves_the_canvases_sharp():
    assert [Transform(test_size=size).canvas_side for size in (0, 112, 448)] == [256, 256, 512]


def test_a_padded_crop_at_a_smaller_size_is_the_full_crop_shrunk():
    canvas, box = np.asarray(picture(32, 32))[None], np.float32([[4 / 32, -3 / 32, 1, 1]])
    full = np.asarray(augment.crop(canvas, box, 32, zero_outside=True))[0]
    shrunk = Image.fromarray(full.astype(np.uint8)).resize((16, 16), Image.Resampling.BILINEAR)
    found = augment.crop(canvas, box, 16, zero_outside=True)[0]
    assert np.abs(found - np.asarray(shrunk))[1:-1, 1:-1].max() < 1.5


@pytest.mark.parametrize(
    ("resize", "shape", "corner"),
    [
        ("torchvision", (47, 32), (10, 2)),
        ("transformers", (47, 32), (9, 2)),
        ("squash", (32, 32), (2, 2)),
    ],
)
def test_the_makers_test_transforms_are_exact(resize, shape, corner):
    transform = Transform(image_size=16, test_size=28, resize=resize, interpolation="bicubic")
    image = picture(60, 89)
    expected = image.resize(shape, Image.Resampling.BICUBIC).crop((*corner, *np.add(corner, 28)))
    np.testing.assert_array_equal(cropping.fit_pixels(transform, np.asarray(image)), expected)
