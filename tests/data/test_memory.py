"""The `memory.*` keys bound each class, whatever tasks brought it."""

import collections
import shutil

import numpy as np
import pytest
import support

import cil_jax
from cil_jax import InputError
from cil_jax._data import memory


def block(task, labels):
    ids = 100 * task + np.arange(len(labels))
    return {"labels": np.array(labels), "tasks": np.full(len(labels), task), "ids": ids}


def shelved(state, task, labels, each, cuts_all=False):
    updates = memory.shelve(state, "exemplars", task, block(task, labels), each, cuts_all)
    return {name: entry for name, entry in (state | updates).items() if entry is not None}


def test_a_known_class_shares_its_places_between_its_first_and_newest_images():
    state = shelved({}, 0, [0, 1, 0, 1, 0, 1], 3)
    state = shelved(state, 1, [0, 0, 0], 3)
    assert memory.recall(state, 1).ids.tolist() == [0, 1, 2, 3, 5, 100]
    state = shelved(state, 2, [0], 2)
    assert memory.recall(state, 2).ids.tolist() == [0, 1, 3, 5, 200]
    assert "exemplars/1" not in state


@pytest.mark.parametrize("seed", range(10))
def test_each_class_keeps_all_that_its_quota_allows_and_no_more(seed):
    rng = np.random.default_rng(seed)
    state = {}
    expected = collections.Counter()
    for task, each in enumerate(sorted(rng.integers(1, 7, 6), reverse=True)):
        labels = rng.integers(0, 4, rng.integers(1, 12)).tolist()
        state = shelved(state, task, labels, each, cuts_all=True)
        expected = {c: min(n, each) for c, n in (collections.Counter(labels) + expected).items()}
        expected = collections.Counter(expected)
        assert collections.Counter(memory.recall(state, task).labels.tolist()) == expected


@pytest.mark.slow
@pytest.mark.xdist_group("fusion")
def test_adding_to_a_known_class_stays_within_the_bounds(finished, tmp_path):
    for split, count, seed in (("train", 8, 5), ("test", 6, 6)):
        support.write_class(tmp_path / "more" / split / "c1", support.COLOURS["c1"], count, seed)
    changes = {"memory.held_out": 3}
    results = cil_jax.add(finished("fusion"), tmp_path / "more", tmp_path / "run", changes)
    state = support.state(tmp_path / "run")
    for shelf, most in (("exemplars", 4), ("kept/dev", 3), ("kept/test", 3)):
        kept = memory.recall(state, 3, shelf)
        tasks = kept.tasks[kept.labels == results["classes"].index("c1")]
        assert len(tasks) == most == np.bincount(kept.labels).max() and len(set(tasks)) == 2
    assert results["test_split"]["images"] == len(kept)


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("icarl", {"memory__total": 7}, "memory.total can't be 7. Give 8 or more"),
        ("bic", {"memory__total": 15}, "memory.total can't be 15. Give 16 or more, since BiC"),
        ("bic", {"memory__per_class": 1}, "memory.per_class can't be 1. Give 2 or more"),
    ],
)
def test_a_memory_too_small_to_keep_its_word_is_refused_untrained(
    name, keys, message, data, tmp_path
):
    with pytest.raises(InputError, match=message):
        support.train(data, tmp_path, name, **keys)
    assert not (tmp_path / "checkpoints").exists()


@pytest.mark.slow
def test_bic_corrects_on_old_and_new_classes_when_the_new_have_one_image(data, tmp_path):
    copy = shutil.copytree(data, tmp_path / "data")
    for path in copy.glob("train/c[4-7]/[1-9]*.png"):
        path.unlink()
    keys = {"protocol__order_seed": -1, "protocol__max_tasks": 2, "data__resident_bytes": 0}
    results = support.train(copy, tmp_path / "run", "bic", bic__correction_epochs=200, **keys)
    corrected = results["variants"]["cnn"]["steps"][-1]
    uncorrected = results["diagnostics"]["uncorrected"]["steps"][-1]
    assert support.state(tmp_path / "run")["correction"]["alpha"] != 1
    assert corrected["novel_acc"] > uncorrected["novel_acc"]
