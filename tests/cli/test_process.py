"""How a command starts JAX: its platform, its plugins and its cache of programs."""

import os
import subprocess
import sys
from unittest import mock

import jax
import numpy as np
import pytest
import support
from jax.experimental.compilation_cache import compilation_cache

from cil_jax._cli import program_cache
from cil_jax._devices import backend
from cil_jax._errors import Stop

pytestmark = pytest.mark.xdist_group("fusion")


@pytest.fixture
def broken_plugin(tmp_path):
    (tmp_path / "jax_plugins").mkdir()
    source = "def initialize():\n    raise RuntimeError('The driver is too old.')\n"
    (tmp_path / "jax_plugins/xla_cuda13.py").write_text(source)
    return tmp_path


@pytest.mark.slow
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="This machine's own plugin works")
def test_a_plugin_that_fails_stops_training_before_anything_is_written(broken_plugin, tmp_path):
    paths = [str(broken_plugin), *sys.path]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths), "JAX_PLATFORMS": ""}
    command = [*support.COMMAND, "--config=quickstart", f"--workdir={tmp_path}/run"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 1 and "The driver is too old." in done.stderr
    assert "JAX_PLATFORMS=cpu" in done.stderr.splitlines()[-1]
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("chosen", "found", "stops"), [(None, "cpu", True), ("cpu", "cpu", False), (None, "gpu", False)]
)
def test_with_a_plugin_the_cpu_must_be_asked_for(chosen, found, stops, broken_plugin, monkeypatch):
    monkeypatch.syspath_prepend(broken_plugin)
    monkeypatch.setattr("jax.config", mock.Mock(jax_platforms=chosen))
    monkeypatch.setattr("jax.default_backend", lambda: found)
    if stops:
        with pytest.raises(Stop, match="'xla_cuda13' is installed.*cuda12"):
            backend.require_intended()
    else:
        backend.require_intended()


@pytest.mark.slow
def test_reading_a_run_takes_no_accelerator(finished, tmp_path):
    """A platform that can't start stands for a TPU that a live run owns."""

    def run(*arguments):
        command = [*support.COMMAND, arguments[0], finished("fusion"), *arguments[1:]]
        owned = os.environ | {"JAX_PLATFORMS": "owned"}
        return subprocess.run(command, env=owned, capture_output=True, text=True)

    assert run("info").returncode == 0
    assert run("report", f"--out={tmp_path}").returncode == 0
    refused = run("predict", tmp_path)
    assert refused.returncode == 1 and "Traceback" not in refused.stderr
    assert "cil-jax: Unable to initialize backend 'owned'" in refused.stderr


@pytest.fixture
def empty_cache(tmp_path):
    usual = jax.config.jax_compilation_cache_dir
    compilation_cache.reset_cache()
    jax.config.update("jax_compilation_cache_dir", str(tmp_path))
    yield tmp_path
    compilation_cache.reset_cache()
    jax.config.update("jax_compilation_cache_dir", usual)


@pytest.mark.filterwarnings("error:Error reading persistent")
def test_a_cached_program_that_was_cut_short_is_replaced(empty_cache):
    def compile_and_run():
        assert jax.jit(lambda x: 3 * x)(np.float32(2)) == 6

    program_cache.set_up(in_cluster=False)
    compile_and_run()
    (entry,) = empty_cache.glob("*lambda*-cache")
    entry.write_bytes(entry.read_bytes()[:100])
    with pytest.warns(UserWarning, match="Error reading persistent"):
        compile_and_run()
    assert entry.stat().st_size > 100
    compile_and_run()
