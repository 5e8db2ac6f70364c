"""A year of monthly additions, as a user would make them, beside a frozen-backbone baseline.

20 CIFAR-100 classes of 50 photos at 128 px, then 5 more each month. Each month's folder and
the run before it are deleted once `add` ends. The baseline keeps every photo: it takes the
nearest class mean of unit features under the frozen pretrained backbone.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

import cil_jax
from cil_jax import heads
from cil_jax._config import keys, loading
from cil_jax._config.settings import Settings, settings_of
from cil_jax._cpu import allocator
from cil_jax._data import augment
from cil_jax._data.views import centre_view
from cil_jax._weights.pretrained import Pretrained

SIZE, PHOTOS, BASE, EACH_MONTH = 128, 50, 20, 5


def folder_settings() -> Settings:
    config = keys.flatten(cil_jax.load_config("folder"))
    return settings_of(loading.changed(config, {"data.image_size": SIZE}))


def views(paths: list[Path]) -> np.ndarray:
    transform = folder_settings().transform
    return np.stack([centre_view(transform, path.read_bytes()) for path in paths])


def frozen_features(*classes: np.ndarray) -> np.ndarray:
    """Unit features [classes, images, dim] under the pretrained backbone."""
    settings = folder_settings()
    network = settings.network(jax.default_backend())
    backbone = jax.device_put(Pretrained(settings.model.pretrained).variables(network))
    run = jax.jit(lambda v, x: network.features(v, augment.normalise(settings.transform, x))[0])
    return heads.on_sphere(np.array([run(backbone, pixels) for pixels in classes]), 1)


def command(*arguments: object) -> float:
    began = time.monotonic()
    subprocess.run(
        [sys.executable, "-m", "cil_jax.main", *map(str, arguments)], check=True, stdout=sys.stderr
    )
    return time.monotonic() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `train`.")
    parser.add_argument(
        "cifar100", type=Path, help="a folder with train/<class>/ and test/<class>/"
    )
    parser.add_argument("--months", type=int, default=12)
    parser.add_argument("--scored", type=int, default=10, help="images scored for each class")
    parser.add_argument("--dev", action="store_true", help="score unused training images, to tune")
    flags, for_train = parser.parse_known_args()
    allocator.keep_freed_memory()
    names = sorted(path.name for path in (flags.cifar100 / "train").iterdir())
    names = [names[i] for i in np.random.RandomState(1993).permutation(len(names))]
    names = names[:: -1 if flags.dev else 1][: BASE + EACH_MONTH * flags.months]
    photos = [sorted((flags.cifar100 / "train" / name).iterdir())[:PHOTOS] for name in names]
    split = flags.cifar100 / ("train" if flags.dev else "test")
    scored = [sorted((split / name).iterdir())[-flags.scored :] for name in names]
    means = heads.on_sphere(frozen_features(*map(views, photos)).mean(1), 1)
    similarities, rows = frozen_features(*map(views, scored)) @ means.T, []
    with tempfile.TemporaryDirectory() as scratch:
        folder, runs = (
            Path(scratch, "photos"),
            [Path(scratch, str(m)) for m in range(flags.months + 1)],
        )
        for month, run in enumerate(runs):
            seen = BASE + EACH_MONTH * month
            for label in range(seen - EACH_MONTH if month else 0, seen):
                (folder / names[label]).mkdir(parents=True)
                for path in photos[label]:
                    shutil.copy(path, folder / names[label])
            if month:
                seconds = command("add", runs[month - 1], folder, f"--workdir={run}")
                shutil.rmtree(runs[month - 1])
            else:
                data = f"--config.data.path={folder}", f"--config.data.image_size={SIZE}"
                seconds = command("train", "--config=folder", *data, f"--workdir={run}", *for_train)
            shutil.rmtree(folder)
            model, truth = cil_jax.load(run), np.repeat(names[:seen], flags.scored)
            ours = np.array(model.classes)[model.probabilities(scored[:seen]).argmax(1)]
            nearest = np.array(names)[similarities[:seen, :, :seen].argmax(2).ravel()]
            accuracies = {
                "ours": 100 * np.mean(ours == truth),
                "class_means": 100 * np.mean(nearest == truth),
            }
            rows.append({"classes": seen, **accuracies, "seconds": round(seconds)})
            print(json.dumps(rows[-1]), flush=True)
    print(json.dumps({key: np.mean([row[key] for row in rows]) for key in ("ours", "class_means")}))


if __name__ == "__main__":
    main()
