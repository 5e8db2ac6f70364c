"""Every method through the real loop, on the awkward protocol of `support.TINY`."""

import numpy as np
import pytest
import support
from support import assert_close

import cil_jax
from cil_jax._data import examples
from cil_jax._engine import jobs
from cil_jax._methods import BUILT_IN, bic
from cil_jax._run import runner

OWN = str(support.ROOT / "docs/plain_replay.py")
NAMES = [*support.METHODS, OWN]


# Fusion and the probe have quick tests of their own.
@pytest.mark.xdist_group("methods")
@pytest.mark.parametrize("name", [*(n for n in BUILT_IN if n not in ("fusion", "probe")), "replay"])
def test_it_learns_a_second_task_and_keeps_the_first(name, data, tmp_path):
    keys = support.SMALL_OPTIONS if name not in support.METHODS else {}
    keys = support.TRANSFORMER_OPTIONS if name in support.FOR_TRANSFORMERS else keys
    if name == "foster":  # Its student learns from softened targets alone, which takes more steps.
        keys = keys | {"incremental__epochs": 48}
    results = support.train(data, tmp_path, name, protocol__max_tasks=2, **keys)
    first, second = next(iter(results["variants"].values()))["steps"]
    old, new = second["task_acc"]
    if name in ("l2p", "dualprompt", "coda_prompt", "inflora"):
        # A local cross-entropy sets no task against another, so each is judged at its best offset.
        _, old, new = np.max(second["trade_off"], 0)
    assert first["acc_all"] >= 90 and max(old, new) >= 60
    # Fine-tuning forgets, and no term of LwF's loss sets a new class against an old one.
    assert min(old, new) >= 60 or name in ("finetune", "lwf"), (old, new)


@support.each(NAMES, quick=["fusion"])
def test_it_learns_every_task(name, finished):
    results = support.results(finished(name))
    assert (results["tasks"], results["classes"]) == ([4, 3, 1], list(support.COLOURS))
    steps = next(iter(results["variants"].values()))["steps"]
    assert [step["images"] for step in steps] == [12, 21, 24]
    assert steps[0]["acc_all"] >= 90
    if name == "finetune":
        assert steps[1]["task_acc"][1] >= 60 and steps[2]["acc_all"] < 50
    else:
        assert steps[2]["acc_all"] >= 75
        state = support.state(finished(name))
        kept = [state[key]["labels"] for key in state if key.startswith(("exemplars", "held_out"))]
        assert np.bincount(np.concatenate(kept)).tolist() == [4, 4, 4, 4, 4, 3, 4, 4]


@support.each(NAMES, quick=["fusion"])
def test_a_crash_inside_each_stage_changes_nothing(name, finished, data, tmp_path):
    crashed, results = [], None
    while results is None:
        with support.crashing_inside_each_stage(crashed):
            results = support.train(data, tmp_path, name, run__checkpoint_steps=1)
    timings = support.results(finished(name))["timings"]
    looped = {label.split()[2] for label, t in timings.items() if "input_wait_seconds" in t}
    # Each of these has one batch here, and so no inside.
    assert looped - {stage for _, stage in crashed} <= {"score_held_out", "score_new_dev"}
    assert results["variants"] == support.results(finished(name))["variants"]
    assert_close(support.state(tmp_path), support.state(finished(name)))


# Fusion is compared on four devices in two processes, and `joint` takes fine-tuning's steps.
@support.each([name for name in NAMES if name not in ("fusion", "finetune")])
def test_four_devices_agree_with_one(name, data, tmp_path):
    # Short, because training amplifies rounding from step to step.
    short = {"base__epochs": 1, "incremental__epochs": 1, "podnet__finetune_epochs": 1}
    if name != "replay":  # Each of their tasks compiles the network again.
        short["protocol__max_tasks"] = 2
    for count in (1, 4):
        with support.devices(count):
            support.train(data, tmp_path / str(count), name, **short)
    assert_close(support.state(tmp_path / "4"), support.state(tmp_path / "1"), 5e-3)


