"""`predict`, `evaluate`, `audit`, `export` and `info`."""

import argparse
import json

from tabulate import tabulate

from cil_jax import _api
from cil_jax._errors import GateFailed, some_of
from cil_jax._inference.model import Model
from cil_jax._run.store.record import Json

_WEAKEST = 10


def _model(flags: argparse.Namespace) -> Model:
    return _api.load(
        flags.run,
        flags.variant,
        flags.balance,
        flags.new_since,
        threshold=flags.threshold,
        trust_method=flags.trust_method,
    )


def run_predict(flags: argparse.Namespace) -> None:
    for found in _model(flags)._predictions(flags.path, flags.top_k):
        ranked = (f"{name} {p:.3f}" for name, p in zip(found["classes"], found["probabilities"]))
        doubt = "" if found["known"] else " (unlike the photos learned)"
        print(json.dumps(found) if flags.json else f"{found['path']}: {', '.join(ranked)}{doubt}")


def _show_evaluation(found: Json) -> None:
    print("Accuracy {accuracy:.2f}, top-5 {top5:.2f}, on {images:,} images".format(**found))
    print("Calibration error {calibration_error:.3f}".format(**found))
    if "auroc" in found:
        print(
            "Familiarity accepts {known_accepted:.1f}% of them and rejects {unknown_rejected:.1f}% "
            "of the unknown pictures; AUROC {auroc:.3f}".format(**found)
        )
    weakest = sorted(found["per_class"].items(), key=lambda pair: pair[1])[:_WEAKEST]
    headings = ["Weakest classes", "Accuracy"]
    print(f"\n{tabulate(weakest, headings, floatfmt='.2f', disable_numparse=[0])}")
    if trained_on := found["trained_on"]:
        print(f"\n{len(trained_on)} training photo(s), or copies of them, were left out.")
    if unmeasured := found["unmeasured"]:
        print(f"\n{len(unmeasured)} class(es) have no photo here: {some_of(unmeasured)}")


def run_evaluate(flags: argparse.Namespace) -> None:
    found = _model(flags).evaluate(
        flags.data,
        unknown=flags.unknown,
        min_accuracy=flags.min_accuracy,
        min_class_accuracy=flags.min_class_accuracy,
        html=flags.html,
    )
    if flags.json:
        print(json.dumps(found))
    else:
        _show_evaluation(found)
    if found["failures"]:
        raise GateFailed(" ".join(found["failures"]))


def run_audit(flags: argparse.Namespace) -> None:
    suspects = _api.audit(flags.run, flags.data, trust_method=flags.trust_method)
    if flags.json:
        print(json.dumps(suspects))
    elif suspects:
        rows = [[one["path"], one["label"], one["suggested"], one["lead"]] for one in suspects]
        headings = ["Photo", "Labelled", "Looks like", "Lead"]
        print(tabulate(rows, headings, floatfmt=".2f", disable_numparse=[0, 1, 2]))
        print("\nLook at each. `cil-jax edit --relabel=PATH=CLASS` corrects one in the run.")
    else:
        print("No photo looks more like another class than like its own.")


def run_export(flags: argparse.Namespace) -> None:
    found = _model(flags)._export(flags.model, flags.precision, flags.test, flags.despite_gate)
    print(
        f"Wrote '{flags.model}', {found.megabytes:.1f} MB. In onnxruntime its probabilities are "
        f"within {found.difference:.1e}."
    )
    if found.photos:
        print(f"Its accuracy on {found.photos:,} photos changes by {-found.loss:+z.2f} points.")
    elif flags.precision != "float32":
        print("That is on made-up pictures. Give --test to measure its accuracy.")


def run_info(flags: argparse.Namespace) -> None:
    found = _api.info(flags.run, photos=flags.photos)
    if flags.json:
        print(json.dumps(found))
        return
    ancestors = [f"{run['id']} ({run['command']})" for run in found["history"]]
    start = found["pretrained"] or "scratch"
    rows = {
        "Run": f"{found['id']}, made by {found['command']}",
        "Gate": " ".join([f"{found['gate']}.", *found["gate_failures"]]),
        "Parent": found["parent"] or "none",
        "Ancestors": ", ".join(ancestors) or "none recorded",
        "Model": f"{found['method']}, {found['architecture']} at {found['image_size']} px",
        "Started from": start,
        "Latest data": found["data"] or "none",
        "Classes": f"{len(found['classes'])}: {some_of(found['classes'], 20)}",
        "Retired": some_of(found["retired"], 20) or "none",
        "Photos held": f"{found['stored_photos']:,} as pixels, "
        f"{found['embedded_photos']:,} as features alone",
        "Saved settings": ", ".join(f"{k}={v}" for k, v in found["saved"].items()) or "none",
        "Size": f"{found['bytes'] / 1e6:,.1f} MB",
    }
    print(tabulate(rows.items(), tablefmt="plain", disable_numparse=True))
    for key, title in {"photos": "Learned", "held_out": "Held out"}.items():
        if found.get(key):
            print(
                "\n".join([f"\n{title}:", *(f"{one['id']}  {one['label']}" for one in found[key])])
            )
    if found.get("forgotten"):
        print("\n".join(["\nForgotten:", *found["forgotten"]]))
