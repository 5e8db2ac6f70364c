"""`probe`: its head against plain numpy, and that only the photos and their labels matter."""

import shutil

import numpy as np
import pytest
import support
from PIL import Image

import cil_jax
from cil_jax import InputError

pytestmark = pytest.mark.xdist_group("probe")
# Near enough to be confused, so that the probabilities compared are not all 0 and 1.
SHADES = {name: [90 + 9 * i, 120, 150 - 7 * (i % 3)] for i, name in enumerate("abcde")}
QUERIES = np.random.default_rng(0).normal(120, 25, (12, 8, 8, 3)).clip(0, 255).astype(np.uint8)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    root = tmp_path_factory.mktemp("photos")
    for (name, colour), count in zip(SHADES.items(), (9, 6, 1, 12, 4)):
        support.write_class(root / name, colour, count)
    return root


def learned(data, workdir, **changes):
    keys = support.settings(data, "probe", protocol__base_classes=0, **changes)
    cil_jax.train("quickstart", workdir, keys)
    return workdir


@pytest.fixture(scope="module")
def run(photos, tmp_path_factory):
    return learned(photos, tmp_path_factory.mktemp("probe") / "run")


def test_its_memory_counts_the_features_that_it_keeps(run):
    features = support.state(run)["photos"]["features"]
    assert 0 < features.nbytes < support.results(run)["statistics_bytes"] < 2 * features.nbytes


def answers(run):
    rows = cil_jax.load(run).predict(QUERIES, top_k=99)
    by_name = [dict(zip(row["classes"], row["probabilities"])) for row in rows]
    table = {name: np.array([row[name] for row in by_name]) for name in by_name[0]}
    return table | {"familiarity": np.tanh([row["familiarity"] / 10 for row in rows])}


def assert_same_model(one, other):
    found = answers(one)
    support.assert_close(found, answers(other), 5e-4)
    assert ((found["a"] > 0.02) & (found["a"] < 0.98)).any()


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_any_order_split_batch_or_device_count_gives_the_same_model(seed, photos, run, tmp_path):
    rng = np.random.default_rng(seed)
    for path in sorted(photos.glob("*/*")):
        for month in set(rng.integers(3, size=1 + (rng.random() < 0.2))):  # Some come twice.
            folder = tmp_path / f"month{month}" / path.parent.name
            folder.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, folder / f"{rng.integers(10**9)}.png")
    with support.devices(2 + 2 * seed):
        latest = learned(tmp_path / "month0", tmp_path / "0", run__forward_batch=4 + 8 * seed)
    for month in (1, 2):
        cil_jax.add(latest, tmp_path / f"month{month}", latest := tmp_path / str(month))
    assert_same_model(latest, run)
    assert cil_jax.info(latest)["embedded_photos"] == 32


def test_a_run_keeps_no_pixels_and_its_model_ignores_the_number_of_photos(run, tmp_path):
    assert cil_jax.info(run)["stored_photos"] == 0
    support.write_class(tmp_path / "more/a", SHADES["a"], 9, seed=3)
    results = cil_jax.add(cil_jax.load(run), tmp_path / "more", tmp_path / "new", max_drop=100)
    assert results["parameters"] == support.results(run)["parameters"]
    assert results["release"]["tested_on"] == "cross_validation"
    assert results["release"]["old_images"] == 31 and results["release"]["unmeasured"] == ["c"]
    assert cil_jax.info(tmp_path / "new")["parent"] == cil_jax.info(run)["id"]


def test_one_photo_a_class_is_enough(tmp_path):
    for name, colour in support.COLOURS.items():
        support.write_class(tmp_path / "one" / name, colour, 1)
        support.write_class(tmp_path / "test" / name, colour, 2, seed=1)
    model = cil_jax.load(learned(tmp_path / "one", tmp_path / "run"))
    found = model.evaluate(tmp_path / "test")
    assert found["accuracy"] > 80 and found["calibration_error"] < 0.5