@support.each(support.METHODS)
def test_evaluating_more_often_changes_nothing(name, finished, data, tmp_path, monkeypatch):
    run_stage, evaluations = runner._Runner._run_stage, []

    def then_evaluate(self, task, stage_name, stage):
        run_stage(self, task, stage_name, stage)
        if task.index:  # The state holds a whole model of the last step, or of this one.
            steps, self.record.steps = self.record.steps, evaluations
            if stage_name in ("keep_held_out", "sample", "imprint", "hold_out"):
                done = task if stage_name == "keep_held_out" else self.task(task.index - 1)
                run_stage(self, done, "evaluate", self._evaluate)
            self.record.steps = steps

    monkeypatch.setattr(runner._Runner, "_run_stage", then_evaluate)
    results = support.train(data, tmp_path, name)
    assert len(evaluations) >= 2
    assert results["variants"] == support.results(finished(name))["variants"]
    assert_close(support.state(tmp_path), support.state(finished(name)))


@support.each(NAMES, quick=["fusion"])
def test_add_and_export_work_for_it(name, finished, data, tmp_path):
    import onnxruntime

    more = support.write_more(tmp_path / "more")
    results = cil_jax.add(finished(name), more, tmp_path / "run")
    assert results["classes"] == [*support.COLOURS, *support.MORE_COLOURS]
    assert results["release"]["new_images"] == 4
    model = cil_jax.load(tmp_path / "run")
    last = next(iter(results["variants"].values()))["steps"][-1]
    assert model.evaluate(data)["accuracy"] == pytest.approx(results["release"]["old_after"])
    assert last["task_acc"][-1] == pytest.approx(results["release"]["new_after"])
    assert model.evaluate(support.write_more(tmp_path / "unseen", seed=1))["accuracy"] >= 50

    model.export(tmp_path / "model.onnx")
    colours = np.array([*support.COLOURS.values(), *support.MORE_COLOURS.values()], np.uint8)
    pixels = np.tile(colours[:, None, None], (1, 8, 8, 1))
    found, _ = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"images": pixels})
    np.testing.assert_allclose(found, model.probabilities(pixels), atol=1e-4)


def test_the_documented_method_is_short():
    assert len((support.ROOT / "docs/plain_replay.py").read_text().splitlines()) < 60


@pytest.mark.slow
@pytest.mark.xdist_group("bic")
def test_no_stage_sees_a_test_image_and_bic_never_trains_on_its_held_out(
    data, tmp_path, monkeypatch
):
    job_for, seen = jobs.job_for, {}

    def recording(work, label, *rest):
        if isinstance(work.data, examples.Examples):
            seen[label] = set(work.data.ids.tolist())
        return job_for(work, label, *rest)

    monkeypatch.setattr(jobs, "job_for", recording)
    support.train(data, tmp_path, "bic")
    state = support.state(tmp_path)
    held, test = (
        {i for task in range(3) for i in state[f"{shelf}/{task}"]["ids"].tolist()}
        for shelf in ("held_out", "kept/test")
    )
    assert len(held) == 8 and seen["task 2 score_held_out"] == held
    assert not any(held & seen[f"task {task} train"] for task in range(3))
    assert {label.split()[2] for label, ids in seen.items() if ids & test} == {"evaluate"}


@pytest.mark.slow
@pytest.mark.xdist_group("bic")
def test_bic_applies_its_correction_to_the_newest_classes(finished, data):
    state, network = support.state(finished("bic")), support.network_of(data)
    alpha, beta = state["correction"]["alpha"], state["correction"]["beta"]
    assert alpha != 1 and beta != 0
    images = np.random.default_rng(0).standard_normal((3, 8, 8, 3), np.float32)
    found = bic.METHOD.scores(network, bic.METHOD.model(state), images)
    expected = np.array(found["uncorrected"])
    expected[:, 7:] = alpha * expected[:, 7:] + beta
    assert_close(found["cnn"], expected, 1e-5)


@pytest.mark.slow
@pytest.mark.xdist_group("joint")
def test_a_fixed_total_shrinks_each_class_to_its_first_exemplars(finished, data, tmp_path):
    support.train(data, tmp_path, "joint", memory__total=16)
    cut, whole = (support.state(run)["exemplars/0"] for run in (tmp_path, finished("joint")))
    np.testing.assert_array_equal(
        cut["ids"], whole["ids"][examples.rank_in_class(whole["labels"]) < 2]
    )
