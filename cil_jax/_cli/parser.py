"""The commands and their flags. Nothing heavy is imported here, so that help is instant."""

import argparse
import math
from collections.abc import Sequence
from typing import NoReturn

from cil_jax._errors import InputError, did_you_mean

_OVERRIDE = "--config."
_TAKE_OVERRIDES = ("train", "refit", "import", "add", "compact")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")


def number(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError(text)
    return value


def _add_run_flags(parser: argparse.ArgumentParser, workdir: str, required: bool = True) -> None:
    parser.add_argument("--workdir", metavar=workdir, required=required, help="the folder to write")
    parser.epilog = "Change any config key with --config.KEY=VALUE."


def _add_cluster_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("many hosts (Slurm needs none of these)")
    group.add_argument("--distributed", action="store_true", help="detect a TPU pod or cluster")
    group.add_argument("--coordinator", metavar="HOST:PORT", help="the address of process 0")
    group.add_argument("--num_processes", type=int, metavar="N")
    group.add_argument("--process_id", type=int, metavar="I")


def _add_serving_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--balance",
        type=number,
        metavar="OFFSET",
        help="added to the new classes' logits: above 0 favours them, below 0 the old",
    )
    parser.add_argument(
        "--new_since",
        type=int,
        metavar="STEP",
        help="the first step whose classes count as new (default: 1; -1 is the latest)",
    )
    parser.add_argument(
        "--threshold",
        type=number,
        metavar="FAMILIARITY",
        help="the least that a known picture has (default: 0, which accepts about 95 in 100)",
    )


def _add_edit_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workdir", metavar="NEW_RUN", required=True, help="the folder to write")
    edits = {
        "--remove": ("CLASS", "drop a class and its photos"),
        "--retire": ("CLASS", "stop giving a class, and call its photos unknown"),
        "--rename": ("OLD=NEW", "rename a class; onto an existing one, merge the two"),
        "--forget": ("PATH_OR_ID", "drop every copy of a photo, or of a folder's, for good"),
        "--relabel": ("PATH=CLASS", "give a photo, a folder or an id another class"),
    }
    for flag, (form, meaning) in edits.items():
        parser.add_argument(flag, action="append", default=[], metavar=form, help=meaning)
    parser.epilog = "These flags may repeat. A balance or a threshold is saved with the new run."


def _add_gate(parser: argparse.ArgumentParser, flag: str, unit: str, fails: str) -> None:
    parser.add_argument(flag, type=number, metavar=unit, help=f"exit 3 if {fails}")


