"""A gate fails closed, and its verdict stays with the run."""

import json
import shutil
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import support
from pictures import mailed, write_scenes

import cil_jax
from cil_jax import InputError
from cil_jax._inference import release
from cil_jax._inference.gates import Gates
from cil_jax._run.store import verdict

pytestmark = pytest.mark.xdist_group("probe")
OLD = {name: support.COLOURS[name] for name in ("c1", "c2", "c4")}
NEW = {"c7": support.COLOURS["c7"]}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """A probe's run of `old`, a folder `new` to add, and test images of both."""
    root = tmp_path_factory.mktemp("gates")
    old = write_scenes(root / "old", OLD, range(6))
    keys = support.settings(old, "probe", protocol__base_classes=0)
    cil_jax.train("quickstart", root / "run", keys)
    write_scenes(root / "new", NEW, range(6))
    write_scenes(root / "test", OLD | NEW, range(10, 13))
    return root


def test_a_gate_fails_on_what_it_could_not_judge_and_stays_failed(root, cli, tmp_path):
    new = shutil.copytree(root / "new", tmp_path / "new")
    test = write_scenes(tmp_path / "test", {"c1": OLD["c1"]}, range(10, 13))
    mailed(new / "c7/scene0.png", test / "c7/copy.jpg")
    run = tmp_path / "added"
    add = "add", root / "run", new, f"--workdir={run}"
    judged = *add, f"--test={test}", "--min_class_accuracy=0"
    printed = cli(*judged, status=3)
    assert "went untested: 'c7'" in printed.err
    assert "2 of 3 old class(es) were not tested" in printed.out
    (run / verdict.FILE).unlink()  # As earlier releases left a run.
    assert cil_jax.info(run)["gate"] == "failed"
    shutil.rmtree(new)
    assert "went untested: 'c7'" in cli(*judged, status=3).err
    assert "went untested: 'c7'" in cli(*add, status=3).err  # No gate lifts no failure.
    assert json.loads(cli("info", run, "--json").out)["gate"] == "failed"
    assert "failed gate" in cli("predict", run, test).err
    assert "--despite_gate" in cli("export", run, tmp_path / "model.onnx", status=3).err
    assert not list(tmp_path.glob("*model*"))
    with mock.patch("cil_jax._inference.onnx.exporting.export") as export:
        cil_jax.load(run).export(tmp_path / "model.onnx", despite_gate=True)
    export.assert_called_once()

    cil_jax.edit(run, tmp_path / "edited", threshold=1)
    with pytest.raises(cil_jax.GateFailed, match="went untested"):
        cil_jax.load(tmp_path / "edited").export(tmp_path / "model.onnx")
    cli(*add, f"--test={root}/test", "--min_class_accuracy=0")
    assert (cil_jax.info(run)["gate"], cil_jax.info(root / "run")["gate"]) == ("passed", "none")
    assert (
        "no photo of an old class"
        in cli(
            *add, f"--test={write_scenes(tmp_path / 'only', NEW, [10])}", "--max_drop=100", status=3
        ).err
    )


def test_an_addition_that_stops_before_its_verdict_has_failed(root, tmp_path):
    crashing = mock.patch.object(release, "write", side_effect=support.Crash)
    with crashing, pytest.raises(support.Crash):
        cil_jax.add(root / "run", root / "new", tmp_path, max_drop=100)
    assert "stopped before" in cil_jax.info(tmp_path)["gate_failures"][0]


def test_without_test_images_nothing_is_claimed_of_a_class(root, tmp_path):
    found = cil_jax.add(root / "run", root / "new", tmp_path, min_class_accuracy=1)["release"]
    assert found["gate"] == "failed" and "without --test" in found["failures"][0]
    assert found["new_classes"] == {"c7": None} and found["confusions"] == []
    page = (tmp_path / "release.html").read_text()
    assert page.count("<td>not tested</td>") == 4
    assert "100.0" not in page and "Worst mistakes" not in page


def test_a_later_addition_lifts_only_a_failure_that_it_tests_again(root, cli, tmp_path):
    february = "add", root / "run", root / "new", f"--workdir={tmp_path}/february"
    without_c7 = write_scenes(tmp_path / "some", OLD, range(10, 13))
    cli(*february, f"--test={without_c7}", "--min_class_accuracy=0", status=3)
    more = write_scenes(tmp_path / "more", {"c1": OLD["c1"]}, range(20, 23))
    march = "add", tmp_path / "february", more, f"--workdir={tmp_path}/march"
    assert "went untested: 'c7'" in cli(*march, status=3).err
    refused = cli(*march, f"--test={without_c7}", "--min_class_accuracy=0", status=3)
    assert "doesn't test that again" in refused.err
    cli(*march, f"--test={root}/test", "--min_class_accuracy=0")
    page = (tmp_path / "march/release.html").read_text()
    cli(*march)  # A repeat without test images keeps the better evidence.
    assert support.results(tmp_path / "march")["release"]["tested_on"] == "test"
    assert (tmp_path / "march/release.html").read_text() == page


