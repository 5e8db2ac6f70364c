"""The commands that write runs."""

import argparse

import jax
from tabulate import tabulate

from cil_jax import _api
from cil_jax._config import loading
from cil_jax._errors import GateFailed, InputError, Stop, some_of
from cil_jax._run.operations import edit_request
from cil_jax._run.store.record import Json

_MIB = 2**20
_COMPACTION_ROWS = {
    "accuracy": "Accuracy (%)",
    "branches": "Branches",
    "parameters": "Parameters",
    "megabytes": "Model size (MB)",
}
_TESTED_ON = {
    "test": "your test photos",
    "held_out": "held-out training photos",
    "cross_validation": "the training photos, by cross-validation",
}


def _table(rows: list[list[object]], headers: list[str]) -> str:
    return tabulate(rows, headers, floatfmt=".2f", missingval="-", intfmt=",")


def _show(results: Json, workdir: str) -> None:
    if jax.process_index():
        return
    variants = results["variants"]
    if results["test_split"]["images"]:
        rows = [
            [name, v["acc_all"], v["acc_avg"], *(v["steps"][-1][k] for k in ("acc_all", "acc_avg"))]
            for name, v in variants.items()
        ]
        print(f"{results['method']}, test split: means over {len(results['tasks'])} step(s)\n")
        print(_table(rows, ["Variant", "Acc_all", "Acc_avg", "Final Acc_all", "Final Acc_avg"]))
        for name, variant in variants.items():
            accuracies = variant["steps"][-1]["task_acc"]
            if lost := [f"task {task}" for task, score in enumerate(accuracies) if score == 0]:
                print(f"\nAt the end, {name} scores 0% on {', '.join(lost)}.")
    elif estimate := next(iter(variants.values()))["steps"][-1].get("cross_validated"):
        print(f"Accuracy by cross-validation among the photos: {estimate:.2f}")
    if broken := results["broken_files"]:
        print(f"\n{len(broken)} broken image(s) were skipped: {some_of(broken)}")
    print(f"\nThe run, with {len(results['classes'])} classes, is in '{workdir}'.")


def _show_sizes(sized: Json) -> None:
    stages = sized["stages"]
    rows = [
        [s["task"], s["stage"], s["steps"], s["batch"], (size := s["device_bytes"]) and size / _MIB]
        for s in stages
    ]
    print(_table(rows, ["Task", "Stage", "Steps", "Batch", "MiB on each device"]))
    print(
        f"\n{sum(stage['steps'] for stage in stages):,} steps over {len(sized['classes'])} "
        f"classes. Each of {sized['devices']} {sized['platform']} device(s) needs about "
        f"{sized['needed_bytes'] / _MIB:,.0f} MiB of memory, and has "
        f"{sized['available_bytes'] / _MIB:,.0f}, so the run "
        f"{'does not fit' if sized['failure'] else 'fits'}. Nothing was trained."
    )


def run_train(flags: argparse.Namespace) -> None:
    workdir = flags.workdir or loading.default_workdir(flags.config)
    results = _api.train(flags.config, workdir, flags.overrides, dry_run=flags.dry_run)
    if not flags.dry_run:
        _show(results, workdir)
        return
    if jax.process_index() == 0:
        _show_sizes(results)
    if results["failure"]:
        raise Stop(results["failure"])


def run_refit(flags: argparse.Namespace) -> None:
    results = _api.refit(flags.run, flags.workdir, flags.overrides, trust_method=flags.trust_method)
    _show(results, flags.workdir)


def run_import(flags: argparse.Namespace) -> None:
    results = _api.import_model(
        flags.weights,
        flags.workdir,
        flags.overrides,
        labels=flags.labels,
        exemplars=flags.exemplars,
    )
    _show(results, flags.workdir)


def _show_preview(found: Json) -> None:
    sections = {
        "New classes": [f"{name}: {n} photos" for name, n in found["new_classes"].items()],
        "Known classes that gain photos": [f"{k}: {n}" for k, n in found["known_classes"].items()],
        "New names that differ from a known one only by case or spacing": [
            f"{new!r} and {known!r}" for new, known in found["look_alikes"]
        ],
        "Photos already learned": found["already_learned"],
        "Photos already learned under another label": [
            f"{photo}, learned as {name!r}" for photo, name in found["other_label"]
        ],
        "Photos given under several labels": list(map(" = ".join, found["two_labels"])),
        "Photos also in the test set": found["also_in_test"],
        "Forgotten photos, which are left out": found["forgotten"],
    }
    for title, lines in sections.items():
        print("\n  ".join([f"{title}: {len(lines)}", *lines]))
    print("\nNothing was written.")


