"""What `add` makes of the folders that people give it."""

import shutil

import numpy as np
import pytest
import support
from PIL import Image

import cil_jax
from cil_jax import InputError
from cil_jax._data import examples, memory
from cil_jax._data.sources.catalog import TRAIN
from cil_jax._data.sources.opening import open_data
from cil_jax._methods.fusion import grid, scoring
from cil_jax._run.operations import repeated_images
from cil_jax._run.store import run_folder
from cil_jax._run.task_data import TaskData, splits_of
from cil_jax._run.task_sequence import TaskSequence

pytestmark = pytest.mark.xdist_group("fusion")


def test_a_class_with_no_readable_photo_gets_no_label(finished, cli, tmp_path):
    more = support.write_more(tmp_path / "more")
    (more / "ghost").mkdir()
    (more / "ghost/a.jpg").write_text("<html>")
    refused = cli("add", finished("fusion"), more, f"--workdir={tmp_path}/new", status=2)
    assert "no readable training image: 'ghost'" in refused.err
    assert not (tmp_path / "new").exists()


def test_a_workdir_inside_the_photos_is_refused(finished, tmp_path):
    with pytest.raises(InputError, match="is inside the data"):
        cil_jax.add(finished("fusion"), support.write_more(tmp_path), tmp_path / "run")


def test_a_grown_folder_leaks_no_photo_between_the_splits(finished, data, tmp_path):
    support.write_class(tmp_path / "c1", support.COLOURS["c1"], 20, seed=7)
    grown = shutil.copytree(data / "train/c0", tmp_path / "c0")
    for path in (data / "test/c0").iterdir():
        Image.open(path).save(grown / f"renamed{path.stem}.bmp")
    parent, catalog = run_folder.open_finished(finished("fusion")), open_data(tmp_path)
    corrected = repeated_images.repeats_in(catalog, parent).corrected(
        splits_of(parent.manifest, catalog)
    )
    splits = dict(zip(catalog.names, corrected))
    of_c0 = {name: split for name, split in splits.items() if name.startswith("c0")}
    assert of_c0 == {name: repeated_images.UNUSED if "renamed" in name else TRAIN for name in of_c0}
    assert np.bincount([splits[name] for name in splits.keys() - of_c0]).tolist() == [16, 2, 2]


@pytest.mark.slow
def test_known_classes_alone_leave_nothing_new_and_the_result_outlives_its_folder(
    finished, cli, tmp_path
):
    support.write_class(tmp_path / "more/c1", support.COLOURS["c1"], 6, seed=7)
    add = "add", finished("fusion"), tmp_path / "more", f"--workdir={tmp_path}/new"
    first = cli(*add)
    assert "under 10 training images" in first.err
    with pytest.raises(InputError, match="No class is new since step -1"):
        cil_jax.load(tmp_path / "new", balance=1, new_since=-1)
    shutil.rmtree(tmp_path / "more")
    assert cli(*add).out == first.out


@pytest.mark.slow
def test_refit_splits_a_grown_folder_as_its_addition_did(finished, data, tmp_path):
    grown = shutil.copytree(data / "train/c0", tmp_path / "more/c0")
    support.write_class(grown / "later", support.COLOURS["c0"], 4, seed=7)
    added = cil_jax.add(finished("fusion"), tmp_path / "more", tmp_path / "added")
    again = cil_jax.refit(tmp_path / "added", tmp_path / "again")
    assert again["data"] == added["data"] and added["data"]["training_images"] > 12
    entries = (support.state(tmp_path / run)["cil_jax/learned/3"] for run in ("added", "again"))
    support.assert_close(*entries)


def task_after_add(run):
    manifest = run.manifest
    sequence = TaskSequence(manifest, TaskData(manifest, None))
    sequence.state = dict(run.state)
    return sequence.task(len(manifest.tasks) - 1), sequence.state


def test_a_class_with_few_photos_counts_as_much_as_the_others(finished):
    task, state = task_after_add(run_folder.open_finished(finished("fusion")))
    assert np.bincount(memory.recall(state, task.index).labels).min() == 3
    fitted = grid.fit_grid(task, state, np.zeros((1, 2), np.float32)).data
    assert np.bincount(fitted.plain["labels"]).tolist() == [4] * 8
    dev = examples.Examples(np.array([0, 7, 7, 7]))
    correct = np.array([[1, 0, 0, 1], [0, 1, 1, 1]], bool).T
    assert scoring.criteria(task, correct, dev)[0] == pytest.approx([200 / 3, 50])


def test_the_balance_is_not_tuned_on_the_new_classes_alone(finished, caplog):
    task, state = task_after_add(run_folder.open_finished(finished("fusion")))
    assert len(scoring.scored_dev(task, state)) == 24
    del state["kept/dev/0"], state["kept/dev/1"]
    assert not len(scoring.scored_dev(task, state))
    assert "old classes have no development image" in caplog.text


@pytest.mark.parametrize("arguments", [{"balance": "1"}, {"balance": 1, "new_since": 1.5}])
def test_the_api_names_a_value_of_the_wrong_type(arguments, finished):
    with pytest.raises(InputError, match="can't be"):
        cil_jax.load(finished("fusion"), **arguments)
