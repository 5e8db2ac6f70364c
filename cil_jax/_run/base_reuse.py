"""Lets a run start from another's base fit, when that fit would come out the same."""

import dataclasses
import functools
import hashlib
import inspect
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
import numpy as np
from etils import epath
from ml_collections import ConfigDict

from cil_jax._config.defaults import affecting_results, with_defaults
from cil_jax._config.keys import differences, flatten, keys_of, record_of
from cil_jax._config.schema import PAPER_RECIPE
from cil_jax._data.examples import Examples, file_rows
from cil_jax._data.images.transform import Transform
from cil_jax._engine.stages import Fit
from cil_jax._engine.task import Task
from cil_jax._errors import InputError
from cil_jax._math.trees import Tree
from cil_jax._methods import is_file
from cil_jax._models import ARCHITECTURES
from cil_jax._models.interface import Backbone
from cil_jax._run.store import loss_ids
from cil_jax._run.store.migrations import SAMPLED_CONTENTS, sampled_contents
from cil_jax._run.store.record import BASE_ENTRY, BaseFit, Json, Record
from cil_jax._run.store.run_folder import Manifest, checkpoints_of, read_manifest
from cil_jax._run.task_data import TaskData
from cil_jax._storage import fileio, private_paths
from cil_jax._storage.checkpoint import Entries
from cil_jax._storage.python_files import code_digest

IMAGES = "base classes and images"
WEIGHTS = "initial weights"
_OWN = "loss's "
_RECORDS = f"{_OWN}settings"
_COUNT = "examples in the base"
_STREAMED = "base images are streamed"
_TABLE = "base table"
_KEYWORDS = f"{_OWN}keywords and records"
_CONTENTS = "contents of the base's images"
# A stored signature that lacks one of these is taken to agree on it.
_OPTIONAL_KEYS = (_RECORDS, _COUNT, _STREAMED, _TABLE, _KEYWORDS, _CONTENTS, SAMPLED_CONTENTS)
# These act only through the images or the initial weights, which are compared themselves.
_INDIRECT_KEYS = (
    *("data.name", "data.held_out_share", "data.dev_from", "data.resident_bytes"),
    *("model.pretrained", "model.prefix"),
)
# These say where a trunk ends, which matters only if it is frozen.
_DIVIDING_KEYS = {f"{kind.section}.{kind.dividing}" for kind in ARCHITECTURES.values()}


def digest(*trees: Tree) -> str:
    hashed = hashlib.sha256()
    for leaf in jax.tree.leaves(trees):
        hashed.update(np.ascontiguousarray(leaf).tobytes())
    return hashed.hexdigest()[:12]


def _function_of(loss: Callable[..., object]) -> Callable[..., object]:
    """What holds a loss's name and text: a function, or the class of a callable object."""
    function = inspect.unwrap(loss.func if isinstance(loss, functools.partial) else loss)
    return function if inspect.isroutine(function) else type(function)


def _texts(values: Sequence[object]) -> list[str]:
    plain = (v for v in values if isinstance(v, int | float | str | np.ndarray | np.generic))
    return [digest(value) if np.ndim(value) else str(value) for value in plain]


def _attributes(holder: object) -> Iterator[object]:
    for value in jax.tree.leaves(getattr(holder, "__dict__", {})):
        yield from _attributes(value) if _is_record(value) else [value]


def _is_record(value: object) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, Task | Backbone | type)


def _source(code: Any) -> bytes:
    members = vars(code).values() if inspect.isclass(code) else [code]
    texts = []
    for member in members:
        with suppress(OSError, TypeError):  # It is no function, or one that a dataclass made.
            texts.append(inspect.getsource(member))
    return "".join(texts).encode()


def _own_loss(loss: Callable[..., object]) -> Json:
    """A researcher's loss: its text, and the values bound to it or that it closes over."""
    function = _function_of(loss)
    bound = [*getattr(loss, "args", ()), *getattr(loss, "keywords", {}).values()]
    if inspect.isfunction(function):
        reached = inspect.getclosurevars(function)
        bound += [*reached.nonlocals.values(), *reached.globals.values()]
    values = jax.tree.leaves(bound)
    called = loss.func if isinstance(loss, functools.partial) else loss
    holders = [] if inspect.isfunction(called) else [getattr(called, "__self__", called)]
    holders += filter(_is_record, values)
    held = [value for holder in holders for value in _attributes(holder)]
    described: Json = {
        f"{_OWN}code": digest(
            [_source(f) for f in (function, *filter(inspect.isfunction, values))]
        ),
        f"{_OWN}values": _texts(values),
        _RECORDS: _texts(held),
    }
    for config in (v.config if isinstance(v, Task) else v for v in values + held):
        if isinstance(config, ConfigDict):
            described |= {_OWN + k: v for k, v in affecting_results(flatten(config)).items()}
    return described


