"""`edit` on the methods whose weights it can't change."""

import json
import shutil

import numpy as np
import pytest
import support

import cil_jax
from cil_jax import InputError
from cil_jax._data import memory
from cil_jax._run.output_classes import outputs_of

pytestmark = pytest.mark.xdist_group("fusion")
PIXELS = np.tile(np.uint8(list(support.COLOURS.values()))[:, None, None], (1, 8, 8, 1)) // 2 + 60


def test_merged_probabilities_add_up_and_removed_ones_are_shared_out():
    logits = np.random.default_rng(0).normal(0, 30, (9, 6)).astype(np.float32)
    groups = [[1], [4, 0, 5], [3]]
    found = np.asarray(outputs_of(groups, 6).logits(logits))
    expected = [np.logaddexp.reduce(logits[:, group].astype(float), 1) for group in groups]
    np.testing.assert_allclose(found, np.transpose(expected), rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fusion", "replay"])
def test_edits_change_the_outputs_and_later_additions_respect_them(name, finished, data, tmp_path):
    parent = finished(name)
    before = cil_jax.load(parent).probabilities(PIXELS)
    edits = {"remove": ["c1", "c7"], "rename": {"c0": "c4", "c2": "green"}}
    results = cil_jax.edit(parent, tmp_path / "edited", **edits)
    model = cil_jax.load(tmp_path / "edited")
    assert model.classes == results["classes"] == ["green", "c3", "c4", "c5", "c6"]
    expected = before[:, 2:7] + before[:, :1] * (np.arange(5) == 2)
    expected /= expected.sum(1, keepdims=True)
    np.testing.assert_allclose(model.probabilities(PIXELS), expected, atol=1e-5)
    lost = 2 * (4 + 6)  # Exemplars and held-out photos.
    held = cil_jax.info(tmp_path / "edited")["stored_photos"]
    assert held == cil_jax.info(parent)["stored_photos"] - lost

    support.write_class(tmp_path / "more/c1", support.MORE_COLOURS["sky"], 14)
    support.write_class(tmp_path / "more/green", support.COLOURS["c2"], 8, seed=3)
    release = cil_jax.add(tmp_path / "edited", tmp_path / "more", tmp_path / "new")["release"]
    grown = cil_jax.load(tmp_path / "new")
    assert grown.classes == [*model.classes, "c1"] and not release["unprotected"]
    assert release["old_after"] >= 75 and release["new_after"] >= 50
    assert {row["classes"][0] for row in grown.predict(data / "test/c0")} == {"c4"}
    assert grown.export(tmp_path / "model.onnx") <= 1e-4


def test_forget_and_relabel_drop_and_move_the_stored_copies(finished, data, cli, tmp_path):
    parent = finished("fusion")
    flags = f"--forget={data}/train/c1", f"--forget={data}/test/c1", f"--relabel={data}/train/c5=c7"
    printed = cli("edit", parent, f"--workdir={tmp_path}/new", *flags)
    assert "weights have still seen" in printed.err
    state = support.state(tmp_path / "new")
    kept = memory.recall(state, 2)
    assert np.bincount(kept.labels).tolist() == [4, 0, 4, 4, 4, 0, 4, 4]
    assert set(kept.tasks[kept.labels == 7]) == {2}
    old = memory.recall(support.state(parent), 2)
    everywhere = np.concatenate(
        [e["ids"] for e in state.values() if isinstance(e, dict) and "ids" in e]
    )
    assert not np.isin(old.ids[old.labels == 1], everywhere).any()
    with pytest.raises(InputError, match="holds no copy of"):
        cil_jax.edit(tmp_path / "new", tmp_path / "again", forget=data / "train/c1")
    # Nothing is left to defend c1 and c5, or to teach them to a student.
    more = support.write_more(tmp_path / "more")
    support.write_class(more / "c5", support.COLOURS["c5"], 5, seed=2)
    with pytest.raises(InputError, match="would be forgotten: 'c1'\\. "):
        cil_jax.add(tmp_path / "new", more, tmp_path / "again")
    support.write_class(tmp_path / "unlabelled", support.COLOURS["c1"], 5, seed=2)
    # The teacher's own answers say which of the two classes these images show.
    rows = cil_jax.load(tmp_path / "new").predict(sorted((tmp_path / "unlabelled").iterdir()))
    unshown = min("c1", "c5", key=[row["classes"][0] for row in rows].count)
    with pytest.raises(InputError, match=f"^1 classes have no exemplar.*lost: '{unshown}'\\. "):
        cil_jax.compact(tmp_path / "new", tmp_path / "again", tmp_path / "unlabelled")


def test_a_photo_that_the_run_never_held_is_forgotten_with_the_others(finished, data, tmp_path):
    support.write_class(tmp_path / "more/c1", support.COLOURS["c1"], 1, seed=9)
    shutil.copy(data / "train/c1/3.png", tmp_path / "more/c1")
    cil_jax.edit(finished("fusion"), tmp_path / "edited", forget=tmp_path / "more/c1")
    with pytest.raises(InputError, match="Every photo .* was forgotten"):
        cil_jax.add(tmp_path / "edited", tmp_path / "more", tmp_path / "added")


def test_a_balance_and_a_threshold_are_saved(finished, data, cli, tmp_path):
    parent = finished("fusion")
    cli("edit", parent, f"--workdir={tmp_path}", "--balance=2", "--new_since=-1", "--threshold=99")
    tilted = cil_jax.load(parent, balance=2, new_since=-1).probabilities(PIXELS)
    np.testing.assert_allclose(cil_jax.load(tmp_path).probabilities(PIXELS), tilted, atol=1e-5)
    plain = cil_jax.load(tmp_path, balance=0).probabilities(PIXELS)
    np.testing.assert_allclose(plain, cil_jax.load(parent).probabilities(PIXELS), atol=1e-5)
    predict = "predict", tmp_path, data / "test/c0/0.png", "--json"
    assert not json.loads(cli(*predict).out)["known"]
    assert json.loads(cli(*predict, "--threshold=-99").out)["known"]
    assert "balance=2.0" in cli("info", tmp_path).out
    assert json.loads(cli("info", tmp_path, "--json").out)["parent"] == cil_jax.info(parent)["id"]
