"""`audit` and the release page find wrong labels, also those that the run has learned."""

import json
import shutil
from unittest import mock

import numpy as np
import pytest
import support
from pictures import mailed, write_scenes

import cil_jax
from cil_jax import InputError
from cil_jax._inference.predictor import Predictor

pytestmark = pytest.mark.xdist_group("probe")
COLOURS = {name: support.COLOURS[name] for name in ("c1", "c2", "c4")}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A probe's run of `photos`, where an image of c1 and a copy of it are labelled c2."""
    root = tmp_path_factory.mktemp("audit")
    photos = write_scenes(root / "photos", COLOURS, range(8))
    mailed((photos / "c1/scene0.png").rename(photos / "c2/wrong.png"), photos / "c2/copy.jpg")
    keys = support.settings(photos, "probe", protocol__base_classes=0, protocol__order_seed=-1)
    cil_jax.train("quickstart", root / "run", keys)
    return root


def verdicts(suspects):
    return [(one["path"].rpartition("/")[2], one["label"], one["suggested"]) for one in suspects]


def test_a_learned_mistake_is_found_though_a_copy_vouches_for_it(root, cli, tmp_path):
    with mock.patch.object(Predictor, "features", side_effect=AssertionError("They are stored")):
        found = json.loads(cli("audit", root / "run", root / "photos", "--json").out)
    assert sorted(verdicts(found)) == [("copy.jpg", "c2", "c1"), ("wrong.png", "c2", "c1")]
    assert f"{root}/photos/c2/wrong.png" in cli("audit", root / "run", root / "photos").out
    cil_jax.edit(root / "run", tmp_path, relabel={found[0]["path"]: found[0]["suggested"]})
    labels = {one["id"]: one["label"] for one in cil_jax.info(tmp_path, photos=True)["photos"]}
    assert [labels[one["id"]] for one in found] == ["c1", "c1"]


def test_the_runs_images_judge_a_folder_of_one_class(root, tmp_path):
    write_scenes(tmp_path, {"c4": COLOURS["c1"]}, [20])
    (tmp_path / "c4/broken.png").write_text("no image")
    assert verdicts(cil_jax.audit(root / "run", tmp_path)) == [("scene20.png", "c4", "c1")]
    (tmp_path / "c4").rename(tmp_path / "new")
    with pytest.raises(InputError, match="can be judged"):
        cil_jax.audit(root / "run", tmp_path)


def test_the_release_page_shows_the_suspects_among_the_added_images(root, tmp_path):
    new = write_scenes(tmp_path / "new", {"c7": support.COLOURS["c7"]}, range(8))
    write_scenes(tmp_path, {"other": COLOURS["c4"]}, [20])
    (tmp_path / "other/scene20.png").rename(new / "c7/<b>.png")
    (suspect,) = cil_jax.add(root / "run", new, tmp_path / "added")["release"]["suspects"]
    assert (suspect["name"], suspect["suggested"]) == ("c7/<b>.png", "c4")
    shutil.rmtree(new)
    assert cil_jax.add(root / "run", new, tmp_path / "added")["release"]["suspects"] == [suspect]
    page = (tmp_path / "added/release.html").read_text()
    assert "c7/&lt;b&gt;.png" in page and suspect["id"] in page and str(tmp_path) not in page


def test_embed_gives_the_features_that_the_run_stored_on_any_number_of_devices(root):
    stored = support.state(root / "run")["photos"]
    with support.devices(4):
        model = cil_jax.load(root / "run")
    found = model.embed(root / "photos/c1")
    expected = stored["features"][stored["labels"] == 0]
    assert found.shape == expected.shape and model.embed([]).shape == (0, found.shape[1])
    assert np.abs(found[:, None] - expected).max(2).min(0).max() < 1e-5


@pytest.mark.slow
@pytest.mark.xdist_group("fusion")
def test_a_fusion_run_judges_by_its_held_out_images(finished, tmp_path):
    support.write_class(tmp_path / "c3", support.COLOURS["c3"], 3, seed=5)
    support.write_class(tmp_path / "c3/more", support.COLOURS["c4"], 1, seed=5, suffix="bmp")
    assert verdicts(cil_jax.audit(finished("fusion"), tmp_path))[0] == ("0.bmp", "c3", "c4")