def test_a_drop_is_not_answered_by_one_from_the_damaged_run():
    failed, passed = (Gates(max_drop=10).judge({}, [], drop=drop) for drop in (27, 0))
    found = verdict.with_unanswered(passed, failed, ["a"], [])
    assert "lost 27.00 points" in " ".join(verdict.failures_in(found))
    assert verdict.with_unanswered(passed, {}, ["a"], []) == passed


def test_a_test_folder_in_another_case_is_not_left_out(root, tmp_path):
    write_scenes(tmp_path, {"C1": OLD["c1"], "c2": OLD["c2"]}, [10])
    with pytest.raises(InputError, match="'C1', which the model knows as 'c1'"):
        cil_jax.load(root / "run").evaluate(tmp_path)


def test_only_as_good_evidence_lifts_a_failure():
    def finding(failed, on_test_images):
        return {"max_drop": {"failures": ["x"] * failed, "on_test_images": on_test_images}}

    assert verdict.updated(finding(1, True), finding(0, False)) == finding(1, True)
    assert verdict.updated(finding(1, True), finding(0, True)) == finding(0, True)
    assert verdict.updated(finding(1, False), finding(0, False)) == finding(0, False)


def test_evaluate_and_export_leave_out_copies_of_training_images(root, tmp_path):
    model = cil_jax.load(root / "run")
    for use in (model.evaluate, lambda data: model.export(tmp_path / "model.onnx", test=data)):
        with pytest.raises(InputError, match="is a training photo"):
            use(root / "old")
    test = write_scenes(tmp_path / "test", {"c1": OLD["c1"]}, range(10, 13))
    mailed(root / "old/c2/scene3.png", test / "c2/copy.jpg")
    found = model.evaluate(test, min_accuracy=0)
    assert (found["images"], found["trained_on"]) == (3, ["c2/copy.jpg"])
    assert "went untested: 'c2'" in found["failures"][0]


@pytest.mark.xdist_group("fusion")
def test_evaluate_knows_the_training_images_that_are_no_exemplars(finished, data):
    with pytest.raises(InputError, match="is a training photo"):
        cil_jax.load(finished("fusion")).evaluate(data / "train")


def test_a_run_names_no_test_image_and_no_folder_of_the_user(root, tmp_path, monkeypatch):
    test = shutil.copytree(root / "test", tmp_path / "test")
    (test / "c1/scene10.png").rename(test / "c2/patient_smith.png")  # A sure mistake.
    (test / "c2/patient_jones.png").write_text("broken")
    model = shutil.copytree(support.ROOT / "tests/stored/makers/timm_vit", tmp_path / "model")
    keys = {"data.path": root / "old", "model.pretrained": model, "run.cpu_kernels": False}
    cil_jax.train("photos", tmp_path / "runs/first", keys)
    assert cil_jax.info(tmp_path / "runs/first")["data"] == str(root / "old")

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another machine"))
    assert cil_jax.info(tmp_path / "runs/first")["data"].endswith(">/old")
    found = cil_jax.add(tmp_path / "runs/first", root / "new", tmp_path / "runs/next", test=test)
    assert found["release"]["confusions"] and found["release"]["broken_test_images"] == 1
    assert cil_jax.train("photos", tmp_path / "runs/first", keys)["finished"]
    for path, content in support.snapshot(tmp_path / "runs").items():
        for secret in (str(root.parent), "patient_", "image/jpeg"):
            assert secret.encode() not in content, path


def test_a_model_outlives_its_folder_and_stands_for_its_run(root, tmp_path):
    run = shutil.copytree(root / "run", tmp_path / "run")
    model = cil_jax.load(run)
    assert cil_jax.info(model) == cil_jax.info(run)
    assert cil_jax.edit(model, tmp_path / "edited", remove="c1")["classes"] == ["c2", "c4"]
    shutil.rmtree(run)
    (tmp_path / "edited").rename(run)
    same = cil_jax.load(root / "run")
    assert model.predict(root / "test") == same.predict(root / "test")
    assert model.evaluate(root / "test", html=tmp_path / "page.html") == same.evaluate(
        root / "test"
    )
    assert cil_jax.info(same)["id"] in (tmp_path / "page.html").read_text()
    with pytest.raises(InputError, match="no longer holds the run"):
        cil_jax.add(model, root / "new", tmp_path / "added")


@pytest.mark.xdist_group("fusion")
def test_a_model_that_measures_its_familiarity_outlives_its_folder(finished, data, tmp_path):
    model = cil_jax.load(shutil.copytree(finished("fusion"), tmp_path / "run"))
    shutil.rmtree(tmp_path / "run")
    assert np.mean([row["known"] for row in model.predict(data / "test")]) > 0.8


def test_a_signal_while_a_file_is_written_leaves_no_part_of_it(tmp_path):
    program = (
        "import os, signal; from cil_jax._cli import process; "
        "from cil_jax._storage import fileio; process.leave_on_signals(); "
        "os.fsync = lambda _: signal.raise_signal(signal.SIGTERM); "
        "fileio.write_whole('model.onnx', b'x')"
    )
    assert subprocess.run([sys.executable, "-c", program], cwd=tmp_path).returncode == 75
    assert not list(tmp_path.iterdir())