def _build() -> tuple[argparse.ArgumentParser, dict[str, _Parser]]:
    root = _Parser(prog="cil-jax", description="Class-incremental image classification in JAX.")
    commands = root.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, *positional: str) -> argparse.ArgumentParser:
        parser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        for label in positional:
            many = "+" if label.endswith("...") else None
            parser.add_argument(label.strip(".").lower(), metavar=label.strip("."), nargs=many)
        parser.add_argument("--verbose", action="store_true", help="log every stage")
        return parser

    train = command("train", "train, resume, or print a finished run's results")
    train.add_argument("--config", required=True, metavar="FILE[:METHOD]", help="or a shipped name")
    train.add_argument(
        "--dry_run", action="store_true", help="check and size the run; train nothing"
    )
    _add_run_flags(train, "RUN", required=False)
    _add_cluster_flags(train)

    refit = command("refit", "fit score fusion's combiner again, on the same branches", "RUN")
    _add_run_flags(refit, "NEW_RUN")
    _add_cluster_flags(refit)

    report = command("report", "tables and plots that compare runs", "RUN...")
    report.add_argument("--out", required=True, metavar="DIR")

    adopt = command(
        "import", "make a run of a classifier: a hub name, a folder or safetensors", "WEIGHTS"
    )
    adopt.add_argument("--labels", metavar="FILE", help="class names in label order, one a line")
    adopt.add_argument("--exemplars", metavar="FOLDER", help="a few photos of each class")
    _add_run_flags(adopt, "RUN")

    add = command("add", "learn a folder of new classes, as a new run", "RUN", "DATA")
    add.add_argument("--test", metavar="DATA", help="labelled photos to judge the release on")
    _add_gate(add, "--max_drop", "POINTS", "the old classes lose more")
    add.add_argument("--dry_run", action="store_true", help="say what would change; write nothing")
    _add_run_flags(add, "NEW_RUN")

    edit = command("edit", "correct a run's classes or photos, as a new run", "RUN")
    _add_edit_flags(edit)
    info = command("info", "say what a run is, where it came from and what it holds", "RUN")
    info.add_argument("--photos", action="store_true", help="list each photo's id and class")

    compact = command("compact", "distil a run's branches into one network, as a new run", "RUN")
    compact.add_argument("--images", metavar="FOLDER", help="unlabelled photos to learn from too")
    _add_run_flags(compact, "NEW_RUN")

    sweep = command("sweep", "run configs over lists of values, and report", "SWEEP")
    sweep.add_argument("--workdir", metavar="DIR", required=True, help="the folder to write")
    sweep.add_argument("--job", type=int, metavar="K", help="run only the K-th, from 0")
    sweep.add_argument("--dry_run", action="store_true", help="list the runs; train nothing")
    _add_cluster_flags(sweep)

    predict = command("predict", "classify image files or folders", "RUN", "PATH...")
    predict.add_argument("--top_k", type=int, default=5)
    evaluate = command("evaluate", "measure accuracy on labelled photos", "RUN", "DATA")
    _add_gate(evaluate, "--min_accuracy", "PERCENT", "the accuracy is lower")
    evaluate.add_argument("--unknown", metavar="FOLDER", help="pictures of none of the classes")
    evaluate.add_argument("--html", metavar="FILE", help="also write a page")
    audit = command("audit", "rank the photos whose labels may be wrong", "RUN", "DATA")
    export = command("export", "write an ONNX model, and check it", "RUN", "MODEL")
    export.add_argument("--precision", choices=("float32", "float16", "int8"), default="float32")
    export.add_argument("--test", metavar="DATA", help="labelled photos to check the file on")
    export.add_argument("--despite_gate", action="store_true", help="though the run failed a gate")
    for parser in (add, evaluate):
        _add_gate(parser, "--min_class_accuracy", "PERCENT", "a class's accuracy is lower")
    for parser in (predict, evaluate, export):
        parser.add_argument("--variant", metavar="NAME", help="the decision rule (default: first)")
    for parser in (edit, predict, evaluate, export):
        _add_serving_flags(parser)
    for parser in (refit, add, edit, compact, predict, evaluate, audit, export):
        parser.add_argument(
            "--trust_method",
            action="store_true",
            help="run the method file that RUN names, though you haven't trained with it here",
        )
    for parser in (info, predict, evaluate, audit):
        parser.add_argument("--json", action="store_true", help="print only JSON")

    command("check", "read every image, and report what is wrong", "DATA")
    pack = command("pack", "write a data set as ArrayRecord, for streaming", "DATA", "OUT")
    size = pack.add_mutually_exclusive_group()
    size.add_argument("--short_side", type=int, default=256, help="shrink to this (default: 256)")
    size.add_argument("--original", action="store_true", help="keep the original bytes")
    pack.add_argument("--raw", action="store_true", help="store pixels, which need no decoding")
    return root, commands.choices


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    """Parses a command line. Flags with no command mean `train`."""
    root, commands = _build()
    rest = []
    overrides = {}
    words = iter(arguments)
    for word in words:
        if word.startswith(_OVERRIDE):
            key, equals, value = word.removeprefix(_OVERRIDE).partition("=")
            overrides[key] = value if equals else next(words, "--")
            if not equals and overrides[key].startswith("--"):
                raise InputError(f"{word!r} has no value. Write {word}=VALUE.")
        else:
            rest.append(word)
    if rest and rest[0].startswith("--") and rest[0] != "--help":
        rest.insert(0, "train")
    if rest and not rest[0].startswith("-") and rest[0] not in commands:
        raise InputError(f"There is no command {rest[0]!r}. {did_you_mean(rest[0], commands)}")
    flags = root.parse_args(rest)
    if overrides and flags.command not in _TAKE_OVERRIDES:
        raise InputError(f"`{flags.command}` takes no '{_OVERRIDE}{min(overrides)}'. Remove it.")
    flags.overrides = overrides
    return flags
