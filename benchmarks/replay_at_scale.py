"""Replay's last stage II for 1,000 classes and 11 branches of 512, without the network passes.

Features are random, in the real numbers: 1,000 images of each new class in two views, 20
exemplars and 25 development images of every class. `scale.py replay` measures it.
"""

import time

from cil_jax._devices import allocator

allocator.keep_freed_memory()

import numpy as np  # noqa: E402
import ours  # noqa: E402

from cil_jax._engine.task import Task  # noqa: E402
from cil_jax._math import heads  # noqa: E402
from cil_jax._methods.fusion import gaussians, scoring  # noqa: E402
from cil_jax._run.store.run_folder import Manifest  # noqa: E402
from cil_jax._run.task_data import TaskData  # noqa: E402
from cil_jax._run.task_sequence import TaskSequence  # noqa: E402


def made_up_step() -> tuple[TaskSequence, Task]:
    config = ours.config_of("fusion_r18", {"fusion.combiner": "replay"})
    classes, tasks, rng = (
        list(map(str, range(1000))),
        ours.imagenet_tasks(),
        np.random.default_rng(0),
    )
    manifest = Manifest("train", config, classes, tasks, {})
    sequence = TaskSequence(manifest, TaskData(manifest, None))
    for t, labels in enumerate(tasks):
        sequence.apply({f"head/{t}": {"weight": heads.cosine_rows(rng, len(labels), 512)}})
        for shelf, each in (("exemplars", 20), ("kept/dev", 25)):
            rows = np.repeat(labels, each)
            ids = labels[0] * each + np.arange(len(rows))
            sequence.apply({f"{shelf}/{t}": {"labels": rows, "tasks": 0 * rows + t, "ids": ids}})
            stored = (scoring.DEV, ids, 1) if each == 25 else ("mirrored2", ids, 2)
            ours.made_up_scores(sequence, *stored, 11)
        if t < 10:
            few = heads.on_sphere(rng.random((len(labels) * 2, 2, t + 1, 512), np.float32))
            kept = gaussians.describe(
                few.reshape(len(few), 2, -1), np.repeat(labels, 2), config["fusion.replay.rank"]
            )
            sequence.apply({f"statistics/{t}/0": kept._asdict()})
    return sequence, sequence.task(10)


def main() -> None:
    sequence, task = made_up_step()
    began, rank = time.monotonic(), task.options.replay.rank
    for group in np.array_split(task.tasks[-1], 3):
        features = task.rng("features").random((1000 * len(group), 2, 11 * 512), np.float32)
        features = gaussians.raised(features, 0.8, 512)
        sequence.apply(
            {
                f"statistics/10/{group[0]}": gaussians.describe(
                    features, np.repeat(group, 1000), rank
                )._asdict()
            }
        )
        del features
    stages = sequence.stages(task)
    ours.run_stages(
        sequence, task, {name: stages[name] for name in ("replay", "select", "publish")}
    )
    print(f"Replay's stage II took {time.monotonic() - began:.0f} s")


if __name__ == "__main__":
    main()
