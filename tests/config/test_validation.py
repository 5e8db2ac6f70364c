"""A value that a key can't take is refused by name."""

import pytest
import support

from cil_jax import InputError
from cil_jax._config import loading, validation
from cil_jax._config.defaults import architecture_keys, with_defaults
from cil_jax._models import ARCHITECTURES

pytestmark = pytest.mark.xdist_group("fusion")


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("data.std", "inf"),
        ("data.std", "1e999,1,1"),
        ("data.std", "1e-300,1,1"),
        ("memory.per_class", "1e20"),
        ("memory.total", "3e9"),
        ("model.blocks", "a,b,c,d"),
        ("run.workers", "1e6"),
        ("base.epochs", "2e9"),
    ],
)
def test_a_value_that_cant_work_is_refused_by_name(key, value, data, cli, tmp_path):
    flags = [*support.flags(data), f"--config.{key}={value}", f"--workdir={tmp_path}"]
    assert key.removeprefix("base.") in cli(*flags, status=2).err


def test_no_key_takes_an_endless_number_or_the_wrong_kind():
    defaults = with_defaults({})
    for key, default in defaults.items():
        unset = [] if default is None else [None]  # Only a key that starts unset may be so.
        for value in (*unset, {}, float("nan"), 10**400, [float("inf")], [None]):
            with pytest.raises(InputError, match=key):
                validation.check_each_key({key: value})
        if isinstance(default, int) and not key.endswith("_bytes"):
            with pytest.raises(InputError, match=key):
                validation.validate(loading.apply_overrides(defaults, {key: "1e20"}))


def test_no_two_architectures_share_a_key():
    keys = [key for name in ARCHITECTURES for key in architecture_keys(name)]
    assert len(keys) == len(set(keys))
