"""`sweep`, and its Python twin."""

import argparse
import logging

import jax
from tabulate import tabulate

from cil_jax import _api
from cil_jax._errors import InputError, Preempted, Stop, require
from cil_jax._report import comparison
from cil_jax._run import base_reuse
from cil_jax._run.dry_run import base_signature, blinded
from cil_jax._run.store import run_folder
from cil_jax._run.store.record import Json
from cil_jax._storage import fileio
from cil_jax._sweep.sweep_file import read_sweep
from cil_jax._sweep.sweep_runs import Runs

_log = logging.getLogger(__name__)


def _foreseen(runs: Runs, jobs: list[int]) -> dict[int, Json]:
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
        earlier = (other for other in runs.may_lend(job) if wanted and bases.get(other))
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
        results = _api.train(member.config, runs.paths[job], sharing)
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


def sweep(
    file: fileio.PathLike, workdir: fileio.PathLike, job: int | None = None, dry_run: bool = False
) -> Json:
    """Starts or resumes every run of a sweep, goes on past those that fail, and reports.

    Args:
        file: The sweep's TOML file.
        workdir: The folder for `runs/` and `report/`.
        job: Run only this one, counted from 0. The last job to finish writes the report.
        dry_run: Check each run and say what it would do, but write nothing.

    Returns:
        Under "runs", each job's `job`, `name`, `workdir` and `status`, with the `results` of one
        that is "finished", the `error` of one that "failed", and what a "repeat" is the `same_as`.
        Under "report", the report's Markdown, or None if none was written.
    """
    root = fileio.resolve(workdir)
    runs = Runs(read_sweep(file), root)
    every = list(range(len(runs.members)))
    require("job", job, job is None or job in every, f"a number from 0 to {every[-1]}")
    chosen = every if job is None else [int(job)]
    work = [index for index in chosen if index in runs.distinct]
    if root.exists() and not root.is_dir() or (root / run_folder.MANIFEST).exists():
        raise InputError(f"'{root}' is a file or a run. Give a new folder as --workdir.")
    outcomes = _foreseen(runs, work) if dry_run else {i: _attempt(runs, i) for i in work}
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


def _note(run: Json) -> str:
    if "same_as" in run:
        return f"the same run as job {run['same_as']}"
    return "" if run.get("base_from") is None else f"takes the base of job {run['base_from']}"


def run_sweep(flags: argparse.Namespace) -> None:
    outcome = sweep(flags.sweep, flags.workdir, flags.job, flags.dry_run)
    runs = outcome["runs"]
    if jax.process_index() == 0:
        rows = [[run["job"], run["name"], run["status"], _note(run)] for run in runs]
        print(tabulate(rows, ["Job", "Run", "Status", ""]), end="\n\n")
        if outcome["report"]:
            print(f"{outcome['report']}\nThe report is '{flags.workdir}/report/report.html'.")
        elif flags.dry_run:
            print(f"{len(runs)} job(s). Nothing was trained.")
        elif flags.job is not None:
            print("The last job to finish writes the report.")
    if failed := [run for run in runs if run["status"] == "failed"]:
        lines = "".join(f"\n  job {run['job']}, {run['name']}: {run['error']}" for run in failed)
        if flags.dry_run:
            raise InputError(f"{len(failed)} run(s) would fail:{lines}")
        raise Stop(f"{len(failed)} run(s) failed. The same command tries only these again:{lines}")
