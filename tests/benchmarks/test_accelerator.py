"""The verdicts and the table of `benchmarks/accelerator.py`, on made-up runs."""

import argparse
import json
import shutil

import accelerator
import numpy as np
import pytest


@pytest.mark.parametrize(("off", "agrees"), [(0.02, True), (0.1, False)])
def test_an_accelerator_may_differ_by_little_more_than_rounding(off, agrees, tmp_path, monkeypatch):
    weights = {"start": 5, "cpu": 6, "float32_cpu": 6.01, "float32_here": 6 + off}
    weights |= {"bfloat16_cpu": 6.2, "bfloat16_here": 5.7}
    monkeypatch.setattr(accelerator, "train", lambda *_, **__: True)
    monkeypatch.setattr(accelerator, "_weights", lambda run: np.array([weights[run.name]]))
    found = accelerator.check(argparse.Namespace(rehearse=False), tmp_path, "bic")
    assert found["errors"] == pytest.approx({"float32": off, "bfloat16": 0.3})
    assert found["agree"] is agrees


def test_only_an_accelerators_figures_reach_the_docs(tmp_path, monkeypatch):
    before = accelerator.PAGE.read_text()
    page = shutil.copy(accelerator.PAGE, tmp_path / "page.md")
    monkeypatch.setattr(accelerator, "PAGE", page)
    found = {"finished": True, "acc_all": 12.34, "device": "cpu"}
    (tmp_path / "bic.json").write_text(json.dumps(found))
    accelerator.write_table(tmp_path)
    assert page.read_text() == before
    (tmp_path / "icarl.json").write_text(json.dumps(found | {"acc_all": 43.21, "device": "A GPU"}))
    accelerator.write_table(tmp_path)
    assert "43.21 (published: 58.08)" in page.read_text() and "12.34" not in page.read_text()
    assert page.read_text().count("\n#") == before.count("\n#")
