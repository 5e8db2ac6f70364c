"""Optimisers, schedules, growing images, and many steps in one dispatch."""

import shutil
import signal
import subprocess
import sys

import jax
import numpy as np
import optax
import pytest
import stand_ins
import support
from support import assert_close

from cil_jax import Recipe
from cil_jax._engine import jobs
from cil_jax._engine.optimisation import muon, recipes
from cil_jax._engine.optimisation.optimisers import initial_moments, optimiser_of

pytestmark = pytest.mark.xdist_group("recipes")
# Every new part of a recipe at once: 12 steps, of which the first 6 are at 8 px.
GROWING = {
    "protocol__max_tasks": 1,
    "data__image_size": 12,
    "data__test_size": 14,
    "data__augment": "resized_crop",
    "data__canvas_size": 12,
    "data__min_area": 0.5,
    "data__erasing": 0.2,
    "data__resident_bytes": 0,
    "base__epochs": 4,
    "base__optimiser": "adamw",
    "base__schedule": "linear",
    "base__warmup": 0.2,
    "base__label_smoothing": 0.1,
    "base__sizes": "8",
    "base__grow_at": "0.5",
}
HELD = GROWING | {"run__device_bytes": 10**6}
KILLED_AFTER_A_SAVE = """
import signal
from cil_jax import main
from cil_jax._storage.checkpoint import Checkpoints
save = Checkpoints.save
Checkpoints.save = lambda *given: (save(*given), signal.raise_signal(signal.SIGKILL))
main._run()
"""


@pytest.mark.parametrize("name", ["sgd", "nesterov", "adamw"])
@pytest.mark.parametrize(
    ("decay_norms", "decay_vectors", "decayed"),
    [(True, True, "kernel bias norm"), (False, True, "kernel bias"), (True, False, "kernel")],
)
def test_three_optimiser_steps_match_numpy(name, decay_norms, decay_vectors, decayed):
    normal = np.random.default_rng(0).normal
    params = {"kernel": normal(size=(2, 3)), "bias": normal(size=3), "norm": normal(size=3)}
    expected, first, second = dict(params), dict.fromkeys(params, 0), dict.fromkeys(params, 0)
    recipe = Recipe(1, 1, 1.0, optimiser=name, decay_norms_and_biases=decay_vectors)
    optimiser = optimiser_of(recipe, 2.0, decay_norms)
    state = optimiser.init(params)
    for t, rate in enumerate((0.1, 0.05, 0.01), 1):
        gradients = {key: 3 * normal(size=x.shape) for key, x in params.items()}
        updates, state = optimiser.update(gradients, state, params, rate=rate, decay=0.1)
        params = optax.apply_updates(params, updates)
        for key in expected:
            pull, shrink = gradients[key].clip(-2, 2), 0.1 * (key in decayed) * expected[key]
            if name == "adamw":
                first[key] = 0.9 * first[key] + 0.1 * pull
                second[key] = 0.999 * second[key] + 0.001 * pull**2
                scale = np.sqrt(second[key] / (1 - 0.999**t)) + 1e-8
                step = first[key] / (1 - 0.9**t) / scale + shrink
            else:
                first[key] = 0.9 * first[key] + pull + shrink
                step = pull + shrink + 0.9 * first[key] if name == "nesterov" else first[key]
            expected[key] = expected[key] - rate * step
    assert_close(params, expected, 1e-5)


