"""The protocol's tasks, and the parts that are held out."""

import numpy as np
import pytest
import support
from pictures import write

from cil_jax import InputError
from cil_jax._config import loading, validation
from cil_jax._config.schema import Protocol, settings_of
from cil_jax._data.sources import catalog
from cil_jax._data.sources.opening import open_data
from cil_jax._inference import evaluating
from cil_jax._run.operations import training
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


def ordered(data, order):
    flat = loading.apply_overrides(
        support.keys_of(data, protocol__order="c1,c0"), {"protocol.order": order}
    )
    validation.validate(flat)
    return plan_tasks(settings_of(flat).protocol, open_data(data))[0]


def test_an_order_is_class_names_or_their_places(data):
    for order in ("c7, c2,c0,c5", ["c7", "c2", "c0", "c5"], "7,2,0,5"):
        assert ordered(data, order) == ["c7", "c2", "c0", "c5"]
    wrong = {
        "c1,c22": "'c22', which .* lacks. Did you mean 'c2'",
        "c1,c2,c1": "'c1' more than once",
        "1,8": "numbers below 8",
        "'c1',2": "class names, or whole numbers",
    }
    for order, cause in wrong.items():
        with pytest.raises(InputError, match=cause):
            ordered(data, order)


def test_a_base_of_zero_is_refused_with_an_increment_and_alone_means_all(data, cli, tmp_path):
    flags = ["--config=cifar100_cpu", "--config.protocol.base_classes=0"]
    error = cli(
        "train", *flags, "--config.protocol.increment=10", f"--workdir={tmp_path}/run", status=2
    ).err
    assert "protocol.base_classes=10" in error and "leave protocol.increment out" in error
    assert not (tmp_path / "run").exists()
    alone = support.config_of(data, protocol__base_classes=0)
    assert training.plan(*training.complete_config(alone, tmp_path))[0].tasks == [list(range(8))]


def test_with_dev_from_train_every_method_is_scored_on_the_whole_test_set(data):
    def planned(method):
        _, task_data = training.plan(support.keys_of(data, method, data__dev_from="train"))
        parts = [task_data.train(task) for task in range(3)]
        parts = [sum(parts[1:], parts[0]), *(task_data.held_out(s, 2, {}) for s in (1, 2))]
        return [set((part.ids ^ part.tasks).tolist()) for part in parts], task_data.described()

    found = open_data(data)
    train, test = (set(found.ids[found.splits == split].tolist()) for split in (0, 2))
    plain, described = planned("finetune")
    (trained, dev, tested), of_tuning = planned("fusion")
    assert plain == [train, set(), test] and tested == test
    assert len(dev) == 8 and trained == train - dev and dev < train
    assert described == of_tuning  # So a report puts both in one table.
    assert set(found.ids[evaluating.TestSet(data, found.classes, "train").rows].tolist()) == test


def test_a_data_sets_own_validation_split_stays_the_development_split(tmp_path):
    found = open_data(
        write(tmp_path, *(f"{s}/a/{n}.png" for s in ("train", "val", "test") for n in range(3)))
    )
    assert (catalog.with_whole_test_set(found, found.splits, 0.1) == found.splits).all()
