import re
import shutil

import numpy as np
import pytest
import reference
import support
import weights
from safetensors.numpy import save_file
from support import assert_close

import cil_jax
from cil_jax import compact
from cil_jax._methods.fusion import distillation
from cil_jax._run.operations import importing

pytestmark = pytest.mark.xdist_group("fusion")


def guesses(run, names):
    model = cil_jax.load(run)
    colours = np.uint8([(support.COLOURS | support.MORE_COLOURS)[name] for name in names])
    pictures = np.tile(colours[:, None, None], (1, 12, 12, 1))
    return [row["classes"][0] for row in model.predict(pictures)]


def test_the_loss_is_the_divergence_and_ignores_a_removed_class():
    logits, teacher = 5 * np.random.default_rng(0).standard_normal((2, 6, 9), np.float32)
    teacher[:, 0] = -1e4
    expected = []
    for ours, theirs in zip(logits.astype(float), teacher.astype(float)):
        wanted = reference.softmax(theirs[1:])
        expected.append(np.sum(wanted * np.log(wanted / reference.softmax(ours)[1:])))
    found = distillation.divergence(logits, teacher)
    np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_blends_are_the_same_however_a_batch_is_spread_over_devices():
    images = np.random.default_rng(0).random((4, 4, 4, 3), np.float32)
    pasted = images[3].copy()
    pasted[:2, 2:] = images[2, :2, 2:]
    for kind, expected in ((0.0, 0.75 * images[3] + 0.25 * images[2]), (0.9, pasted)):
        draws = np.float32([kind, 0.25, 0, 1])
        whole = distillation.blended(images, draws)
        np.testing.assert_allclose(whole[3], expected, rtol=1e-6)
        np.testing.assert_array_equal(whole[2:], distillation.blended(images[2:], draws))


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--images=nowhere", "is not a folder"),
        ("--images={empty}", "holds no images"),
        ("--config.model.width=8", "can't change 'model.width'"),
        ("--config.base.epochs=0", "base.epochs can't be 0"),
        ("--workdir={run}/inside", "would change the run"),
    ],
)
def test_wrong_flags_are_refused_before_anything_is_written(flag, message, finished, cli, tmp_path):
    flags = [f"--workdir={tmp_path}/new", flag.format(empty=tmp_path, run=finished("fusion"))]
    assert message in cli("compact", finished("fusion"), *flags, status=2).err
    assert not (tmp_path / "new").exists()


@pytest.mark.slow
def test_the_result_is_a_run_like_any_other(finished, data, cli, tmp_path):
    parent = finished("fusion")
    before = support.snapshot(parent)
    images = shutil.copytree(data, tmp_path / "images")
    shutil.copy(data / "test/c3/0.png", images / "a held-out photo.png")
    (images / "broken.jpg").write_text("no picture")
    run = tmp_path / "compact"
    command = ["compact", parent, f"--workdir={run}", f"--images={images}"]
    printed = cli(*command)
    assert "1 photos are among those" in printed.err and "48 images of the held-out" in printed.err
    assert "broken.jpg" in printed.out and support.snapshot(parent) == before

    measured = support.results(run)["compaction"]
    for when, folder in {"before": parent, "after": run}.items():
        assert measured[when]["accuracy"] == cil_jax.load(folder).evaluate(data)["accuracy"]
    assert re.search(rf"Accuracy.* {measured['after']['accuracy']:.2f}\n", printed.out)
    assert [name for name in support.state(run) if "branch" in name] == ["branch/0"]
    assert 2 * measured["after"]["parameters"] < measured["before"]["parameters"]
    names = list(support.COLOURS)
    assert np.equal(guesses(run, names), guesses(parent, names)).sum() >= 7  # It is lossy.

    shutil.rmtree(images)
    assert cli(*command).out == printed.out
    assert "already one network" in cli("compact", run, f"--workdir={tmp_path}/x", status=2).err
    # The same file names as task 1 had, in what is task 1 again.
    more = support.write_more(tmp_path / "more")
    known = cil_jax.load(parent).classes[4]
    support.write_class(more / known, support.COLOURS[known], 11, seed=7)
    cil_jax.add(run, more, tmp_path / "added")
    right = np.equal(guesses(tmp_path / "added", [*names, "sky"]), [*names, "sky"])
    assert right[-1] and right.sum() >= 7


@pytest.mark.slow
def test_an_imported_run_with_replay_is_compacted_and_added_to(data, tmp_path):
    network = support.network_of(data)
    tensors = weights.as_torchvision(network.init(np.random.default_rng(0)))
    tensors["fc.weight"] = np.random.default_rng(0).standard_normal((2, 32), np.float32)
    tensors["fc.bias"] = np.zeros(2, np.float32)
    file = tmp_path / "model.safetensors"
    save_file({name: np.ascontiguousarray(x) for name, x in tensors.items()}, file)
    for folder, names in {"0": "07", "1": "12", "2": "4"}.items():
        for name in names:
            support.write_class(tmp_path / folder / f"c{name}", support.COLOURS[f"c{name}"], 14)
    (tmp_path / "labels.txt").write_text("c0\nc7")
    keys = support.keys_of(data, "replay")
    keys = {key: keys[key] for key in (*support.TINY, "data.image_size", "model.stem")}
    labels = str(tmp_path / "labels.txt")
    importing.import_weights(str(file), tmp_path / "a", labels, str(tmp_path / "0"), keys)
    cil_jax.add(tmp_path / "a", tmp_path / "1", tmp_path / "b")
    compact(tmp_path / "b", tmp_path / "c")
    names = ["c0", "c7", "c1", "c2"]
    assert guesses(tmp_path / "c", names) == guesses(tmp_path / "b", names)
    cil_jax.add(tmp_path / "c", tmp_path / "2", tmp_path / "d")
    assert guesses(tmp_path / "d", ["c1", "c2", "c4"]) == ["c1", "c2", "c4"]


@pytest.mark.slow
def test_it_keeps_edits_resumes_to_the_same_bits_and_exports(finished, tmp_path):
    edited = tmp_path / "edited"
    cil_jax.edit(finished("fusion"), edited, remove=["c0"], rename={"c1": "c2"})
    classes = support.results(edited)["classes"]
    every = {"run.checkpoint_steps": 7}
    assert compact(edited, tmp_path / "whole", overrides=every)["classes"] == classes
    crashed = []
    with support.crashing_inside_each_stage(crashed):
        compact(edited, tmp_path / "cut", overrides=every)
    compact(edited, tmp_path / "cut", overrides=every)
    assert crashed == [(0, "distil")]
    assert_close(support.state(tmp_path / "cut"), support.state(tmp_path / "whole"))
    assert guesses(tmp_path / "cut", ["c2", "c3"]) == ["c2", "c3"]
    assert cil_jax.load(tmp_path / "cut").export(tmp_path / "model.onnx") <= 1e-4


@pytest.mark.slow
def test_a_method_without_branches_is_refused(finished, cli, tmp_path):
    error = cli("compact", finished("finetune"), f"--workdir={tmp_path}/new", status=2).err
    assert "nothing to compact" in error and error.count("\n") == 1
