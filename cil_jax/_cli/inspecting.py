"""`report`, `check` and `pack`, none of which needs a device."""

import argparse

from cil_jax import _api
from cil_jax._data.identity.checking import TINY
from cil_jax._errors import InputError

_LONGEST_LIST = 100  # Of warnings. Broken files are all listed.
_FINDINGS = {
    "broken": "Broken files",
    "empty": "Empty classes",
    "tiny": f"Tiny classes, with under {TINY} training images",
    "missing": "Classes missing from a split",
    "duplicates": "Duplicates that span splits or classes",
    "dark": "Nearly black pictures",
}


def run_report(flags: argparse.Namespace) -> None:
    print(_api.report(flags.run, flags.out))


def run_check(flags: argparse.Namespace) -> None:
    found = _api.check(flags.data)
    print(f"Read {found['images']:,} images in {found['classes']:,} classes.")
    for key, title in _FINDINGS.items():
        lines = found[key]
        shown = lines if key == "broken" else lines[:_LONGEST_LIST]
        rest = [f"and {len(lines) - len(shown)} more"] if lines[len(shown) :] else []
        print("\n  ".join([f"{title}: {len(lines)}", *shown, *rest]))
    if found["broken"] or found["empty"]:
        raise InputError(
            f"'{flags.data}' has {len(found['broken'])} broken file(s) and {len(found['empty'])} "
            "empty class(es). Remove or replace them."
        )


def run_pack(flags: argparse.Namespace) -> None:
    packed = _api.pack(
        flags.data, flags.out, short_side=flags.short_side, original=flags.original, raw=flags.raw
    )
    print(f"Packed {packed['images']:,} images, {packed['bytes'] / 1e6:,.1f} MB: '{flags.out}'.")
    for name, reason in packed["broken"].items():
        print(f"Left out the broken image '{name}': {reason}")
