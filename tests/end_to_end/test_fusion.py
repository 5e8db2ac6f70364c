import dataclasses
import shutil
from functools import partial

import jax
import numpy as np
import pytest
import support
from support import assert_close

import cil_jax
from cil_jax import InputError
from cil_jax._data import memory
from cil_jax._engine import jobs
from cil_jax._methods.fusion import scoring, store
from cil_jax._run import base_reuse, runner
from cil_jax._run.operations import deriving, training
from cil_jax._run.store.record import BASE_ENTRY

pytestmark = pytest.mark.xdist_group("fusion")


def test_the_trunk_and_earlier_branches_stay_bit_identical(finished, data):
    state, network = support.state(finished("fusion")), support.network_of(data)
    base = {
        "params": state[BASE_ENTRY]["params"]["backbone"],
        "batch_stats": state[BASE_ENTRY]["stats"],
    }
    assert_close((state["trunk"], state["branch/0"]), network.divide(base))
    assert_close(state["head/0"], state[BASE_ENTRY]["params"]["head"])
    pairs = zip(jax.tree.leaves(state["branch/0"]), jax.tree.leaves(state["branch/2"]))
    assert not any(np.array_equal(*pair) for pair in pairs)


def test_stored_scores_equal_recomputed_ones_and_none_is_computed_twice(finished, data, tmp_path):
    state = support.state(finished("fusion"))
    sequence = runner._Runner(tmp_path, *training.plan(support.keys_of(data)))
    sequence.state = {
        name: value for name, value in state.items() if not name.startswith("scores/")
    }
    task, kept = sequence.task(2), memory.recall(state, 2)
    sequence._run_stage(task, "again", scoring.score_stages("again", scoring.exemplars)[1])
    for kind in ("features", "logits"):
        stored, again = (
            scoring.stored(task, s, "views2", kept, kind) for s in (state, sequence.state)
        )
        assert np.abs(stored[:, 0] - stored[:, 1]).max() > 0.01  # The views differ.
        assert_close(stored, again, 1e-4)
    blocks = [state[name]["features"] for name in state if name.startswith("scores/views2")]
    assert sum(len(block) * block.shape[2] for block in blocks) == 3 * len(kept)
    assert store.has(state, "views2", kept.ids, 3).all()


def test_refit_trains_no_branch_and_reproduces_the_run(finished, tmp_path, monkeypatch):
    before, labels, job_for = support.snapshot(finished("fusion")), [], jobs.job_for
    monkeypatch.setattr(
        jobs, "job_for", lambda w, label, *r: labels.append(label) or job_for(w, label, *r)
    )
    results = deriving.refit(
        finished("fusion"), tmp_path, {"run.cpu_kernels": False, "run.forward_batch": 16}
    )
    assert {label.split()[2] for label in labels} == {"grid", "select", "evaluate"}
    assert results["variants"] == support.results(finished("fusion"))["variants"]
    assert support.snapshot(finished("fusion")) == before


@pytest.mark.slow
def test_refit_with_the_logits_combiner_and_more_seeds(finished, cli, tmp_path):
    changes = "--config.fusion.combiner=logits", "--config.fusion.seeds=2"
    printed = cli("refit", finished("fusion"), f"--workdir={tmp_path}", *changes)
    assert "Acc_all" in printed.out and "Acc_avg" in printed.out
    last = support.results(tmp_path)["variants"]["best_all"]["steps"][-1]
    assert last["acc_all"] == pytest.approx(np.mean([seed["acc_all"] for seed in last["seeds"]]))
    assert len(last["seeds"]) == 2 and last["acc_all"] >= 75
    state = support.state(tmp_path)
    assert set(state["redrawn1/0"]["ids"]) != set(state["exemplars/0"]["ids"])


def test_refit_refuses_what_it_cannot_do(data, finished, tmp_path):
    with pytest.raises(InputError, match="can't change 'base.epochs'"):
        deriving.refit(finished("fusion"), tmp_path / "new", {"base.epochs": 3})
    copy = shutil.copytree(data, tmp_path / "data")
    support.train(copy, tmp_path / "run", protocol__max_tasks=1)
    shutil.rmtree(copy)
    with pytest.raises(InputError, match="needs the original training images"):
        deriving.refit(tmp_path / "run", tmp_path / "new", {"fusion.combiner": "replay"})
    assert not (tmp_path / "new").exists()


@pytest.mark.slow
def test_a_grid_in_groups_equals_the_whole_grid(finished, data, tmp_path):
    results = support.train(
        data, tmp_path, fusion__grid_bytes=20_000, run__base_from=finished("fusion")
    )
    assert "task 2 grid#1" in results["timings"] and results["timings"]["task 0 train"]["borrowed"]
    assert_close(support.state(tmp_path)["rules"], support.state(finished("fusion"))["rules"], 1e-5)


