"""What the fault, Slurm and bucket drills share: tiny photos, a tiny recipe, and comparisons."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

COMMAND = [sys.executable, "-m", "cil_jax.main"]
_SHORT = {"epochs": 2, "min_steps": 0, "batch_size": 16}
_TINY = {
    "protocol.base_classes": 4,
    "protocol.increment": 2,
    "model.width": 4,
    "model.split": "layer4",
    "memory.per_class": 4,
    "run.cpu_kernels": False,
    "run.forward_batch": 16,
    "data.augment": "pad_crop",
    "data.padding": 1,
    "data.flip": True,
    "base.learning_rate": 0.01,
    "incremental.learning_rate": 0.01,
    "fusion.alphas": (0.0, 0.6),
    "fusion.betas": (0.4, 1.0),
    "fusion.replay.rank": 2,
}
_FOR_TRANSFORMERS = ("l2p", "dualprompt", "coda_prompt", "aper", "ease", "inflora", "adapter_chain")
_TINY_TRANSFORMER = {
    "model.architecture": "vit",
    **{"model.vit.depth": 5, "model.vit.width": 16, "model.vit.heads": 2, "model.vit.hidden": 16},
    **{"model.vit.patch": 4, "model.vit.grid": 2},
}


def write_photos(root: Path, classes: range, each: int) -> Path:
    """Class folders of noise around a colour."""
    for label in classes:
        rng = np.random.default_rng(label)
        colour = rng.uniform(30, 220, 3)
        (root / f"c{label}").mkdir(parents=True)
        for index in range(each):
            pixels = rng.normal(colour, 40, (12, 14, 3)).clip(0, 255).astype(np.uint8)
            Image.fromarray(pixels).save(root / f"c{label}/{index}.png")
    return root


def flags_of(keys: dict[str, object]) -> list[str]:
    return [f"--config.{key}={value}" for key, value in keys.items()]


def training(data: object, method: str) -> list[str]:
    """A `train` command of seconds, with every method's recipes cut short."""
    from cil_jax._config.defaults import with_defaults

    short = {
        key: value
        for key in with_defaults({})
        for end, value in _SHORT.items()
        if key.endswith(end)
    }
    keys = short | _TINY | {"data.path": data, "method": method}
    keys |= {f"{method}.width": 64} if method in ("ranpac", "acil") else {}
    keys |= _TINY_TRANSFORMER if method in _FOR_TRANSFORMERS else {}
    return ["train", "--config=quickstart", *flags_of(keys)]


def outcome(run: object) -> object:
    """Equal for two runs whose every array and every measure is, bit for bit."""
    from cil_jax._run.store.run_folder import open_finished

    opened = open_finished(str(run))
    opened.state.load()  # Which verifies the checksums.
    return opened.manifest.classes, opened.state.checksums(), opened.record.steps


def require(holds: bool, claim: str, evidence: object = "") -> None:
    if not holds:
        raise SystemExit(f"FAILED: {claim}\n{evidence}")
    print(f"ok: {claim}", flush=True)


def wait_until(done: Callable[[], object], what: str, seconds: float = 600) -> None:
    deadline = time.monotonic() + seconds
    while not done():
        if time.monotonic() > deadline:
            raise SystemExit(f"FAILED: waited {seconds} s for {what}")
        time.sleep(0.2)


def isolate() -> None:
    """Runs the calling script again, with loopback as its only network. It needs root.

    Every process that it starts ends with it.
    """
    if os.getpid() != 1:
        apart = ["--net", "--uts", "--pid", "--mount-proc", "--kill-child"]
        os.execvp("unshare", ["unshare", *apart, sys.executable, *sys.argv])
    # Process 1 ignores every signal that it has no handler for.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Stopped by SIGTERM"))
    socket.sethostname("localhost")
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    # The resolver finds no IPv4 address on a machine that has only 127.0.0.1.
    subprocess.run(["ip", "address", "add", "127.0.0.2/8", "dev", "lo"], check=True)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]
    os.environ |= {"JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
