"""What each gate makes of given figures, at and beside its limit. No model is involved."""

import pytest

from cil_jax import InputError
from cil_jax._inference.gates import Gates
from cil_jax._run.store import verdict


@pytest.mark.parametrize(
    ("gates", "figures", "status"),
    [
        ({}, {"drop": 99}, "none"),
        ({"max_drop": 2}, {"drop": 2}, "passed"),
        ({"max_drop": 2}, {"drop": 2.01}, "failed"),
        ({"max_drop": 0}, {"drop": 0.01}, "failed"),
        ({"max_drop": -1}, {"drop": 0}, "failed"),
        ({"max_drop": 100}, {"drop": None}, "failed"),
        ({"min_accuracy": 90}, {"accuracy": 90}, "passed"),
        ({"min_accuracy": 90}, {"accuracy": 89.99}, "failed"),
        ({"min_class_accuracy": 50}, {"per_class": {"a": 50, "b": None}}, "passed"),
        ({"min_class_accuracy": 50}, {"per_class": {"a": 100, "b": 49.9}}, "failed"),
        ({"min_class_accuracy": 50}, {"per_class": {"a": 100, "b": 0}}, "failed"),
        ({"min_class_accuracy": 0}, {"per_class": None}, "failed"),
        ({"min_accuracy": 0}, {"untested": ["b"]}, "failed"),
        ({"max_drop": 5, "min_accuracy": 90}, {"drop": 0, "accuracy": 10}, "failed"),
    ],
)
def test_a_gate_passes_at_its_limit_and_fails_past_it_or_unmeasured(gates, figures, status):
    judged = Gates(**gates).judge(**{"per_class": {"a": 100}, "untested": []} | figures)
    assert verdict.status_of(judged) == status


@pytest.mark.parametrize("limit", [-1, 100.5, float("nan")])
def test_an_accuracys_limit_is_a_percentage(limit):
    with pytest.raises(InputError, match="min_accuracy can't be"):
        Gates(min_accuracy=limit)


def test_a_failure_on_test_images_outlasts_a_pass_without_them_and_other_gates():
    gates = Gates(max_drop=1)
    failed = gates.judge({"a": 100}, [], drop=5)
    weaker, other = gates.judge(None, [], drop=0), Gates(min_accuracy=0).judge({"a": 100}, [])
    for later in (weaker, other):
        assert verdict.status_of(later) == "passed"
        assert verdict.status_of(verdict.updated(failed, later)) == "failed"


def test_a_failure_without_test_images_replaces_a_pass_with_them():
    gates = Gates(max_drop=1)
    both = verdict.updated(gates.judge({"a": 100}, [], drop=0), gates.judge(None, [], drop=5))
    assert verdict.status_of(both) == "failed"
