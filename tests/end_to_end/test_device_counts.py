"""Commands on numbers of devices that divide none of a run's batches."""

import os
import subprocess

import numpy as np
import pytest
import support

import cil_jax

pytestmark = pytest.mark.xdist_group("fusion")


@pytest.mark.slow
def test_add_and_edit_work_on_three_and_six_devices(finished, tmp_path):
    def run(devices, *arguments):
        env = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"}
        command = [*support.COMMAND, *arguments]
        ended = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)
        assert ended.returncode == 0, ended.stderr
        return ended.stderr

    log = run(
        6, "add", finished("fusion"), support.write_more(tmp_path / "more"), "--workdir=added"
    )
    assert "6 devices don't divide a batch of 16" in log
    run(3, "edit", "added", "--remove=c1", "--workdir=edited")
    colours = support.COLOURS | support.MORE_COLOURS
    model = cil_jax.load(tmp_path / "edited")
    assert sorted(model.classes) == sorted(colours.keys() - {"c1"})
    release = support.results(tmp_path / "added")["release"]
    assert release["old_after"] >= 75 and release["new_after"] >= 50
    pixels = np.tile(np.uint8([colours[name] for name in model.classes])[:, None, None], (8, 8, 1))
    assert np.mean(model.probabilities(pixels).argmax(1) == np.arange(len(pixels))) >= 0.7
