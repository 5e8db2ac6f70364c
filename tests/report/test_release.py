"""Gates, pages, and the figures that say how far a model can be trusted."""

import io
import json
import math
import re
import shutil

import cv2
import numpy as np
import pytest
import support
from PIL import Image

import cil_jax
from cil_jax import InputError
from cil_jax._data.identity import duplicates
from cil_jax._data.sources.catalog import TRAIN, assign_splits
from cil_jax._data.sources.opening import open_data
from cil_jax._inference import evaluating, familiarity, release
from cil_jax._math import confidence

pytestmark = pytest.mark.xdist_group("fusion")


@pytest.mark.parametrize("seed", range(3))
def test_calibration_error_and_auroc_match_a_count(seed):
    rng = np.random.default_rng(seed)
    sure = np.append(rng.random(200), 1)
    right = rng.random(201) < sure**2
    bins = [(sure > i / 15) & (sure <= (i + 1) / 15) for i in range(15)]
    gaps = [b.mean() * abs(sure[b].mean() - right[b].mean()) for b in bins if b.any()]
    assert confidence.calibration_error(sure, right) == pytest.approx(sum(gaps))
    known = rng.integers(0, 9, 40)
    unknown = rng.integers(-3, 6, 30)
    pairs = [(k > u) + (k == u) / 2 for k in known for u in unknown]
    assert confidence.auroc(known, unknown) == pytest.approx(np.mean(pairs))


@pytest.mark.parametrize(("right", "count"), [(0, 25), (7, 10), (40, 40)])
def test_an_intervals_ends_are_two_errors_from_the_accuracy(right, count):
    low, high = (end / 100 for end in confidence.interval(np.arange(count) < right))
    assert low <= right / count <= high and low < high
    for end in (low, high):
        error = math.sqrt(end * (1 - end) / count)
        assert abs(end - right / count) == pytest.approx(1.96 * error, abs=1e-4)


def test_the_release_figures_match_a_count():
    labels = np.array([0, 0, 1, 1, 2, 2])
    before = evaluating.Tested.of(labels[:4], np.eye(2)[[0, 0, 1, 0]])
    after = evaluating.Tested.of(labels, np.eye(3)[[0, 2, 2, 0, 2, 1]])
    found = release.compare(before, after, 2)
    assert [found[k] for k in ("old_before", "old_after", "drop", "new_after")] == [75, 25, 50, 50]
    assert found["trade_off"][-1] == [8, 0, 100]


def scene(seed, shift=0):
    coarse = np.random.default_rng(seed).integers(0, 256, (5, 5, 3), np.uint8)
    return cv2.resize(coarse, (70, 70))[shift : shift + 64, :64]


def test_bursts_and_resaves_stay_on_one_side_of_the_split(tmp_path):
    (tmp_path / "a").mkdir()
    for seed in range(8):
        for shift in (0, 2):
            Image.fromarray(scene(seed, shift)).save(tmp_path / f"a/{seed}_{shift}.png")
        Image.fromarray(scene(seed) // 2).resize((40, 40)).save(tmp_path / f"a/{seed}_dim.jpg")
    catalog = open_data(tmp_path)

    def sides(groups):
        held = assign_splits(catalog, 0.2, groups) != TRAIN
        return [
            held[[n.startswith(f"a/{seed}_") for n in catalog.names]].sum() for seed in range(8)
        ]

    assert sorted(sides(duplicates.near_copies(catalog))) == [0] * 6 + [3, 3]
    assert not set(sides(None)) <= {0, 3}


def test_blank_and_noise_pictures_are_never_known():
    scale = familiarity.Scale(5, 2, familiarity._LEAST_CONTRAST, familiarity._MOST_GRAIN)
    noise = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    pictures = np.stack([scene(0), 0 * noise, 0 * noise + np.uint8([255, 0, 90]), noise])
    found = scale.familiarity(np.full(4, 105, np.float32), pictures)
    assert found[0] == 50 and (found[1:] < 0).all()


@pytest.mark.slow
def test_the_gate_fails_on_test_photos_and_names_the_class(finished, data, cli, tmp_path):
    more = support.write_more(tmp_path / "more")
    name = "<b>sky"
    (more / "sky").rename(more / name)
    test = shutil.copytree(data / "test", tmp_path / "test")
    support.write_class(test / name, support.COLOURS["c1"], 5, seed=9)  # They look like another.
    shutil.copy(more / "orange/0.png", test / "c0/learned.png")
    add = "add", finished("fusion"), more, f"--workdir={tmp_path}/new", f"--test={test}"
    printed = cli(*add, "--min_class_accuracy=1", "--max_drop=100", status=3)
    assert re.search("under --min_class_accuracy=1: .*'<b>sky' at 0.0", printed.err)
    assert "1 test photo(s) are trained on" in printed.err and "'orange'" in printed.out
    found = support.results(tmp_path / "new")["release"]
    assert (found["old_images"], found["new_images"], found["new_after"]) == (48, 5, 0)
    before = cil_jax.load(finished("fusion")).evaluate(data / "test")
    assert found["old_before"] == before["accuracy"]
    page = (tmp_path / "new/release.html").read_text()
    assert page.index("Failed.") < page.index(cil_jax.info(finished("fusion"))["id"])
    assert "&lt;b&gt;sky" in page and name not in page and "data:image/jpeg" not in page

    evaluate = "evaluate", tmp_path / "new", test, f"--html={tmp_path}/page.html", "--json"
    printed = cli(*evaluate, "--min_accuracy=95", f"--unknown={more}", status=3)
    assert "under --min_accuracy=95" in printed.err
    assert {"calibration_error", "auroc", "known_accepted"} <= json.loads(printed.out).keys()
    page = (tmp_path / "page.html").read_text()
    assert "&lt;b&gt;sky" in page and "data:image/jpeg" in page
    cli(*evaluate, "--min_accuracy=5")


def test_predict_takes_bytes_and_files_and_compiles_no_more_than_twice(finished, data):
    model = cil_jax.load(finished("fusion"))
    path = data / "test/c3/0.png"
    with path.open("rb") as file:
        rows = model.predict([path, path.read_bytes(), b"junk", file], keep_broken=True)
    assert rows[2].keys() == {"path", "error"}
    assert rows[0] | {"path": None} == rows[1] == rows[3]
    with pytest.raises(InputError, match="open as text"):
        model.predict(io.StringIO())
    for count in (2, 5, 33, 70):
        assert len(model.predict([path] * count)) == count
    assert model._predictor._compiled._cache_size() == 2


def test_most_familiar_photos_are_known_with_or_without_a_stored_scale(finished, data, tmp_path):
    run = shutil.copytree(finished("fusion"), tmp_path / "run")
    measured = cil_jax.load(run).predict(data / "train")
    assert np.mean([row["known"] for row in measured]) >= 0.85
    cil_jax.train(support.config_of(data), run)
    assert (run / familiarity.FILE).exists()
    assert cil_jax.load(run).predict(data / "train") == measured
