import functools
import gc
import importlib.metadata
import os
import socket
import tempfile
from pathlib import Path

import pytest

# Set before JAX loads, and inherited by every process that a test starts.
PLATFORM = os.environ.get("CIL_JAX_TEST_PLATFORM", "cpu")
os.environ.update(NO_GCE_CHECK="true", HF_HUB_DISABLE_TELEMETRY="1")
if PLATFORM == "cpu":
    os.environ["JAX_PLATFORMS"] = "cpu"
    # The models are tiny, so compiling is the cost. These flags make it cheaper.
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
    os.environ["XLA_FLAGS"] = "--xla_cpu_parallel_codegen_split_count=1"
    if importlib.metadata.version("jaxlib").startswith("0.10."):  # XLA has since dropped this one.
        os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
else:
    # Tests of several devices keep their simulated ones. Others compare to the bit.
    os.environ["JAX_PLATFORMS"] = f"{PLATFORM},cpu"
    os.environ["JAX_DEFAULT_MATMUL_PRECISION"] = "highest"
    os.environ["XLA_FLAGS"] = "--xla_gpu_deterministic_ops=true"
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
os.environ["JAX_TRACEBACK_IN_LOCATIONS_LIMIT"] = "0"
for name in ("SLURM_STEP_NUM_TASKS", "TPU_WORKER_HOSTNAMES"):
    os.environ.pop(name, None)
if "PYTEST_XDIST_WORKER" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="cil_jax_tests_")
    os.environ["CIL_JAX_CACHE"] = os.environ.get("CIL_JAX_TEST_CACHE", _cache.name)
    os.environ["TFDS_DATA_DIR"] = f"{_cache.name}/no_data_sets"
    os.environ["XDG_STATE_HOME"] = f"{_cache.name}/state"

# Tracing makes millions of objects, and each full collection walks all of them.
gc.set_threshold(50_000, 20, 100)

import jax  # noqa: E402
import support  # noqa: E402

from cil_jax._devices import sharding  # noqa: E402
from cil_jax._engine import steps  # noqa: E402
from cil_jax._report import plots  # noqa: E402
from cil_jax._storage import fileio  # noqa: E402
from cil_jax.main import _main  # noqa: E402

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_compilation_cache_dir", str(fileio.cache_folder("programs")))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)

# A run keeps few programs, since it seldom needs one again. The tests need the same ones all along.
for name, function in list(vars(steps).items()):
    if hasattr(function, "cache_info"):
        setattr(steps, name, functools.lru_cache(maxsize=256)(function.__wrapped__))

# Every command draws a plot, which takes longer than a tiny run's training.
_rendered, plots.rendered = plots.rendered, lambda figure, kind: b""


@pytest.fixture
def drawing(monkeypatch):
    """Plots are drawn. Without this fixture they are made, and their files are empty."""
    monkeypatch.setattr(plots, "rendered", _rendered)


@pytest.fixture(scope="session", autouse=True)
def one_device():
    """Runs use one device, unless a test asks for more of the four simulated ones."""
    with support.devices(1):
        yield sharding.all_devices()


@pytest.fixture(autouse=True)
def loopback_only(request, monkeypatch):
    if "hub" in request.keywords:
        return
    resolve = socket.getaddrinfo

    def guarded(host, *arguments, **options):
        assert host in ("localhost", "127.0.0.1", None), f"A test looked up {host}"
        return resolve(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)


@pytest.fixture(scope="session")
def shared():
    folder = os.environ.get("CIL_JAX_SHARED")
    if not folder or not Path(folder).is_dir():
        pytest.skip("CIL_JAX_SHARED doesn't name the folder of reference vectors and images")
    return Path(folder)


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    return support.write_data(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="session")
def finished(data, tmp_path_factory):
    """A method's finished tiny run, made once. Tests must not change it."""

    @functools.cache
    def run(name):
        workdir = tmp_path_factory.mktemp("runs") / "run"
        with support.devices(1):
            support.train(data, workdir, name)
        return workdir

    return run


@pytest.fixture
def cli(capsys):
    """Runs a command in this process, checks its exit status, and returns what it printed."""

    def run(*arguments, status=0):
        capsys.readouterr()
        found = _main([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        assert found == status, printed.err
        return printed

    yield run
    support.forget_log_handlers()
