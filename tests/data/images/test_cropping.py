"""Random crops and colour jitter."""

import colorsys
import itertools

import numpy as np
import pytest
import simplejpeg
from pictures import encoded, smooth_picture, training_view

from cil_jax._data.images import augment, cropping
from cil_jax._data.images.decoding import Encoded, decode
from cil_jax._data.images.transform import DRAWS, Transform, random_boxes


@pytest.mark.parametrize("seed", range(5))
def test_random_crops_stay_inside_the_picture_with_the_recipes_shape(seed):
    rng = np.random.default_rng(seed)
    height, width = rng.integers(200, 500, 2).tolist()
    boxes = random_boxes(Transform(), np.tile([height, width], (300, 1)), rng.random((300, DRAWS)))
    aspect, area = boxes[:, 3] * width / (boxes[:, 2] * height), boxes[:, 2] * boxes[:, 3]
    assert boxes.min() >= 0 and (boxes[:, :2] + boxes[:, 2:]).max() <= 1 + 1e-9
    assert 0.73 < aspect.min() < 0.8 and 1.25 < aspect.max() < 1.36 and 0.075 < area.min() < 0.15


@pytest.mark.parametrize("kind", ["resized_crop", "pad_crop"])
def test_a_crop_of_an_exemplars_canvas_is_the_crop_of_its_file(kind):
    plain, content = (
        Transform(image_size=112, augment=kind),
        encoded(smooth_picture(300, 520), "JPEG"),
    )
    for draws in np.random.default_rng(0).random((4, DRAWS)).tolist():
        canvas, shape = cropping.canvas_of(plain, content)
        box = random_boxes(plain, np.array([shape]), np.array([draws]))
        on_device = augment.crop(canvas[None], box, 112, kind == "pad_crop")[0]
        assert np.abs(on_device - training_view(plain, content, draws)).mean() < 2.5


def test_jitter_on_the_device_equals_its_four_steps_in_their_order():
    def grey(x):
        return (x @ [0.299, 0.587, 0.114])[..., None]

    def turn(pixel, amount):
        hue, saturation, value = colorsys.rgb_to_hsv(*pixel)
        return colorsys.hsv_to_rgb((hue + amount) % 1, saturation, value)

    changes = (
        lambda x, a: (1 + a) * x,
        lambda x, a: (1 + a) * x - a * grey(x).mean(),
        lambda x, a: (1 + a) * x - a * grey(x),
        lambda x, a: np.apply_along_axis(turn, -1, x, a),
    )
    rng = np.random.default_rng(0)
    draws, images = rng.random((24, DRAWS)), rng.uniform(0, 255, (24, 3, 3, 3))
    draws[:, 7] = (np.arange(24) + 0.5) / 24
    found = augment.jitter(Transform(), images, augment.jitter_plan(Transform(), draws))
    for x, numbers, order, ours in zip(images, draws, itertools.permutations(range(4)), found):
        for i in order:
            x = changes[i](x, (2 * numbers[3 + i] - 1) * Transform().jitter[i]).clip(0, 255)
        np.testing.assert_allclose(ours, x, atol=1e-2)


@pytest.mark.parametrize("sampling", ["420", "444"])
def test_stopping_below_a_crop_changes_none_of_its_pixels(sampling, monkeypatch):
    noise = np.random.default_rng(0).integers(0, 256, (53, 40, 3), np.uint8)
    content = simplejpeg.encode_jpeg(noise, 90, colorsubsampling=sampling)
    expected = decode(content)
    monkeypatch.setattr(Encoded, "whole", None)
    for rows in range(1, 54):
        found = Encoded(content).cut((0, 0, rows / 53, 1), (53, 40), known_whole=True)
        np.testing.assert_array_equal(found, expected[:rows])
