"""`benchmarks/overhead.py` gives each second to one cause."""

import json
import subprocess
import sys

import overhead
import pytest


def test_nested_causes_and_jaxs_events_are_counted_once(monkeypatch):
    monkeypatch.setattr(overhead.time, "perf_counter", iter([0, 1, 21, 23]).__next__)
    clock = overhead.Clock()
    with clock.counting("copying"):
        clock.on_jax_event("/jax/jaxpr_trace_duration", 3, 4)
        clock.on_jax_event("/jax/backend_compile_duration", 5, 7)
        clock.on_jax_event("/jax/jaxpr_trace_duration", 2, 10)
        clock.on_jax_event("/jax/backend_compile_duration", 10, 15)
    clock.settle()
    monkeypatch.undo()
    assert clock.seconds == {overhead.HOST: 3, "copying": 7, "tracing": 6, "compiling": 7}
    assert clock.programs == 2


@pytest.mark.slow
def test_a_small_run_meets_every_cause():
    small = ["--classes=8", "--share=0.1", "model.depth=10", "model.width=4"]
    small += ["protocol.base_classes=6", "protocol.increment=2"]
    found = json.loads(subprocess.check_output([sys.executable, overhead.__file__, *small]))
    assert found["tasks"] == 2 and found["programs"] > 4
    assert all(0 <= found[cause] < found["total"] for cause in overhead.CAUSES)
    assert min(found["tracing"], found["compiling"], found["importing"]) > 0
