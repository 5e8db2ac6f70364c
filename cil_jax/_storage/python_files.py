"""Runs a config or method file."""

import ast
import hashlib
import sys
import types
from pathlib import Path

from cil_jax._errors import InputError


def run_python_file(path: Path) -> types.ModuleType:
    module = types.ModuleType(f"cil_jax_file_{path.stem}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # Dataclasses look their module up.
    try:
        exec(compile(path.read_bytes(), path, "exec"), module.__dict__)
    except Exception as error:
        raise InputError(f"Fix '{path}', which raises {type(error).__name__}: {error}") from error
    return module


def file_digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()[:8]


def code_digest(path: Path) -> str:
    """The same whatever the file's comments, docstrings and layout."""
    tree = ast.parse(path.read_bytes())
    for node in ast.walk(tree):
        if isinstance(body := getattr(node, "body", None), list):
            body[:] = [statement for statement in body if not _is_text(statement)]
    return hashlib.sha256(ast.unparse(tree).encode(errors="replace")).hexdigest()[:8]


def _is_text(statement: ast.AST) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
