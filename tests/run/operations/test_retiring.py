"""A retired class is no output, and its images are not `known`."""

import numpy as np
import pytest
import support
from pictures import write_scenes

import cil_jax
from cil_jax import InputError
from cil_jax._data import memory
from cil_jax._run.operations import compacting
from cil_jax._run.store import run_folder
from cil_jax._run.task_data import KEPT

pytestmark = pytest.mark.xdist_group("probe")
COLOURS = {"a": (210, 40, 40), "b": (40, 210, 40), "like_b": (40, 210, 110), "z": (40, 40, 210)}


def known(run, images):
    return 100 * np.mean([row["known"] for row in cil_jax.load(run).predict(images)])


def test_it_stays_unknown_beside_a_similar_class_through_additions_and_edits(cli, tmp_path):
    photos = write_scenes(tmp_path / "photos", COLOURS, range(10))
    keys = support.settings(photos, "probe", protocol__base_classes=0, protocol__order_seed=-1)
    run, retired, added, renamed, removed = (tmp_path / f"run{i}" for i in range(5))
    cil_jax.train("quickstart", run, keys)
    own = write_scenes(tmp_path / "own", {"b": COLOURS["b"]}, range(20, 36))
    others = write_scenes(tmp_path / "others", COLOURS, range(20, 28))
    cli("edit", run, f"--workdir={retired}", "--retire=b")
    assert cil_jax.load(retired).classes == ["a", "like_b", "z"]
    assert known(retired, own) <= 25 < known(run, own)
    before, after = (cil_jax.evaluate(one, others)["per_class"] for one in (run, retired))
    assert all(after[name] >= before[name] for name in after)
    assert known(retired, others / "a") == known(run, others / "a")

    with pytest.raises(InputError, match="has retired 'b'"):
        cil_jax.add(retired, own, added)
    more = write_scenes(tmp_path / "more", {"white": (210, 210, 210)}, range(10))
    release = cil_jax.add(retired, more, added, max_drop=10)["release"]
    assert (release["gate"], release["old_images"], release["new_images"]) == ("passed", 30, 10)
    assert release["old_after"] >= 80 and release["new_after"] >= 80
    with pytest.raises(InputError, match="both retired and"):
        cil_jax.edit(added, renamed, rename={"a": "b"})
    cil_jax.edit(added, renamed, remove="a", rename={"z": "blue"})
    assert cil_jax.info(renamed)["classes"] == ["like_b", "blue", "white"]
    assert cil_jax.info(renamed)["retired"] == ["b"] and known(renamed, own) <= 25
    cil_jax.edit(renamed, removed, remove="b")
    assert cil_jax.info(removed)["retired"] == [] and cil_jax.info(removed)["embedded_photos"] == 30
    assert known(removed, own) > 25


@pytest.mark.slow
@pytest.mark.xdist_group("fusion")
def test_a_trained_network_keeps_its_exemplars_and_exports_the_same(finished, data, tmp_path):
    parent = finished("fusion")
    cil_jax.edit(parent, tmp_path / "run", retire="c1")
    assert "c1" not in cil_jax.load(tmp_path / "run").classes
    assert known(tmp_path / "run", data / "train/c1") <= 25 < known(parent, data / "train/c1")
    assert known(tmp_path / "run", data / "train/c2") >= 75
    run = run_folder.open_finished(tmp_path / "run")
    assert 1 in memory.recall(run.state, 2).labels
    assert not any(1 in memory.recall(run.state, 2, shelf).labels for shelf in KEPT.values())
    teacher = compacting._teacher(run, cil_jax.load(parent)._predictor.method)
    assert not teacher["offsets"].any()
    assert cil_jax.export(tmp_path / "run", tmp_path / "model.onnx") <= 1e-4