def orthogonalised(matrix):
    """Five Newton-Schulz steps, as a polynomial of the singular values."""
    left, values, right = np.linalg.svd(matrix / np.linalg.norm(matrix), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return left * values @ right


def test_muon_matches_numpy_from_the_state_that_a_fit_starts_with():
    normal = np.random.default_rng(0).normal
    params = {"conv": {"kernel": normal(size=(3, 3, 2, 4))}, "weight": normal(size=(5, 4))}
    optimiser = optimiser_of(Recipe(1, 1, 1.0, optimiser="muon"))
    state = initial_moments(optimiser, params)
    kernel = params["conv"]["kernel"]
    head = params["weight"]
    first = [0, 0]
    second = 0
    for t, rate in enumerate((0.1, 0.05, 0.01), 1):
        pulls = [normal(size=kernel.shape), normal(size=head.shape)]
        gradients = {"conv": {"kernel": pulls[0]}, "weight": pulls[1]}
        updates, state = optimiser.update(gradients, state, params, rate=rate, decay=0.1)
        params = optax.apply_updates(params, updates)
        first = [0.9 * mean + 0.1 * pull for mean, pull in zip(first, pulls)]
        ahead = [
            0.9 * mean / (1 - 0.9 ** (t + 1)) + 0.1 * pull / (1 - 0.9**t)
            for mean, pull in zip(first, pulls)
        ]
        second = 0.999 * second + 0.001 * pulls[1] ** 2
        turned = 0.2 * np.sqrt(18) * orthogonalised(ahead[0].reshape(18, 4))
        kernel = kernel - rate * (turned.reshape(kernel.shape) + 0.1 * kernel)
        head = head - rate * (ahead[1] / np.sqrt(second / (1 - 0.999**t)) + 0.1 * head)
    assert_close(params, {"conv": {"kernel": kernel}, "weight": head}, 1e-4)


@pytest.mark.parametrize("shape", [(288, 32), (24, 200), (48, 32)])
@pytest.mark.parametrize("falling", [0, 2, 40], ids=["flat", "steep", "rank_1"])
@jax.default_matmul_precision("highest")
def test_orthogonalising_is_accurate_however_the_singular_values_fall(shape, falling):
    left, _, right = np.linalg.svd(np.random.default_rng(0).normal(size=shape), False)
    matrix = (left / np.arange(1.0, min(shape) + 1) ** falling @ right).astype(np.float32)
    expected, coefficients = orthogonalised(matrix.astype(float)), np.array(muon._COEFFICIENTS)
    found = muon.orthogonalised(matrix, coefficients)
    assert np.linalg.norm(found - expected) < 1e-3 * np.linalg.norm(expected)
    assert not muon.orthogonalised(0 * matrix, coefficients).any()


def test_muon_goes_on_from_the_leaves_of_optaxs_state():
    """Checkpoints store them by number."""
    params = {"kernel": np.zeros((3, 3, 2, 4)), "a": np.zeros(4), "weight": np.zeros((5, 4))}
    axes = dict.fromkeys(params) | {"kernel": optax.contrib.MuonDimensionNumbers((0, 1, 2), 3)}
    theirs = optax.contrib.muon(
        0.1, beta=0.9, muon_weight_dimension_numbers=axes, consistent_rms=0.2
    )
    normal, step = np.random.default_rng(0).normal, jax.jit(theirs.update)
    first, second = (jax.tree.map(lambda x: normal(size=x.shape), params) for _ in range(2))
    _, stored = step(first, theirs.init(params), params)
    ours = optimiser_of(Recipe(1, 1, 1.0, optimiser="muon"))
    state = jax.tree.unflatten(jax.tree.structure(ours.init(params)), jax.tree.leaves(stored))
    found = jax.jit(ours.update)(second, state, params, rate=0.1, decay=0.0)
    assert_close(jax.tree.leaves(found), jax.tree.leaves(step(second, stored, params)), 1e-4)


def test_schedules_change_by_the_epoch():
    step = Recipe(90, 256, 0.1, "step", (1 / 3, 2 / 3))
    rates = [recipes.rate_at(step, at, 10) for at in (0, 299, 300, 599, 600)]
    assert rates == pytest.approx([0.1, 0.1, 0.01, 0.01, 0.001])
    cosine = Recipe(4, 256, 0.1, "cosine")
    assert [recipes.rate_at(cosine, at, 10) for at in (9, 20)] == pytest.approx([0.1, 0.05])


def test_the_rate_warms_up_and_then_falls_by_the_step():
    def rates(schedule):
        return [recipes.rate_at(Recipe(2, 1, 6.0, schedule, warmup=0.25), at, 4) for at in range(8)]

    assert rates("linear") == pytest.approx([3, 6, 6, 5, 4, 3, 2, 1])
    assert rates("constant") == pytest.approx([3, 6, 6, 6, 6, 6, 6, 6])


@pytest.mark.parametrize("count", [1, 20, 100, 1200, 10**6])
def test_every_fit_has_its_least_steps_and_large_ones_are_untouched(count):
    recipe = Recipe(5, 256, 0.1).scaled_to(count)
    assert recipe.epochs * -(-count // recipe.batch_size) >= 25
    assert ((recipe.epochs, recipe.batch_size) == (5, 256)) == (count >= 1200)


@pytest.mark.parametrize(("epochs", "end"), [(32, 250), (2, 10), (1, 0)])
def test_sizes_change_between_epochs_and_the_last_is_at_full_size(epochs, end):
    recipe = Recipe(epochs, 1, 0.1, sizes=(160,), grow_at=(25 / 32,))
    assert recipes.small_sizes(recipe, 10) == ((160, end),)


@pytest.fixture
def dispatches(monkeypatch):
    """Each dispatch of a fit: its steps, its images' size, and whether files were streamed."""
    advance, seen = jobs.FitJob.advance, []

    def recording(job, span, loaded):
        seen.append((span, job.feed.transform_at(span.start).size, job.feed.source is not None))
        return advance(job, span, loaded)

    monkeypatch.setattr(jobs.FitJob, "advance", recording)
    return seen


@pytest.fixture(scope="module")
def in_fours(data, tmp_path_factory):
    run = tmp_path_factory.mktemp("grown")
    support.train(data, run, "finetune", run__dispatch_steps=4, **HELD)
    return support.state(run)["model"]


@pytest.mark.slow
def test_held_images_in_long_dispatches_train_as_streamed_ones(
    in_fours, data, dispatches, tmp_path
):
    support.train(data, tmp_path, "finetune", run__dispatch_steps=4, **GROWING)
    assert dispatches == [(range(i, i + 1), 8 if i < 6 else 12, True) for i in range(12)]
    assert_close(support.state(tmp_path)["model"], in_fours, 2e-3)


@pytest.mark.slow
@pytest.mark.parametrize("step", [3, 6])
def test_a_crash_inside_a_dispatch_or_at_the_change_of_size_changes_nothing(
    step, in_fours, data, dispatches, tmp_path
):
    with support.crashing_inside_each_stage([]):
        keys = HELD | {"run__checkpoint_steps": step}
        support.train(data, tmp_path, "finetune", run__dispatch_steps=4, **keys)
    dispatches.clear()
    support.train(data, tmp_path, "finetune", run__dispatch_steps=4, **HELD)
    assert dispatches[0][0].start == step
    assert dispatches[-2:] == [(range(6, 8), 12, False), (range(8, 12), 12, False)]
    assert_close(support.state(tmp_path)["model"], in_fours)


@pytest.mark.slow
def test_held_images_name_their_broken_files_on_many_devices(data, tmp_path):
    copy = shutil.copytree(data, tmp_path / "data")
    (copy / "train/c0/0.png").write_text("<html>")
    short = {"base__epochs": 1, "base__optimiser": "sgd"}
    with support.devices(4):
        held = support.train(copy, tmp_path / "held", "finetune", **HELD | short)
    support.train(copy, tmp_path / "streamed", "finetune", **GROWING | short)
    assert list(held["broken_files"]) == ["train/c0/0.png"]
    assert_close(*(support.state(tmp_path / run)["model"] for run in ("held", "streamed")), 2e-3)


@pytest.mark.slow
def test_a_whole_run_with_the_cpu_kernels_equals_one_without(data, tmp_path):
    short = {"protocol__max_tasks": 1, "model__width": 16, "base__epochs": 1}
    for name in ("true", "false"):
        support.train(data, tmp_path / name, "finetune", run__cpu_kernels=name, **short)
    with_them, without = (support.state(tmp_path / name)["model"] for name in ("true", "false"))
    assert_close(with_them, without, 2e-3)
    pairs = zip(jax.tree.leaves(with_them), jax.tree.leaves(without))
    assert jax.default_backend() != "cpu" or not all(np.array_equal(*pair) for pair in pairs)


@pytest.mark.slow
def test_the_short_imagenet_recipe_survives_a_kill_where_its_images_grow(shared, cli, tmp_path):
    """Its sizes, with a narrow network, on five classes of real JPEGs."""
    jpegs = stand_ins.jpegs_in(shared / "data/imagenet-sample")
    cli("pack", stand_ins.as_folders(jpegs, tmp_path / "folders", 5, 2, 2), tmp_path / "packed")
    keys = {"data.path": tmp_path / "packed", "data.resident_bytes": 0, "model.width": 16}
    keys |= {"protocol.base_classes": 3, "protocol.increment": 1, "fusion.negatives_below": 0}
    keys |= {"fusion.epochs": 1, "fusion.min_steps": 0, "fusion.alphas": 0.4, "fusion.betas": 1}
    for stage in ("base", "incremental"):
        keys |= {f"{stage}.epochs": 4, f"{stage}.min_steps": 0, f"{stage}.learning_rate": 0.01}

    def command(run, *more):
        flags = [f"--config.{key}={value}" for key, value in keys.items()]
        config = f"--config={support.ROOT}/configs/fusion_r18_fast.py"
        return [config, *flags, f"--workdir={tmp_path / run}", *more]

    dying = [
        sys.executable,
        "-c",
        KILLED_AFTER_A_SAVE,
        *command("cut", "--config.run.checkpoint_steps=3"),
    ]
    assert subprocess.run(dying).returncode == -signal.SIGKILL
    # Each in its own process: this one's simulated devices give the kernels more threads.
    resumed = subprocess.run([*support.COMMAND, *command("cut")], capture_output=True, text=True)
    assert resumed.returncode == 0 and "Resuming task 0 at train, step 3" in resumed.stderr
    assert len(support.results(tmp_path / "cut")["variants"]["best_all"]["steps"]) == 3
    subprocess.run(
        [*support.COMMAND, *command("whole", "--config.protocol.max_tasks=1")], check=True
    )
    cut, whole = (support.state(tmp_path / run) for run in ("cut", "whole"))
    assert_close((cut["trunk"], cut["branch/0"]), (whole["trunk"], whole["branch/0"]))