def test_a_base_that_was_trained_another_way_is_refused(finished, data, tmp_path):
    with pytest.raises(InputError, match="base.epochs: was 12, now 3"):
        support.train(data, tmp_path, "joint", base__epochs=3, run__base_from=finished("fusion"))


def test_a_researchers_loss_is_told_apart_by_its_code_and_its_values():
    def closing_over(smoothing):
        return lambda params: params * smoothing

    def loss(smoothing, params):
        return params * smoothing

    losses = [make(value) for make in (closing_over, partial(partial, loss)) for value in (0, 0.5)]
    found = [str(base_reuse._own_loss(one)) for one in (*losses, closing_over(0.5))]
    assert len(set(found)) == 4 and found[1] == found[4]

    @dataclasses.dataclass
    class Smoothed:
        smoothing: float

        def __call__(self, params):
            return params * self.smoothing

    for make in (Smoothed, lambda value: partial(loss, Smoothed(value))):
        first, second, third = (base_reuse._own_loss(make(value)) for value in (0, 0.5, 0.5))
        assert first != second == third


def test_refit_without_data_or_kept_images_is_refused(data, tmp_path):
    copy = shutil.copytree(data, tmp_path / "data")
    support.train(copy, tmp_path / "run", memory__held_out=0, protocol__max_tasks=1)
    shutil.rmtree(copy)
    with pytest.raises(InputError, match="keeps no held-out images.*data.path"):
        deriving.refit(tmp_path / "run", tmp_path / "new", {"fusion.combiner": "logits"})


@pytest.mark.slow
def test_a_stored_trunk_output_trains_the_same_branch(data, tmp_path):
    few = {"incremental__views": 2, "incremental__epochs": 3, "protocol__max_tasks": 2}
    cached = support.train(data, tmp_path / "cached", **few)
    plain = support.train(data, tmp_path / "plain", run__trunk_cache_bytes=0, **few)
    looped = ["input_wait_seconds" in r["timings"]["task 1 run_trunk"] for r in (cached, plain)]
    assert looped == [True, False]
    assert_close(*(support.state(tmp_path / run)["branch/1"] for run in ("cached", "plain")), 1e-4)


@pytest.mark.slow
def test_a_task_of_a_seen_shape_compiles_no_branch_step(data, tmp_path, monkeypatch):
    finish, compiled = jobs.FitJob.finish, {}

    def counting(job, result):
        compiled[job.label] = job.program_at(0), job.program_at(0)._cache_size()
        return finish(job, result)

    monkeypatch.setattr(jobs.FitJob, "finish", counting)
    support.train(data, tmp_path, protocol__increment=2, run__checkpoint_seconds=1e9)
    assert compiled["task 2 train"] == compiled["task 1 train"]


@pytest.mark.slow
@pytest.mark.parametrize("split", ["fc", "layer3"])
def test_other_split_points_learn(split, data, tmp_path):
    results = support.train(data, tmp_path, model__split=split, protocol__max_tasks=2)
    assert results["variants"]["best_all"]["steps"][-1]["acc_all"] >= 70


@pytest.mark.slow
@pytest.mark.parametrize("combiner", ["transfer", "replay"])
def test_a_run_whose_branches_have_no_layers_is_added_to(combiner, data, tmp_path):
    keys = {"model__split": "fc", "protocol__max_tasks": 1}
    support.train(data, tmp_path / "run", fusion__combiner=combiner, **keys)
    more = support.write_more(tmp_path / "more")
    cil_jax.add(tmp_path / "run", more, tmp_path / "added", {"run.cpu_kernels": False})
    model = cil_jax.load(tmp_path / "added")
    assert model.evaluate(support.write_more(tmp_path / "unseen", seed=1))["accuracy"] >= 75
    assert model.export(tmp_path / "model.onnx") <= 1e-4


@pytest.mark.slow
def test_mirror_gives_the_mean_logits_of_an_image_and_its_mirror_image(finished, tmp_path):
    deriving.refit(finished("fusion"), tmp_path / "run", {"fusion.mirror": True})
    pixels = np.random.default_rng(0).integers(0, 256, (3, 8, 8, 3), np.uint8)
    pixels[:, :, :4] = 0
    plain = cil_jax.load(finished("fusion"))
    one, other = plain.probabilities(pixels), plain.probabilities(pixels[:, :, ::-1])
    assert np.abs(one - other).max() > 0.01
    mirrored = cil_jax.load(tmp_path / "run")
    expected = np.sqrt(one * other)
    assert_close(mirrored.probabilities(pixels), expected / expected.sum(1, keepdims=True), 1e-3)
    assert mirrored.export(tmp_path / "model.onnx") <= 1e-4