def signature(fit: Fit, manifest: Manifest, task_data: TaskData) -> Json:
    """Everything that decides the result of a run's first fit."""
    loss = _function_of(fit.loss)
    loss_name = f"{loss.__module__}.{loss.__name__}"
    described = {
        key: value
        for key, value in affecting_results(manifest.config).items()
        if key.startswith(("seed", "data.", "model."))
        and (manifest.settings.freeze_trunk or key not in _DIVIDING_KEYS)
    }
    files = json.dumps([manifest.data[manifest.classes[label]] for label in manifest.tasks[0]])
    described |= keys_of(fit.recipe, "base") | {
        "loss": loss_ids.loss_id(loss_name),
        "optimiser": [fit.clip, fit.decay_norms, fit.views],
        WEIGHTS: digest(fit.params, fit.frozen),
        "base files": hashlib.sha256(files.encode()).hexdigest()[:12],
        _CONTENTS: task_data.base_contents(),
        **sampled_contents(manifest.classes, manifest.tasks[0], manifest.contents),
    }
    if not loss_ids.is_built_in(loss_name):
        described |= _own_loss(fit.loss)
    else:
        arguments = getattr(fit.loss, "args", ())
        keywords = getattr(fit.loss, "keywords", {})
        records = filter(_is_record, [*arguments, *keywords.values()])
        held = [value for record in records for value in _attributes(record)]
        described[_RECORDS] = _texts(arguments)
        described[_KEYWORDS] = _texts(jax.tree.leaves(keywords) + held)
        if is_file(manifest.settings.method) and any(map(inspect.isfunction, arguments)):
            # The loss calls a researcher's function, which may call any other in its file.
            described[f"{_OWN}code"] = code_digest(Path(manifest.settings.method).expanduser())
    if fit.rate_factors:
        described["rate factors"] = dict(fit.rate_factors)
    described[_COUNT] = len(fit.data)
    if isinstance(fit.data, Examples):
        described[IMAGES] = digest(fit.data.ids, fit.data.labels.astype(int))
        described[_STREAMED] = bool((file_rows(fit.data) >= 0).all())
    else:
        described[_TABLE] = digest(dict(fit.data.viewed), dict(fit.data.plain))
    return json.loads(json.dumps(private_paths.hidden(described)))


def _as_of_today(stored: Json, wanted: Json) -> Json:
    """A stored signature, with the defaults of the keys that were added since."""
    defaults = with_defaults({})
    defaults |= {_OWN + key: value for key, value in defaults.items()}
    defaults |= {key: wanted.get(key) for key in _OPTIONAL_KEYS}
    added = {key: defaults[key] for key in wanted if key in defaults}
    idle = defaults.keys() - wanted.keys() - _DIVIDING_KEYS
    return added | {key: value for key, value in stored.items() if key not in idle}


def _as_used(described: Json, examples: int) -> Json:
    """A signature as the fit follows it, without the keys that its other keys leave idle."""
    transform = record_of(Transform(), described, "data")
    recipe = record_of(PAPER_RECIPE, described, "base").scaled_to(examples)
    used = described | {"base.epochs": recipe.epochs, "base.batch_size": recipe.batch_size}
    idle = [*_INDIRECT_KEYS, _COUNT, "data.test_size", "base.min_steps", "base.max_steps"]
    if recipe.schedule != "step":
        idle += ["base.drops", "base.drop_factor"]
    if transform.augment != "pad_crop":
        idle += ["data.padding"]
    if not transform.keeps_whole_picture:
        idle += ["data.min_area", "data.canvas_size", _STREAMED]
    else:
        idle += ["data.crop_fraction", "data.resize"]
        if transform.canvas_size:  # Files become the same canvases, whether streamed or held.
            idle += [_STREAMED]
        elif not described.get(_STREAMED):
            used["side of the canvases"] = transform.canvas_side
    return {key: value for key, value in used.items() if key not in idle}


def mismatch(stored: Json, wanted: Json, unknown: Sequence[str] = ()) -> str:
    """A line for each way in which two bases differ. The `unknown` keys are not compared."""
    found = _as_of_today(stored, wanted)
    if _CONTENTS in stored:  # The sample is drawn from all classes, also those of later tasks.
        unknown = [*unknown, SAMPLED_CONTENTS]
    wanted = wanted | {key: found.get(key) for key in unknown}
    return differences(*(_as_used(one, wanted[_COUNT]) for one in (found, wanted)))


def stored_base(path: epath.Path) -> tuple[Entries, BaseFit]:
    """The state and the base of a run, which may be training just now."""
    checkpoints = checkpoints_of(path, read_manifest(path))
    try:
        newest = checkpoints.newest()
    except fileio.DamagedFile:  # It may have pruned that commit between our listing and reading.
        newest = checkpoints.newest()
    base = Record.from_json(newest.record).base if newest else None
    if newest is None or base is None or BASE_ENTRY not in newest.state:
        raise InputError(
            f"run.base_from is '{path}', which has trained no base yet. Finish it first."
        )
    return newest.state, base


def reuse_base(run: str, wanted: Json, unknown: Sequence[str] = ()) -> tuple[Tree, BaseFit]:
    """The result of the base fit in `run`, unless that differs from the one `wanted`."""
    path = fileio.resolve(run)
    state, base = stored_base(path)
    if not {_CONTENTS, SAMPLED_CONTENTS} & base.signature.keys():
        raise InputError(
            f"run.base_from is '{path}', which keeps no checksums of its images, so its base may "
            "be of other pixels. Leave run.base_from empty."
        )
    if changed := mismatch(base.signature, wanted, unknown):
        raise InputError(
            f"run.base_from is '{path}', whose base was trained another way. Match it, or leave "
            f"run.base_from empty:{changed}"
        )
    return state[BASE_ENTRY], base