def test_every_edit_gives_what_a_fresh_run_would(photos, run, cli, tmp_path):
    before = support.snapshot(run)
    fixed = shutil.copytree(photos, tmp_path / "fixed")
    customer = (fixed / "d/3.png").rename(tmp_path / "customer.png")
    (fixed / "d/0.png").rename(fixed / "a/moved.png")
    (fixed / "c").rename(fixed / "d/was_c")
    (fixed / "b").rename(fixed / "x=y")
    shutil.rmtree(fixed / "e")
    flags = "--remove=e", "--rename=b=x=y", "--rename=c=d", f"--relabel={photos}/d/0.png=a"
    printed = cli("edit", run, f"--workdir={tmp_path}/edited", *flags, f"--forget={customer}")
    assert "still has the forgotten photos" in printed.err
    assert cil_jax.load(tmp_path / "edited").classes == ["a", "x=y", "d"]
    assert_same_model(tmp_path / "edited", learned(fixed, tmp_path / "fresh"))
    assert support.snapshot(run) == before

    def held(workdir):
        return {row.tobytes() for row in support.state(workdir)["photos"]["digests"]}

    assert held(tmp_path / "edited") == held(tmp_path / "fresh")
    assert len(list((tmp_path / "edited/checkpoints").glob("*.json"))) == 1
    assert (
        "another edit" in cli("edit", run, f"--workdir={tmp_path}/edited", flags[0], status=2).err
    )


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ({}, "nothing to edit"),
        ({"remove": "A"}, "no class 'A'. Did you mean 'a'"),
        ({"remove": list(SHADES)}, "would leave no class"),
        ({"remove": ["a", "b"], "retire": ["c", "d", "e"]}, "would leave no class"),
        ({"remove": "a", "retire": "a"}, "both removed and retired"),
        ({"retire": "a", "forget": ["b", "c", "d", "e"]}, "no photo, and so no class"),
        ({"remove": "a", "rename": {"b": "a"}}, "both removed and"),
        ({"rename": [("a", "x"), ("a", "y")]}, "renamed both 'x' and 'y'"),
        ({"rename": {"a": "b", "b": "z"}}, "itself renamed"),
        ({"rename": {"a": " "}}, "another name"),
        ({"rename": {"a": "B "}}, "only in case or spacing"),
        ({"rename": {"a": "sea lion", "b": "Sea_Lion"}}, "only in case or spacing"),
        ({"forget": "a", "relabel": {"a/1.png": "b"}}, "two fates"),
        ({"relabel": {"a/1.png": "b"}, "remove": "b"}, "being removed"),
        ({"relabel": {"a/1.png": "z"}}, "no class 'z'"),
        ({"forget": "."}, "no photo, and so no class"),
        ({"forget": "nowhere.png"}, "doesn't exist"),
        ({"balance": 1}, "no added classes"),
        ({"threshold": float("nan")}, "threshold can't be"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(
    edits, message, photos, run, tmp_path, monkeypatch
):
    monkeypatch.chdir(photos)
    with pytest.raises(InputError, match=message):
        cil_jax.edit(run, tmp_path / "new", **edits)
    assert not list(tmp_path.iterdir())


def test_a_photo_that_the_run_never_saw_is_named(photos, run, tmp_path):
    shutil.copytree(photos / "b", tmp_path / "some")
    Image.fromarray(QUERIES[0]).save(tmp_path / "some/stranger.png")
    with pytest.raises(InputError, match=r"no copy of '[^,]*stranger.png', so nothing"):
        cil_jax.edit(run, tmp_path / "new", forget=tmp_path / "some")
    assert not (tmp_path / "new").exists()


def test_a_dry_run_says_what_would_change(photos, run, cli, tmp_path):
    more = tmp_path / "more"
    support.write_class(more / "A", [0, 200, 0], 3)
    support.write_class(more / "b", SHADES["b"], 7)
    shutil.copy(photos / "d/2.png", more / "A/from_d.png")
    shutil.copy(more / "A/0.png", more / "b/twice.png")
    shutil.copytree(more / "A", tmp_path / "test/A", ignore=shutil.ignore_patterns("[0f2]*"))
    found = cil_jax.add(run, more, tmp_path / "new", test=tmp_path / "test", dry_run=True)
    assert found == {
        "new_classes": {"A": 4},
        "known_classes": {"b": 8},
        "look_alikes": [("A", "a")],
        "already_learned": [f"b/{i}.png" for i in range(6)],
        "other_label": [("A/from_d.png", "d")],
        "two_labels": [["A/0.png", "b/twice.png"]],
        "also_in_test": ["A/1.png"],
        "forgotten": [],
    }
    add = "add", run, more, f"--workdir={tmp_path}/new"
    assert "A/from_d.png, learned as 'd'" in cli(*add, "--dry_run").out
    refused = cli(*add, status=2).err
    assert "A/from_d.png, learned as d" in refused and "--relabel" in refused
    (more / "A/from_d.png").unlink()
    twice = (more / "b/twice.png").rename(tmp_path / "twice.png")
    assert "only in case or spacing: 'A' and 'a'" in cli(*add, status=2).err
    assert not (tmp_path / "new").exists()
    (more / "A").rename(more / "green")
    twice.rename(more / "b/twice.png")
    assert "in several classes: 'b/twice.png = green/0.png'" in cli(*add, status=2).err
    (more / "b/twice.png").unlink()
    assert "is a training photo" in cli(*add, f"--test={more}", status=2).err
    cli(*add)
