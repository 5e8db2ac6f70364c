"""Bad input, the shipped configs, and the shape of the package."""

import ast
import re
import subprocess
import sys

import pytest
import support

import cil_jax
from cil_jax._config import loading, validation

# Imports point down this list, or stay within a line.
LAYERS = [
    "main __init__ _commands _api",
    "_run _inference _report",
    "_methods",
    "_engine",
    "_data _models _memory _store _checkpoint _herding _cpu _files",
    "_config _losses _metrics _optim _sharding _ops _random _errors",
]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--config=fusion_r18"], r"image-net\.org.*--config=quickstart"),
        (["--config=fusoin_r18"], "Did you mean 'fusion_r18'"),
        (["--config=cifar100:podnot"], "method can't be 'podnot'"),
        (["--config=folder"], "Pass --config.data.path"),
        (["--config=quickstart", "--config.data.path=nowhere"], "nowhere' doesn't exist"),
        (["--config=quickstart", "--config.data.path=."], "holds no images"),
        (["--config=quickstart", "--config.base.epoch=3"], "Did you mean 'base.epochs'"),
        (["--config=quickstart", "--config.base.epochs=many"], "can't be 'many'. Give a whole"),
        (["--config=quickstart", "--config.base.learning_rate=-1"], "can't be -1"),
        (["--config=quickstart", "--config.protocol.base_classes=11"], "is 11.*has 10 classes"),
        (["--config=quickstart", "--config.base.batch_size=30"], "30, which 4 devices don't"),
        (["--config=quickstart", "--config.memory.per_class=0"], "needs exemplars"),
        (["--config=quickstart", "--config.method=mine.py"], "mine.py' doesn't exist"),
        (["--config=quickstart", "--config.model.pretrained=a.pth"], "no weights at"),
        (["--config=quickstart", "--workdir=foo://x/y"], "Give a local path"),
        (["--config=quickstart", "--config.run.base_from=nowhere", "--dry_run"], "is not a run"),
        (["trian"], "Did you mean 'train'"),
        (["predict", ".", "a.png"], "is not a run"),
        (["report", "nowhere", "--out=out"], "is not a run"),
        (["add", "a", "b", "--workdir=c", "--max_drop=nan"], "'nan'"),
    ],
)
def test_bad_input_exits_2_with_one_message(arguments, message, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    printed = cli(*arguments, status=2)
    assert re.search(message, printed.err.splitlines()[-1]) and not printed.out
    assert not list(tmp_path.iterdir())


def test_a_folder_of_other_files_is_not_overwritten(cli, tmp_path):
    (tmp_path / "thesis.tex").touch()
    assert "thesis.tex" in cli("--config=quickstart", f"--workdir={tmp_path}", status=2).err


def test_every_shipped_config_is_valid_and_the_imagenet_ones_share_a_protocol():
    names = [path.stem for path in (support.ROOT / "configs").glob("*.py")]
    names += [f"{n}:{m}" for n in ("cifar100", "cifar100_cpu") for m in validation.METHODS]
    configs = {name: cil_jax.load_config(name) for name in names}
    for config in configs.values():
        validation.validate(config)
    for name in ("podnet_r18", "bic_r18", "icarl_r18"):
        for section in ("protocol", "model", "memory"):
            assert configs[name][section] == configs["fusion_r18"][section]


def test_every_config_key_is_documented():
    page = (support.ROOT / "docs/configuration.md").read_text()
    recipe = r"^(base|incremental|fusion)\."
    keys = loading.flatten(cil_jax.default_config())
    assert [
        k for k in keys if f"`{k}`" not in page and f"`{re.sub(recipe, '*.', k)}`" not in page
    ] == []


def test_help_loads_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "cil_jax.main", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "refit" in done.stdout and not re.search(r"\| +(jax|numpy)$", done.stderr, re.M)


def test_the_public_names_resolve_and_all_else_is_private():
    assert all(getattr(cil_jax, name).__doc__ for name in cil_jax.__all__)
    modules = {path.name for path in (support.ROOT / "cil_jax").iterdir()}
    assert {name for name in modules if not name.startswith("_")} == {"main.py", "py.typed"}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("cil_jax"):
            yield from (f"{node.module}.{alias.name}".split(".")[1:] for alias in node.names)


def test_imports_point_down_and_methods_keep_apart():
    depth = {name: index for index, line in enumerate(LAYERS) for name in line.split()}
    for path in (support.ROOT / "cil_jax").rglob("*.py"):
        here = path.relative_to(support.ROOT / "cil_jax").with_suffix("").parts
        for there in imports_of(path):
            assert depth[there[0]] >= depth[here[0]], (path, there)
            if here[0] == there[0] == "_methods":
                assert there[1] in (here[1], "common"), (path, there)
