"""The guard of an imported head, against plain numpy."""

import types
from unittest import mock

import numpy as np
import pytest

from cil_jax._methods.fusion import guarding, imported


@pytest.fixture(params=["after a ReLU", "signed"])
def world(request):
    """A head of 40 classes, and a way to draw features of those and of two more."""
    rng = np.random.default_rng(0)
    means = rng.normal(size=(42, 96))

    def draw(labels):
        features = means[labels] + 0.6 * rng.normal(size=(len(labels), 96))
        return np.float32(features if request.param == "signed" else features.clip(0))

    head = {"weight": np.float32(means[:40] / 6), "bias": np.float32(rng.normal(0, 0.1, 40))}
    labels = np.repeat([0, 1, 2, 40, 41], 8)
    return head, draw, imported.guard_of(head, draw(labels), labels, labels // 40, 2)


def test_a_combiner_that_favours_the_new_classes_takes_only_their_images(world):
    head, draw, guard = world
    labels = np.repeat(np.arange(42), 5)
    features = draw(labels)
    slots = np.zeros((len(labels), 44), np.float32)
    slots[:, 40:] = 9, 8, 99, 99  # The last two are padding.
    slots[labels == 41, 41] = 10
    found = np.asarray(imported.guarded(guard, features, slots))[:, :42]
    np.testing.assert_allclose(found[:, :40], features @ head["weight"].T + head["bias"], atol=1e-4)
    np.testing.assert_allclose(found[:, 40] - found[:, 41], slots[:, 40] - slots[:, 41], atol=1e-3)
    assert (found.argmax(1) == labels).all()


def test_the_combiner_still_defends_the_classes_that_have_exemplars(world):
    _, draw, guard = world
    slots = np.zeros((2, 42), np.float32)
    slots[:, 40] = 1  # A lead that stays under the class's ceiling, which is the other bound.
    slots[0, 1] = slots[1, 30] = 3  # The combiner knows class 1, and has never seen class 30.
    found = np.asarray(imported.guarded(guard, draw([40, 40]), slots))
    np.testing.assert_allclose(found[:, 40] - found[:, :40].max(1), [-2, 1], atol=1e-3)


def test_a_ceiling_meets_the_usual_top_logit_at_the_border(world):
    head, draw, _ = world
    features = draw([40] * 7)
    units = features / np.linalg.norm(features, axis=1, keepdims=True)
    centre = np.full(96, 0.01)
    offsets = units - centre
    reach = np.mean([offsets[i] @ np.delete(offsets, i, 0).mean(0) for i in range(7)])
    border = centre + 0.68 * reach * offsets.mean(0) / np.sum(offsets.mean(0) ** 2)
    weight, bias = imported.ceiling(head, centre, features)
    usual = np.median((features @ head["weight"].T + head["bias"]).max(1))
    assert weight @ border + bias == pytest.approx(usual, abs=1e-3)


@pytest.mark.parametrize(("fewest", "is_guarded"), [(0, True), (1, True), (3, False)])
def test_an_imported_class_with_few_exemplars_brings_the_guard(fewest, is_guarded):
    labels = np.repeat([0, 1, 2], [20, fewest, 5])
    exemplars = types.SimpleNamespace(labels=labels, tasks=(labels == 2).astype(int))
    task = mock.Mock(tasks=[np.arange(2), np.array([2])], seen_classes=3, quota=20)
    task.exemplars.return_value = exemplars
    state = {"head/0": {"bias": np.zeros(2)}, "trunk": {}, "branch/0": {}}
    with mock.patch.object(guarding, "Extract"):
        assert bool(guarding.guard(task, state)) is is_guarded
