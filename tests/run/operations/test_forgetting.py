"""`edit --forget` drops every copy of an image, and later additions leave it out."""

import hashlib
import json
import shutil

import numpy as np
import pytest
import support
from pictures import mailed, write_scenes
from PIL import Image

import cil_jax
from cil_jax import InputError
from cil_jax._run.store import learned_images, run_folder

pytestmark = pytest.mark.xdist_group("probe")
COLOURS = {name: support.COLOURS[name] for name in ("c1", "c2", "c4", "c7")}


def id_of(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()[:16]


def listed(run):
    return {one["id"]: one["label"] for one in cil_jax.info(run, photos=True)["photos"]}


@pytest.mark.parametrize("name", ["probe", pytest.param("fusion", marks=pytest.mark.slow)])
def test_every_copy_goes_and_does_not_come_back(name, cli, tmp_path):
    data = write_scenes(tmp_path / "data/train", COLOURS, range(3))
    write_scenes(tmp_path / "data/test", COLOURS, range(10, 12))
    original = data / "c1/scene0.png"
    Image.open(original).save(resaved := data / "c1/again.jpg", quality=90)
    run = tmp_path / "run"
    cil_jax.train("quickstart", run, support.settings(data.parent, name))
    shown = json.loads(cli("info", run, "--photos", "--json").out)["photos"]
    everything = {id_of(path): path.parent.name for path in data.glob("*/*")}
    assert {one["id"]: one["label"] for one in shown} == everything

    by_id = id_of(data / "c2/scene1.png")
    flags = f"--forget={mailed(original, tmp_path / 'mail.jpg')}", f"--forget={by_id}"
    cli("edit", run, f"--workdir={tmp_path}/edited", *flags)
    gone = {id_of(original), id_of(resaved), by_id}
    assert listed(tmp_path / "edited").keys() == everything.keys() - gone
    rows = support.state(tmp_path / "edited")["photos" if name == "probe" else "exemplars/0"]
    assert np.bincount(rows["labels"]).tolist() == [2, 2, 3, 3]
    with pytest.raises(InputError, match="no photo with the id"):
        cil_jax.edit(tmp_path / "edited", tmp_path / "again", forget=by_id)

    mailed(original, tmp_path / "more/c1/back.jpg")
    with pytest.raises(InputError, match="was forgotten"):
        cil_jax.add(tmp_path / "edited", tmp_path / "more", tmp_path / "added")
    if name == "probe":  # The choice of images is the same for every method.
        write_scenes(tmp_path / "more", {"c2": COLOURS["c2"]}, [1, 5])
        added = cli("add", tmp_path / "edited", tmp_path / "more", f"--workdir={tmp_path}/added")
        assert "2 photo(s) were forgotten" in added.err
        new = {id_of(tmp_path / "more/c2/scene5.png"): "c2"}
        assert listed(tmp_path / "added") == listed(tmp_path / "edited") | new
        assert len(support.state(tmp_path / "added")["photos"]["labels"]) == 11


def test_a_run_from_before_fingerprints_knows_its_stored_images_by_their_pixels(tmp_path):
    archive = support.ROOT / "tests/stored/format1_in_use.tar.xz"
    shutil.unpack_archive(archive, tmp_path, filter="data")
    run = run_folder.open_finished(tmp_path / "fusion")
    assert not learned_images.entry_names(run.state)
    label = run.manifest.classes[0]
    before = cil_jax.info(run.path, photos=True)
    assert len(before["photos"] + before["held_out"]) == before["stored_photos"]
    cil_jax.edit(run.path, tmp_path / "edited", forget=tmp_path / "data/train" / label)
    assert label in listed(run.path).values() and label not in listed(tmp_path / "edited").values()
    assert 0 not in support.state(tmp_path / "edited")["exemplars/0"]["labels"]
