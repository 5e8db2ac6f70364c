"""What a run's gates found. A failure stays with the run, and with the runs made from it."""

import hashlib
from collections.abc import Collection, Mapping
from typing import Literal, NotRequired, TypedDict

from etils import epath

from cil_jax._run.store import migrations
from cil_jax._run.store.run_folder import MANIFEST, FinishedRun
from cil_jax._storage import fileio

FILE = "gate.json"
FORMAT = 1


class Finding(TypedDict):
    failures: list[str]  # A sentence for each cause. None if the gate passed.
    on_test_images: bool
    classes: NotRequired[list[str]]  # Those that scored too low, or went untested.


Verdict = dict[str, Finding]  # By the name of the gate's flag.


def _owner(workdir: epath.Path) -> str:
    return hashlib.sha256((workdir / MANIFEST).read_bytes()).hexdigest()[:16]


def store(workdir: epath.Path, verdict: Verdict) -> None:
    content = {"format": FORMAT, "run": _owner(workdir), "gates": verdict}
    fileio.write_json(workdir / FILE, content)


def stored_in(workdir: epath.Path) -> Verdict:
    path = workdir / FILE
    if path.exists():
        content = fileio.read_versioned(path, FORMAT)
        fileio.require_shape(path, content.get("gates"), Verdict)
        if content.get("run") == _owner(workdir):  # Otherwise a run was copied over its owner.
            return content["gates"]
    return migrations.verdict_in_results(workdir)


def updated(earlier: Verdict, later: Mapping[str, Finding]) -> Verdict:
    """Only the same gate lifts a failure, and only test images lift one that test images found."""

    def stands(name: str) -> bool:
        old = earlier.get(name)
        weaker = old and old["on_test_images"] and not later[name]["on_test_images"]
        return bool(old and old["failures"] and weaker)

    return earlier | {name: finding for name, finding in later.items() if not stands(name)}


def failed_in(verdict: Verdict) -> Verdict:
    return {name: finding for name, finding in verdict.items() if finding["failures"]}


def inherited_by(run: FinishedRun) -> Verdict:
    history = run.manifest.history
    inherited = history[-1].get("failed_gates", {}) if history else {}
    return fileio.require_shape(run.path / MANIFEST, inherited, Verdict)


def with_unanswered(
    judged: Verdict, inherited: Verdict, tested: Collection[str], untested: Collection[str]
) -> Verdict:
    """An addition's findings, with its ancestors' failures that it has not tested again.

    It measures a drop from its parent, which already has the ancestor's loss. So it never answers
    a failure of `max_drop`, and answers another only by testing the classes at fault, or all.
    """
    joined = dict(judged)
    for name in judged.keys() & inherited.keys():
        old, new = inherited[name], judged[name]
        at_fault = old.get("classes", [])
        is_retested = not untested or (at_fault and set(at_fault) <= set(tested))
        if name == "max_drop" or not is_retested:
            cause = f"An earlier addition failed --{name}, and this one doesn't test that again."
            joined[name] = Finding(
                failures=list(dict.fromkeys([*new["failures"], cause, *old["failures"]])),
                on_test_images=new["on_test_images"],
                classes=at_fault and sorted({*at_fault, *new.get("classes", [])}),
            )
    return joined


def verdict_of(run: FinishedRun) -> Verdict:
    own = stored_in(run.path) if run.manifest.command == "add" else {}
    return updated(inherited_by(run), own)


def failures_in(verdict: Verdict) -> list[str]:
    return list(dict.fromkeys(text for found in verdict.values() for text in found["failures"]))


def status_of(verdict: Verdict) -> Literal["passed", "failed", "none"]:
    return "failed" if failed_in(verdict) else "passed" if verdict else "none"
