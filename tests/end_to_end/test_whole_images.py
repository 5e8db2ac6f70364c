"""The configs with nothing to tune see all that tells classes apart, and `serve.py` sees it too."""

import json
import runpy
import sys
import types

import numpy as np
import pytest
import support
from pictures import grey_tiff, smooth_picture
from PIL import Image, ImageDraw

import cil_jax
from cil_jax._config import keys, loading
from cil_jax._config.schema import settings_of
from cil_jax._data.images import cropping
from cil_jax._data.images.transform import DRAWS, Transform, random_boxes
from cil_jax._inference.onnx import exporting

SERVE = str(support.ROOT / "docs/serve.py")


def transform_of(config):
    return settings_of(keys.flatten(loading.load_config(config))).transform


@pytest.mark.parametrize("config", ["photos", "folder"])
@pytest.mark.parametrize("shape", [(320, 60), (60, 320), (200, 300), (8, 900)])
def test_a_long_image_is_seen_whole(config, shape):
    pixels = smooth_picture(*shape)
    squeezed = Image.fromarray(pixels).resize((224, 224), Image.Resampling.BILINEAR)
    np.testing.assert_array_equal(cropping.fit_pixels(transform_of(config), pixels), squeezed)


def test_training_crops_reach_both_ends_of_a_long_image():
    draws = np.random.default_rng(0).random((200, DRAWS))
    top, _, height, _ = random_boxes(transform_of("folder"), np.tile([320, 60], (200, 1)), draws).T
    assert (top < 0.1).mean() > 0.5 and (top + height > 0.9).mean() > 0.5


@pytest.mark.parametrize("resize", ["region", "transformers"])
@pytest.mark.parametrize("shape", [(224, 224), (224, 299), (299, 224)])
def test_an_ordinary_photo_keeps_the_models_own_crop(resize, shape):
    """These are the shapes of the grocery set."""
    pixels = smooth_picture(*shape)
    limit = transform_of("photos").max_aspect
    np.testing.assert_array_equal(
        cropping.fit_pixels(Transform(resize=resize, max_aspect=limit), pixels),
        cropping.fit_pixels(Transform(resize=resize), pixels),
    )


def strip(rng, label):
    pixels = rng.normal(128, 25, (320, 60, 3))
    top = rng.integers(8, 24)
    pixels[top : top + 30, 10:50] = [(220, 30, 30), (30, 30, 220)][label]
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


def arrow(rng, label):
    image = Image.fromarray(rng.normal(200, 15, (128, 128, 3)).clip(0, 255).astype(np.uint8))
    outline = np.array([(-5, -1), (1, -1), (1, -3), (5, 0), (1, 3), (1, 1), (-5, 1)])
    points = outline * [1 - 2 * label, 1] * rng.uniform(6, 9) + rng.uniform(54, 74, 2)
    ImageDraw.Draw(image).polygon(points.ravel().tolist(), tuple(rng.integers(0, 120, 3).tolist()))
    return image


def write_pairs(root):
    """Two classes that differ only near one end, and two that are each other's mirror image."""
    rng = np.random.default_rng(0)
    classes = {"red": (strip, 0), "blue": (strip, 1), "right": (arrow, 0), "left": (arrow, 1)}
    for split, count in (("train", 20), ("test", 20)):
        for name, (draw, label) in classes.items():
            (root / split / name).mkdir(parents=True)
            for index in range(count):
                draw(rng, label).save(root / split / name / f"{index}.png")
    return root


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize(("config", "size"), [("photos", 224), ("folder", 112)])
def test_long_images_and_mirror_images_are_learned(config, size, shared, tmp_path):
    overrides = {"data.path": write_pairs(tmp_path / "data"), "data.image_size": size}
    results = cil_jax.train(config, tmp_path / "run", overrides)
    assert next(iter(results["variants"].values()))["acc_all"] >= 95


def served_view(path, transform):
    run = types.SimpleNamespace(identity=str)
    predictor = types.SimpleNamespace(
        transform=transform, run=run, classes=[], variant="", balance=0, threshold=0
    )
    script = runpy.run_path(SERVE)
    resize = json.loads(exporting._metadata(predictor, "float32")["resize"])
    return script["view_of"](script["decoded"](path), resize)


@pytest.fixture(autouse=True)
def pillows_limit_restored(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", Image.MAX_IMAGE_PIXELS)


def test_the_serving_script_sees_what_predict_sees(shared, tmp_path):
    transform = Transform(resize="transformers", interpolation="bicubic", max_aspect=1.4)
    pixels = smooth_picture(320, 60)
    Image.fromarray(pixels).save(tmp_path / "long.png")
    Image.fromarray(pixels[:70]).quantize(4).save(tmp_path / "keyed.gif", transparency=1)
    Image.fromarray(pixels[:70, :, 0] / np.float32(255)).save(tmp_path / "floats.tiff")
    (tmp_path / "negative.tiff").write_bytes(grey_tiff(pixels[:70, :, 0] * np.uint16(257), 0))
    awkward = (shared / "data/awkward-images").glob("[cg]*")
    for path in [*awkward, *tmp_path.iterdir()]:
        expected = cropping.centre_view(transform, path.read_bytes()).astype(int)
        assert np.abs(served_view(path, transform) - expected).mean() < 1, path.name


def test_the_serving_script_names_what_it_cannot_read(shared, monkeypatch, capsys):
    about = types.SimpleNamespace(custom_metadata_map={"classes": "[]"})
    session = types.SimpleNamespace(get_modelmeta=lambda: about)
    monkeypatch.setattr("onnxruntime.InferenceSession", lambda _: session)
    monkeypatch.setitem(sys.modules, "pi_heif", None)
    folder = shared / "data/awkward-images"
    paths = [str(path) for path in (folder / "colour.HEIC", *folder.glob("broken*"))]
    assert runpy.run_path(SERVE)["main"]("model.onnx", *paths) == 2
    lines = capsys.readouterr().err.splitlines()
    assert len(lines) == 4 and all(path in line for path, line in zip(paths, lines))
    assert "pip install pi-heif" in lines[0]
