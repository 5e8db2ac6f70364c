"""`report`, `check` and `pack`, none of which needs a device."""

import argparse

from cil_jax._data.identity import checking
from cil_jax._data.sources.opening import open_data
from cil_jax._data.sources.packed import packing
from cil_jax._errors import InputError
from cil_jax._storage import fileio

_LONGEST_LIST = 100  # Of warnings. Broken files are all listed.


def run_report(flags: argparse.Namespace) -> None:
    from cil_jax._report import comparison

    print(comparison.write(flags.run, fileio.resolve(flags.out)))


def run_check(flags: argparse.Namespace) -> None:
    catalog = open_data(flags.data)
    found = checking.check(catalog)
    print(f"Read {len(catalog.names):,} images in {len(catalog.classes):,} classes.")
    sections = {
        "Broken files": found.broken,
        "Empty classes": found.empty,
        f"Tiny classes, with under {checking.TINY} training images": found.tiny,
        "Classes missing from a split": found.missing,
        "Duplicates that span splits or classes": found.duplicates,
        "Nearly black pictures": found.dark,
    }
    for title, lines in sections.items():
        shown = lines if lines is found.broken else lines[:_LONGEST_LIST]
        rest = [f"and {len(lines) - len(shown)} more"] if lines[len(shown) :] else []
        print("\n  ".join([f"{title}: {len(lines)}", *shown, *rest]))
    if found.broken or found.empty:
        raise InputError(
            f"'{flags.data}' has {len(found.broken)} broken file(s) and {len(found.empty)} empty "
            "class(es). Remove or replace them."
        )


def run_pack(flags: argparse.Namespace) -> None:
    if flags.short_side < 8:
        raise InputError(f"--short_side can't be {flags.short_side}. Give 8 or more.")
    catalog = open_data(flags.data)
    out = fileio.resolve(flags.out)
    if fileio.is_within(out, fileio.resolve(flags.data)):
        raise InputError(f"'{out}' is inside the data, and would become a class. Pack elsewhere.")
    index = packing.pack(catalog, out, 0 if flags.original else flags.short_side, flags.raw)
    print(f"Packed {len(index['names']):,} images, {sum(index['sizes']) / 1e6:,.1f} MB: '{out}'.")
    for name, reason in index["broken"].items():
        print(f"Left out the broken image '{name}': {reason}")
