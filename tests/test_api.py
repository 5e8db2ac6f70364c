"""Every command has a twin, and the examples in the twins' docstrings are true."""

import doctest

import pytest
import support

import cil_jax
from cil_jax import _api
from cil_jax._cli import parser
from cil_jax._inference import model

pytestmark = pytest.mark.xdist_group("probe")
COLOURS = {"blue": [30, 30, 220], "red": [220, 30, 30], "green": [30, 220, 30]}
DOCUMENTED = [
    test
    for module in (_api, model)
    for test in doctest.DocTestFinder().find(module)
    if test.examples
]


def test_every_command_has_a_public_twin():
    _, commands = parser._build()
    twins = {"import_model" if name == "import" else name for name in commands}
    assert twins <= set(cil_jax.__all__)
    assert {getattr(cil_jax, name).__module__ for name in twins} == {_api.__name__}


@pytest.fixture(scope="module")
def examples_folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("examples")
    for name, colour in COLOURS.items():
        support.write_class(root / ("more" if name == "green" else "photos") / name, colour, 6)
        support.write_class(root / "checked" / name, colour, 2, seed=1)
    config = support.config_of(
        root / "photos", "probe", protocol__base_classes=0, protocol__order_seed=-1
    )
    cil_jax.train(config, root / "run")
    return root, config


@pytest.mark.parametrize("example", DOCUMENTED, ids=lambda test: test.name.partition("._")[2])
def test_a_docstrings_example_runs(example, examples_folder, monkeypatch):
    root, config = examples_folder
    monkeypatch.chdir(root)
    example.globs = {"cil_jax": cil_jax, "config": config}
    complaints = []
    assert not doctest.DocTestRunner().run(example, out=complaints.append).failed, complaints