def _show_release(release: Json, workdir: str) -> None:
    rows = [["Old classes", release["old_before"], release["old_after"], release["old_images"]]]
    if tested := release["tested_on"] == "test":
        rows.append(["New classes", None, release["new_after"], release["new_images"]])
    print(f"\nOn {_TESTED_ON[release['tested_on']]}:")
    print(f"\n{_table(rows, ['Accuracy', 'Before', 'After', 'Images'])}")
    if not tested:
        print("\nTraining photos can't show how well a class is recognised. For that, give --test.")
    if unmeasured := [name for name, c in release["classes"].items() if not c["after"]["images"]]:
        print(f"\n{len(unmeasured)} class(es) have no test image here: {some_of(unmeasured)}")
    if suspects := release["suspects"]:
        print(f"\nThe labels most in doubt: {some_of((one['name'] for one in suspects), 3)}")
    print(f"\nGate: {release['gate']}. {release['scope']}")
    print(f"The release report is '{workdir}/release.html'.")


def run_add(flags: argparse.Namespace) -> None:
    results = _api.add(
        flags.run,
        flags.data,
        flags.workdir,
        flags.overrides,
        test=flags.test,
        max_drop=flags.max_drop,
        min_class_accuracy=flags.min_class_accuracy,
        dry_run=flags.dry_run,
        trust_method=flags.trust_method,
    )
    if flags.dry_run:
        _show_preview(results)
        return
    _show(results, flags.workdir)
    _show_release(results["release"], flags.workdir)
    if failures := results["release"]["failures"] + results["release"]["inherited_failures"]:
        raise GateFailed(f"{' '.join(failures)} The new run is kept, with its report.")


def run_edit(flags: argparse.Namespace) -> None:
    if flags.new_since is not None and flags.balance is None:
        raise InputError("--new_since says which classes a balance favours. Give --balance too.")
    classes = _api.info(flags.run)["classes"] if flags.rename or flags.relabel else []
    results = _api.edit(
        flags.run,
        flags.workdir,
        remove=flags.remove,
        retire=flags.retire,
        rename=[edit_request.split_at_equals(text, "rename", classes) for text in flags.rename],
        forget=flags.forget,
        relabel=[edit_request.split_at_equals(text, "relabel", classes) for text in flags.relabel],
        balance=flags.balance,
        new_since=1 if flags.new_since is None else flags.new_since,
        threshold=flags.threshold,
        trust_method=flags.trust_method,
    )
    print(f"The run, with {len(results['classes'])} classes, is in '{flags.workdir}'.")


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.2f}"


def run_compact(flags: argparse.Namespace) -> None:
    results = _api.compact(
        flags.run, flags.workdir, flags.images, flags.overrides, trust_method=flags.trust_method
    )
    if jax.process_index():
        return
    before = results["compaction"]["before"]
    after = results["compaction"]["after"]
    rows = [[name, _figure(before[k]), _figure(after[k])] for k, name in _COMPACTION_ROWS.items()]
    align = ("left", "right", "right")
    print(tabulate(rows, ["", "Before", "After"], disable_numparse=True, colalign=align))
    if after["images"]:
        drop = before["accuracy"] - after["accuracy"]
        change = f"lost {drop:.2f}" if drop >= 0 else f"gained {-drop:.2f}"
        print(f"\nIt {change} points, on the {after['images']:,} held-out photos of the run.")
    else:
        print("\nThe run keeps no held-out photo, so use `evaluate` to measure what was lost.")
    if broken := results["broken_files"]:
        print(f"{len(broken)} broken image(s) were skipped: {some_of(broken)}")
    print(f"The run, with {len(results['classes'])} classes, is in '{flags.workdir}'.")


def _remark(run: Json) -> str:
    if "same_as" in run:
        return f"the same run as job {run['same_as']}"
    return "" if run.get("base_from") is None else f"takes the base of job {run['base_from']}"


def run_sweep(flags: argparse.Namespace) -> None:
    outcome = _api.sweep(flags.sweep, flags.workdir, flags.job, flags.dry_run)
    runs = outcome["runs"]
    if jax.process_index() == 0:
        rows = [[run["job"], run["name"], run["status"], _remark(run)] for run in runs]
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
