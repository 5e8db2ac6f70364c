"""The package's public names, its layers, and what importing it loads."""

import ast
import collections
import doctest
import importlib
import re
import subprocess
import sys

import pytest
import support

import cil_jax
from cil_jax._methods import BUILT_IN
from cil_jax._models import ARCHITECTURES

# Imports point down this list. Packages on one line know nothing of each other.
LAYERS = [
    "main",
    "_cli",
    "__init__",
    "_api",
    "_sweep",
    "_inference",
    "_report",
    "_run",
    "_config",
    "_methods",
    "_engine",
    "_data",
    "_models",
    "_storage",
    "_devices",
    "_math _errors",
]
MOST_FILES = 16  # In one folder. `_methods` has a file for each method, however many.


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
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            module = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for package, *inside in (f"{module}{alias.name}".split(".") for alias in node.names):
                if package == "cil_jax":
                    yield inside or ["__init__"]


def sources():
    for path in (support.ROOT / "cil_jax").rglob("*.py"):
        yield path, path.relative_to(support.ROOT / "cil_jax").with_suffix("").parts


def test_imports_point_down_and_methods_use_the_public_api_alone():
    depth = {name: index for index, line in enumerate(LAYERS) for name in line.split()}
    for path, here in sources():
        for there in imports_of(path):
            if here[0] != "_methods":
                assert there[0] == here[0] or depth[there[0]] > depth[here[0]], (path, there)
            elif here[1] != "__init__":
                assert there[0] in cil_jax.__all__ or there[:2] == list(here[:2]), (path, there)


def test_reports_know_of_a_run_only_what_it_stored():
    for path, here in sources():
        if here[0] == "_report":
            assert all(there[1] == "store" for there in imports_of(path) if there[0] == "_run"), (
                path
            )


def test_the_package_is_its_layers_in_small_folders_and_the_tests_mirror_it():
    assert {here[0] for _, here in sources()} == set(" ".join(LAYERS).split())
    files = collections.Counter("/".join(here[:-1]) for _, here in sources())
    assert {folder for folder, count in files.items() if count > MOST_FILES} <= {"_methods"}
    tests = support.ROOT / "tests"
    folders = {path.parent.relative_to(tests).as_posix() for path in tests.glob("*/**/test_*.py")}
    mirrored = {folder.removeprefix("_") for folder in files}
    assert folders - mirrored == {"end_to_end", "benchmarks", "scripts"}


# The examples of `_api` need a run, which `test_api.py` gives them.
@pytest.mark.parametrize(
    "module",
    sorted(
        ".".join(here).removesuffix(".__init__")
        for path, here in sources()
        if ">>>" in path.read_text() and here not in (("_api",), ("_inference", "model"))
    ),
)
def test_the_examples_in_a_modules_docstrings_run(module):
    outcome = doctest.testmod(importlib.import_module(f"cil_jax.{module}"), verbose=False)
    assert outcome.attempted and not outcome.failed


def test_no_module_tests_for_the_name_of_a_method_or_an_architecture():
    names = {*BUILT_IN, *ARCHITECTURES}
    for path, here in sources():
        tests = [n for n in ast.walk(ast.parse(path.read_text())) if isinstance(n, ast.Compare)]
        compared = {
            n.value for test in tests for n in ast.walk(test) if isinstance(n, ast.Constant)
        }
        # A ResNet has a style that is named after PODNet.
        assert not compared & names or here == ("_models", "resnet"), path
