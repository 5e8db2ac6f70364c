"""`sweep`: trains each of a sweep's runs, goes on past those that fail, and reports."""

import logging

import jax

from cil_jax._config import loading
from cil_jax._errors import InputError, Preempted, Stop, require
from cil_jax._inference.finishing import finish
from cil_jax._report import comparison
from cil_jax._run import base_reuse
from cil_jax._run.dry_run import base_signature, blinded
from cil_jax._run.operations import training
from cil_jax._run.store import run_folder
from cil_jax._run.store.record import Json
from cil_jax._storage import fileio
from cil_jax._sweep.sweep_file import read_sweep
from cil_jax._sweep.sweep_runs import Runs

_log = logging.getLogger(__name__)


def _preview(runs: Runs, jobs: list[int]) -> dict[int, Json]:
    """What each job would do. Bases are compared without reading their images."""
    outcomes: dict[int, Json] = {}
    bases: dict[int, Json] = {}
    for job in jobs:
        if runs.is_finished(job):
            outcomes[job] = {"status": "finished"}
            bases[job] = runs.stored_base(job)
            continue
        try:
            wanted = base_signature(blinded(runs.sequence(job)))
        except (InputError, OSError) as error:
            outcomes[job] = {"status": "failed", "error": str(error)}
            continue
        earlier = (other for other in runs.base_candidates(job) if wanted and bases.get(other))
        equal = (other for other in earlier if not base_reuse.mismatch(bases[other], wanted))
        status = "started" if run_folder.has_saved(runs.paths[job]) else "new"
        outcomes[job] = {"status": status, "base_from": next(equal, None)}
        bases[job] = wanted
    return outcomes


def _attempt(runs: Runs, job: int) -> Json:
    member = runs.members[job]
    _log.info("Job %d of 0 to %d: %s", job, len(runs.members) - 1, member.name)
    try:
        base_source = runs.base_source(job)
        sharing = {"run.base_from": base_source} if base_source else {}
        if not member.config.run.feature_cache:
            sharing["run.feature_cache"] = runs.features
        results = training.train(loading.override(member.config, sharing), runs.paths[job])
        results = finish(results, runs.paths[job])
    except Preempted:
        raise
    except Exception as error:
        expected = isinstance(error, Stop | OSError)
        if jax.process_count() > 1 and not isinstance(error, Stop):
            raise  # The other hosts may not have met it, and would wait for this one.
        reason = str(error) if expected else f"{type(error).__name__}: {error}"
        _log.error("Job %d failed. %s", job, reason, exc_info=not expected)
        return {"status": "failed", "error": reason}
    return {"status": "finished", "results": results}


def sweep(file: fileio.PathLike, workdir: fileio.PathLike, job: int | None, dry_run: bool) -> Json:
    root = fileio.resolve(workdir)
    runs = Runs(read_sweep(file), root)
    every = list(range(len(runs.members)))
    require("job", job, job is None or job in every, f"a number from 0 to {every[-1]}")
    chosen = every if job is None else [int(job)]
    work = [index for index in chosen if index in runs.distinct]
    if root.exists() and not root.is_dir() or (root / run_folder.MANIFEST).exists():
        raise InputError(f"'{root}' is a file or a run. Give a new folder as --workdir.")
    outcomes = _preview(runs, work) if dry_run else {i: _attempt(runs, i) for i in work}
    listed: list[Json] = [
        {"job": index, "name": runs.members[index].name, "workdir": str(runs.paths[original])}
        | outcomes.get(index, {"status": "repeat", "same_as": original})
        for index, original in enumerate(runs.originals)
        if index in chosen
    ]
    failed = {run["name"]: run["error"] for run in listed if run["status"] == "failed"}
    if job is None:
        done = [index for index in work if outcomes[index]["status"] == "finished"]
    else:
        done = runs.distinct if not failed and all(map(runs.is_finished, runs.distinct)) else []
    report = None
    if done and not dry_run and jax.process_index() == 0:
        report = comparison.write([str(runs.paths[i]) for i in done], root / "report", failed)
    return {"runs": listed, "report": report}
