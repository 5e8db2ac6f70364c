"""`predict`, `evaluate` and `export`."""

import argparse
import json

from tabulate import tabulate

from cil_jax._inference import model, onnx_export
from cil_jax._inference.decision import Decision
from cil_jax._run import trust
from cil_jax._run.folder import open_finished

_WEAKEST = 10


def _decision(flags: argparse.Namespace) -> Decision:
    run = open_finished(flags.run)
    method = trust.method_of(run, flags.trust_method)
    return Decision(run, method, flags.variant, flags.balance, flags.new_since)


def run_predict(flags: argparse.Namespace) -> None:
    for found in model.predictions(_decision(flags), flags.path, flags.top_k):
        ranked = (f"{name} {p:.3f}" for name, p in zip(found["classes"], found["probabilities"]))
        print(json.dumps(found) if flags.json else f"{found['path']}: {', '.join(ranked)}")


def run_evaluate(flags: argparse.Namespace) -> None:
    found = model.evaluate(_decision(flags), flags.folder)
    if flags.json:
        print(json.dumps(found))
        return
    print("Accuracy {accuracy:.2f}, top-5 {top5:.2f}, on {images:,} images\n".format(**found))
    weakest = sorted(found["per_class"].items(), key=lambda pair: pair[1])[:_WEAKEST]
    print(tabulate(weakest, ["Weakest classes", "Accuracy"], floatfmt=".2f", disable_numparse=[0]))


def run_export(flags: argparse.Namespace) -> None:
    difference = onnx_export.export(_decision(flags), flags.model)
    print(f"Wrote '{flags.model}'. In onnxruntime its probabilities are within {difference:.1e}.")
