"""The test of identity, and that every way of reading a file takes the same fingerprint."""

import dataclasses

import numpy as np
import pytest
import support
from pictures import encoded, scene
from PIL import Image

from cil_jax._config.schema import settings_of
from cil_jax._data import examples
from cil_jax._data.identity import matching
from cil_jax._data.identity.collecting import Fingerprints
from cil_jax._data.images.decoding import Encoded
from cil_jax._data.loader import image_feed, prefetching
from cil_jax._data.loader.samplers import Epochs
from cil_jax._data.sources.opening import open_data


def taken(images, kind="PNG", **options):
    files = (encoded(np.asarray(image), kind, **options) for image in images)
    return matching.stacked([matching.of_image(Encoded(file)) for file in files])


@pytest.mark.parametrize(
    ("size", "quality"), [((403, 301), 90), ((403, 301), 40), ((80, 60), 70), ((900, 900), 75)]
)
def test_a_copy_matches_its_original_alone(size, quality):
    originals = [scene(seed, size=(403, 301)) for seed in range(12)]
    copies = taken((image.resize(size) for image in originals), "JPEG", quality=quality)
    assert matching.matches(copies, taken(originals)) == [[row] for row in range(12)]


def test_another_shot_another_tint_and_a_local_mark_are_no_copies():
    wide = np.asarray(scene(0, size=(210, 150)))
    original = wide[:, :200]
    marked = original.copy()
    marked[60:72, 90:102] = 0
    tinted = (original + np.int16([14, -7, 0])).clip(0, 255).astype(np.uint8)
    others = taken([wide[:, 6:206], original[:, ::-1], marked, tinted])
    assert matching.matches(others, taken([original])) == [[]] * 4


def test_images_of_little_contrast_are_told_apart_and_broken_files_match_nothing():
    grains = np.random.default_rng(0).normal(120, 20, (6, 224, 224, 3)).astype(np.uint8)
    held = np.concatenate([taken(grains), matching.stacked([None, None])])
    assert matching.matches(taken(grains, "JPEG", quality=90), held) == [[i] for i in range(6)]
    assert matching.groups_of_copies(np.concatenate([held, held[2:3]])) == [[2, 8]]


def test_the_index_finds_what_comparing_every_pair_finds():
    rng = np.random.default_rng(0)
    wide = np.asarray(scene(1, size=(330, 200)))
    shots = [Image.fromarray(wide[:, shift : shift + 300]) for shift in rng.integers(0, 12, 40)]
    held = taken(shot.resize(tuple(rng.integers(12, 200, 2).tolist())) for shot in shots)
    records = matching._records(held)
    expected = [np.flatnonzero(matching._look_alike(one, records)).tolist() for one in records]
    assert matching.matches(held, held) == expected
    assert 40 < sum(map(len, expected)) < 40 * 40


@pytest.mark.parametrize("way", ["held", "resized_crop", "pad_crop"])
def test_training_takes_the_fingerprints_without_reading_a_file_again(way, one_device, tmp_path):
    (tmp_path / "a").mkdir()
    for seed in range(5):
        scene(seed, size=(300, 200)).save(tmp_path / f"a/{seed}.jpg")
    catalog = open_data(tmp_path)
    rows = np.arange(5)
    source = examples.Source(catalog, 0)
    unreadable = dataclasses.replace(catalog, read=None)
    source.fingerprints = Fingerprints(unreadable, np.ones(5, bool))
    transform = settings_of(support.keys_of(tmp_path)).transform
    if way == "held":
        source.load(rows, transform, for_training=True)
    else:
        viewing = image_feed.Viewing(dataclasses.replace(transform, augment=way), "augmented", 0)
        data = examples.from_files(source, rows, 0 * rows, 0)
        feed = image_feed.image_feed(data, Epochs(5, 4, 1, 0, 0, 1), one_device, viewing)
        with prefetching.device_batches(
            feed, [range(1), range(1, 2)], 1, one_device, 1, 0
        ) as batches:
            assert [broken for _, broken in batches] == [[], []]
    expected = Fingerprints(catalog, np.ones(5, bool)).of(rows)  # As after a resume.
    np.testing.assert_array_equal(source.fingerprints.of(rows), expected)
    assert expected.any(1).all()


def test_stored_fingerprints_keep_their_layout():
    ramp = np.tile(np.arange(0, 240, 10, np.uint8)[None, :, None], (48, 1, 3))
    stored = matching.of_pixels(ramp)
    assert len(stored) == 193 and stored[16:20] == bytes([48, 0, 24, 0])
    pattern = np.frombuffer(stored[22:166], np.int8).reshape(12, 12)
    np.testing.assert_allclose(pattern, np.tile(np.linspace(-38, 38, 12), (12, 1)), atol=1.5)
    np.testing.assert_allclose(list(stored[166:175]), np.repeat([35, 115, 195], 3), atol=1)
