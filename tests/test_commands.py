"""Bad input, the shipped configs, and the shape of the package."""

import ast
import re
import subprocess
import sys

import pytest
import support

import cil_jax
from cil_jax._config import keys, loading, validation
from cil_jax._methods import BUILT_IN
from cil_jax._models import ARCHITECTURES

# Imports point down this list, or stay within a line.
LAYERS = [
    "main __init__ _cli _api",
    "_sweep",
    "_run _inference _report",
    "_config",
    "_methods",
    "_engine",
    "_data _models",
    "_storage _devices",
    "_math _errors",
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
        (["--config=quickstart", "--config.base.sizes=8"], "one share for each of base.sizes"),
        (
            ["--config=quickstart", "--config.base.sizes=9", "--config.base.grow_at=.5"],
            "up to data",
        ),
        (["--config=quickstart", "--config.base.optimiser=adam"], "one of sgd, nesterov, adamw"),
        (["--config=quickstart", "--config.protocol.order=0.5"], "Give whole numbers"),
        (["--config=quickstart", "--config.data.std=inf,1,1"], "data.std can't be"),
        (["--config=quickstart", "--config.fusion.combiner=x"], "one of transfer, logits, replay"),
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
    assert sorted(names) == sorted(loading.SHIPPED)
    names += [
        f"{n}:{m}"
        for n in ("cifar100", "cifar100_cpu", "cifar100_cpu_fast", "fusion_r18_fast")
        for m in BUILT_IN
    ]
    configs = {name: cil_jax.load_config(name) for name in names}
    for config in configs.values():
        validation.validate(keys.flatten(config))
    for name in ("podnet_r18", "bic_r18", "icarl_r18"):
        for section in ("protocol", "model", "memory"):
            assert configs[name][section] == configs["fusion_r18"][section]


def test_best_takes_no_more_epochs_than_fusion_and_belongs_to_one_config():
    best = cil_jax.load_config("cifar100_cpu:best")
    fusion = cil_jax.load_config("cifar100_cpu:fusion")
    validation.validate(keys.flatten(best))
    assert best.protocol == fusion.protocol
    for stage in ("base", "incremental"):
        assert best[stage].epochs <= fusion[stage].epochs
    for name in ("cifar100", "cifar100_cpu_fast"):
        with pytest.raises(cil_jax.InputError, match="method can't be 'best'"):
            validation.validate(keys.flatten(cil_jax.load_config(f"{name}:best")))


def test_every_config_key_is_documented():
    page = (support.ROOT / "docs/configuration.md").read_text()
    recipe = r"^(base|incremental|fusion)\."
    names = keys.flatten(cil_jax.default_config())
    assert [
        k for k in names if f"`{k}`" not in page and f"`{re.sub(recipe, '*.', k)}`" not in page
    ] == []


def test_help_loads_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "cil_jax.main", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "refit" in done.stdout and not re.search(r"\| +(jax|numpy)$", done.stderr, re.M)


def test_the_public_names_resolve_and_all_else_is_private():
    found = {name: getattr(cil_jax, name) for name in cil_jax.__all__}
    assert set(found) == {*cil_jax._MODULES, *sum(map(list, cil_jax._HOMES.values()), [])}
    modules = {path.name for path in (support.ROOT / "cil_jax").iterdir()}
    assert {name for name in modules if not name.startswith("_")} == {"main.py", "py.typed"}


def test_the_reference_page_has_every_public_name():
    page = (support.ROOT / "docs/api.md").read_text()
    names = [*cil_jax.__all__, *cil_jax.common.__all__, *cil_jax.heads.__all__]
    for record in ("Task", "Method", "Fit", "Extract", "Change", "Model", "Branching", "Examples"):
        kind = getattr(cil_jax, record)
        names += [name for name in (*dir(kind), *kind.__annotations__) if name[0] != "_"]
    assert [name for name in names if not re.search(rf"[`.( ]{name}[`(,)=]", page)] == []


def test_importing_the_package_leaves_opencvs_threads_alone():
    code = "import cv2; cv2.setNumThreads(3); import cil_jax; cil_jax.train\n"
    code += "assert cv2.getNumThreads() == 3"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("cil_jax"):
            yield from (f"{node.module}.{alias.name}".split(".")[1:] for alias in node.names)


def sources():
    for path in (support.ROOT / "cil_jax").rglob("*.py"):
        yield path, path.relative_to(support.ROOT / "cil_jax").with_suffix("").parts


def test_imports_point_down_and_methods_use_the_public_api_alone():
    depth = {name: index for index, line in enumerate(LAYERS) for name in line.split()}
    for path, here in sources():
        for there in imports_of(path):
            if here[0] != "_methods":
                assert depth[there[0]] >= depth[here[0]], (path, there)
            elif here[1] != "__init__":
                assert there[0] in cil_jax.__all__ or there[:2] == list(here[:2]), (path, there)


def test_no_module_tests_for_the_name_of_a_method_or_an_architecture():
    names = {*BUILT_IN, *ARCHITECTURES}
    for path, here in sources():
        tests = [n for n in ast.walk(ast.parse(path.read_text())) if isinstance(n, ast.Compare)]
        compared = {
            n.value for test in tests for n in ast.walk(test) if isinstance(n, ast.Constant)
        }
        # A ResNet has a style that is named after PODNet.
        assert not compared & names or here == ("_models", "resnet"), path
