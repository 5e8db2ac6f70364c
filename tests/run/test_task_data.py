"""The protocol's tasks, and the parts that are held out."""

import numpy as np
from pictures import write

from cil_jax._config.schema import Protocol
from cil_jax._data.sources import catalog
from cil_jax._data.sources.opening import open_data
from cil_jax._run.task_data import plan_tasks


def test_held_out_parts_keep_a_training_image_in_every_class(tmp_path):
    sizes = {"a": 1, "b": 2, "c": 3, "d": 20}
    found = open_data(
        write(tmp_path, *(f"{k}/{i}.png" for k, n in sizes.items() for i in range(n)))
    )
    splits = catalog.assign_splits(found, 0.2)
    counts = [
        np.bincount(splits[found.labels == label], minlength=3).tolist() for label in range(4)
    ]
    assert counts == [[1, 0, 0], [1, 0, 1], [1, 1, 1], [16, 2, 2]]


def test_the_protocol_cuts_the_seeded_order_into_tasks():
    classes, tasks = plan_tasks(Protocol(base_classes=5, increment=2), open_data("", "digits"))
    assert list(map(len, tasks)) == [5, 2, 2, 1]
    assert classes == [str(i) for i in np.random.RandomState(1357).permutation(10)]
