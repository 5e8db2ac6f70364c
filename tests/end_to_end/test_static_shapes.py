"""Padding to the run's end: few programs, and the same results."""

import jax
import numpy as np
import pytest
import support
from support import assert_close

from cil_jax import NEVER, InputError, common, cross_entropy, padded
from cil_jax._data.loader import samplers
from cil_jax._methods import icarl, podnet
from cil_jax._run import runner

STATIC = {"run__static_shapes": "true"}


@pytest.fixture(scope="module")
def many_classes(tmp_path_factory):
    """For 4 + 10x3. Classes differ in size, so that no two tasks have as many rows."""
    root, rng = tmp_path_factory.mktemp("many"), np.random.default_rng(0)
    for label in range(34):
        colour = rng.integers(0, 256, 3).tolist()
        support.write_class(root / f"train/{label}", colour, rng.integers(5, 9))
        support.write_class(root / f"test/{label}", colour, 2, seed=1)
    return root


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fusion", "replay", "podnet"])
@pytest.mark.xdist_group("fusion")
def test_eleven_steps_compile_at_most_four_more_programs_than_three(
    name, many_classes, tmp_path, monkeypatch
):
    """A program counts whether it is compiled or read from the disk's cache."""
    keys = STATIC | {"base__epochs": 1, "incremental__epochs": 1, "fusion__replay__epochs": 2}
    run_task, programs = runner._Runner._run_task, []

    def starting(self, task):
        programs.append([])
        run_task(self, task)

    def listen(event, _, fun_name="", **__):
        if event == "/jax/core/compile/backend_compile_duration" and programs:
            programs[-1].append(fun_name)

    monkeypatch.setattr(runner._Runner, "_run_task", starting)
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        support.train(many_classes, tmp_path, name, podnet__finetune_epochs=1, **keys)
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    early, late = sum(programs[:3], []), sum(programs[3:], [])
    assert len(programs) == 11 and len(early) >= 3 and len(late) <= 4, programs


@support.each([name for name in support.METHODS if name not in ("finetune", "podnet")])
def test_padding_changes_no_result(name, data, finished, tmp_path):
    results = support.train(data, tmp_path, name, run__base_from=finished(name), **STATIC)
    assert_close(support.state(tmp_path), support.state(finished(name)), 1e-3)
    for key in ("variants", "diagnostics", "parameters"):
        assert results[key] == support.results(finished(name))[key]


@pytest.mark.slow
@pytest.mark.xdist_group("podnet")
def test_padding_changes_no_result_of_podnet(data, finished, tmp_path):
    """It takes a quarter of the steps, and allows a tenth of the others' difference.

    Over many steps, rounding alone puts some unit on the other side of a ReLU or a maximum. At
    this method's rate the runs then part, as they do if the rate's last bit is changed.
    """
    keys = {"incremental__epochs": 2, "podnet__finetune_epochs": 3}
    keys["run__base_from"] = finished("podnet")
    expected = support.train(data, tmp_path / "plain", "podnet", **keys)
    found = support.train(data, tmp_path / "padded", "podnet", **keys | STATIC)
    assert_close(*(support.state(tmp_path / run) for run in ("padded", "plain")), 1e-4)
    for key in ("variants", "diagnostics", "parameters"):
        assert found[key] == expected[key]


@pytest.mark.slow
@pytest.mark.xdist_group("fusion")
def test_padding_changes_no_smoothed_combiner_of_logits_on_many_devices(data, finished, tmp_path):
    keys = {"fusion__label_smoothing": 0.2, "run__base_from": finished("fusion")}
    support.train(data, tmp_path / "plain", "logits", **keys)
    with support.devices(4):
        support.train(data, tmp_path / "padded", "logits", **keys | STATIC)
    assert_close(*(support.state(tmp_path / run)["rules"] for run in ("padded", "plain")), 2e-3)


@pytest.mark.slow
@pytest.mark.xdist_group("fusion")
def test_a_run_resumes_inside_any_stage_with_the_other_shapes(data, finished, tmp_path):
    keys = {"run__base_from": finished("fusion"), "run__checkpoint_steps": 1}
    crashed, results = [], None
    while not results:
        with support.crashing_inside_each_stage(crashed):
            results = support.train(
                data, tmp_path, run__static_shapes=len(crashed) % 2 == 0, **keys
            )
    assert (1, "grid") in crashed
    assert_close(support.state(tmp_path)["rules"], support.state(finished("fusion"))["rules"], 1e-3)


LABELS = np.array([0, 4, 2])
LOSSES = {
    "plain": lambda logits, _: cross_entropy(logits, LABELS, 0.2),
    "bic": lambda logits, teacher: common.distilled_cross_entropy(logits, LABELS, teacher, 0.2),
    "icarl": lambda logits, teacher: icarl.binary_distillation(logits, LABELS, teacher, 0.2),
    "podnet": lambda logits, _: podnet.nca(logits, -1.5, LABELS, 0.2, 5),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_and_its_gradient_ignore_padded_classes(name):
    rng = np.random.default_rng(0)
    given = [rng.standard_normal((3, classes), np.float32) for classes in (5, 3)]
    measure = jax.jit(jax.value_and_grad(lambda *logits: LOSSES[name](*logits).sum()))
    loss, gradient = measure(*(padded(logits, 3, 8, fill=NEVER) for logits in given))
    assert_close((loss, gradient[:, :5]), measure(*given), 1e-5)
    assert not gradient[:, 5:].any()


@pytest.mark.parametrize("devices", [1, 3])
def test_a_filled_batch_weighs_its_rows_as_before(devices):
    plain, filled = (samplers.Epochs(10, 4, 2, 0, 0, devices, least) for least in (0, 7))
    assert len(filled) == len(plain) and filled.batch_size == {1: 7, 3: 9}[devices]
    for step in range(len(plain)):
        found, expected = (np.bincount(p[step].rows, p[step].weights, 10) for p in (filled, plain))
        np.testing.assert_allclose(found, expected)


def test_the_key_is_true_false_or_unset(data):
    given = [None, "false", True]
    found = [support.keys_of(data, run__static_shapes=x)["run.static_shapes"] for x in given]
    assert found == [None, False, True]
    with pytest.raises(InputError, match="Give true or false"):
        support.config_of(data, run__static_shapes="sometimes")
