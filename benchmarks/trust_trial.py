"""How far a `photos` run's probabilities and familiarity can be trusted.

One pass over the test photos scores the run, and the run as if it had never been taught every
fifth class. Prints JSON.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np

import cil_jax
from cil_jax._devices import allocator
from cil_jax._inference.evaluating import Tested, TestSet
from cil_jax._inference.predictor import scoring_together
from cil_jax._math import confidence


def made_up_pictures() -> list[np.ndarray]:
    rng = np.random.default_rng(0)
    colours = [(0, 0, 0), (255, 255, 255), (128, 128, 128), (240, 220, 30), (200, 30, 30)]
    blanks = [np.full((300, 300, 3), colour, np.uint8) for colour in colours]
    return blanks + [rng.integers(0, 256, (side, side, 3), np.uint8) for side in (32, 224, 1000)]


def separation(known: np.ndarray, unknown: np.ndarray) -> dict[str, float]:
    return {
        "auroc": confidence.auroc(known, unknown),
        "known_accepted": 100 * float(np.mean(known >= 0)),
        "unknown_rejected": 100 * float(np.mean(unknown < 0)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("test", help="class folders of test photos")
    parser.add_argument("unrelated", help="pictures of none of the classes")
    flags = parser.parse_args()
    allocator.keep_freed_memory()
    model = cil_jax.load(flags.run)
    untaught = sorted(model.classes)[4::5]
    with tempfile.TemporaryDirectory() as scratch:
        cil_jax.edit(flags.run, Path(scratch, "fewer"), remove=untaught)
        fewer = cil_jax.load(Path(scratch, "fewer"))
    test = TestSet(flags.test, model.classes)
    score = scoring_together([model._predictor, fewer._predictor])
    parts = [
        (test.labels[rows], *score(views))
        for views, rows in test.batches(model._predictor.transform)
    ]
    labels, whole, partial = zip(*parts)
    tested = Tested.of(np.concatenate(labels), np.concatenate([part.logits for part in whole]))
    familiarity = np.concatenate([part.rating for part in whole])
    among_fewer = np.concatenate([part.rating for part in partial])
    is_untaught = np.isin(model.classes, untaught)[tested.labels]
    unrelated = np.array([row["familiarity"] for row in model.predict(flags.unrelated)])
    per_class = [tested.correct[tested.labels == i].mean() for i in range(len(model.classes))]
    figures = {
        "accuracy": 100 * tested.correct.mean(),
        "weakest": {model.classes[i]: 100 * per_class[i] for i in np.argsort(per_class)[:3]},
        "mean_confidence": float(tested.confidences.mean()),
        "calibration_error": confidence.calibration_error(tested.confidences, tested.correct),
        "unrelated": separation(familiarity, unrelated),
        "untaught": separation(among_fewer[~is_untaught], among_fewer[is_untaught]),
        "blank_and_noise": [row["familiarity"] for row in model.predict(made_up_pictures())],
    }
    print(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main()
