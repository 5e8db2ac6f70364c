"""`train`, `refit`, `import` and `add`."""

import argparse

import jax
from tabulate import tabulate

from cil_jax import _api
from cil_jax._commands import dry_run
from cil_jax._config import loading
from cil_jax._errors import GateFailed, InputError, some_of
from cil_jax._run import deriving, folder, importing
from cil_jax._run.record import Json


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
    if broken := results["broken_files"]:
        print(f"\n{len(broken)} broken image(s) were skipped: {some_of(broken)}")
    print(f"\nThe run, with {len(results['classes'])} classes, is in '{workdir}'.")


def run_train(flags: argparse.Namespace) -> None:
    workdir = flags.workdir or loading.default_workdir(flags.config)
    if flags.dry_run:
        dry_run.run(loading.override(loading.load_config(flags.config), flags.overrides), workdir)
    else:
        _show(_api.train(flags.config, workdir, flags.overrides), workdir)


def run_refit(flags: argparse.Namespace) -> None:
    results = deriving.refit(flags.run, flags.workdir, flags.overrides, flags.trust_method)
    _api.plot_steps(results, flags.workdir)
    _show(results, flags.workdir)


def run_import(flags: argparse.Namespace) -> None:
    given = flags.weights, flags.workdir, flags.labels, flags.exemplars, flags.overrides
    _show(importing.import_weights(*given), flags.workdir)


def run_add(flags: argparse.Namespace) -> None:
    gated = flags.max_drop is not None
    if gated and not deriving.keeps_test_images(folder.open_finished(flags.run)):
        raise InputError(
            f"--max_drop can't be measured: '{flags.run}' keeps no held-out image of its classes. "
            "Remove the flag, or start from a run with more photos and memory.held_out above 0."
        )
    results = _api.add(
        flags.run, flags.folder, flags.workdir, flags.overrides, trust_method=flags.trust_method
    )
    _show(results, flags.workdir)
    release = results["release"]
    rows = [
        ["Old classes", release["old_before"], release["old_after"], release["old_images"]],
        ["New classes", None, release["new_after"], release["new_images"]],
    ]
    print(f"\n{_table(rows, ['Accuracy', 'Before', 'After', 'Images'])}")
    if unmeasured := release["unmeasured"]:
        print(f"\n{len(unmeasured)} old class(es) have no test image here: {some_of(unmeasured)}")
    print(f"\nThe release report is '{flags.workdir}/release.html'.")
    if gated and release["drop"] > flags.max_drop:
        raise GateFailed(
            f"The old classes lost {release['drop']:.2f} points, past --max_drop={flags.max_drop:g}"
            ". The new run is kept; its report shows what another --balance would trade."
        )
