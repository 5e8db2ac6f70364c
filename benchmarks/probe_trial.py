"""How well a `photos` run tells unknown, retired and mislabelled images.

`run` gives only the backbone. Each image is embedded once, and every trial then solves the probe's
own head from some of the features. Prints JSON.
"""

import argparse
import json
from pathlib import Path
from typing import NamedTuple

import numpy as np

import cil_jax
from cil_jax._data.examples import rank_in_class
from cil_jax._data.sources.catalog import rows_by_class
from cil_jax._devices import allocator
from cil_jax._inference.familiarity import Scale
from cil_jax._math import confidence, leave_one_out
from cil_jax._methods.probe import head, tuning

TAUGHT_SHARE = 48 / 61
SHRINKAGES = (0.02, 0.1, 0.4)
PLANTED, AUDITED, FIRST = 6, 150, 10


class Images(NamedTuple):
    features: np.ndarray
    labels: np.ndarray

    def of(self, rows: np.ndarray) -> "Images":
        return Images(self.features[rows], self.labels[rows])


def embedded(run: Path, folders: list[Path], count: int, store: Path) -> Images:
    """`count` images of each folder, evenly spread. `store` keeps them for the next call."""
    if not store.exists():
        paths, labels = [], []
        for label, folder in enumerate(folders):
            files = sorted(path for path in folder.rglob("*.*") if path.suffix != ".txt")
            chosen = np.unique(np.linspace(0, len(files) - 1, count).astype(int))
            paths += [files[index] for index in chosen]
            labels += [label] * len(chosen)
        np.savez(store, x=cil_jax.load(run).embed(paths), y=labels)
    with np.load(store) as stored:
        return Images(stored["x"], stored["y"])


class Probe:
    def __init__(self, train: Images, settings: tuning.Settings | None = None) -> None:
        self.classes, labels = np.unique(train.labels, return_inverse=True)
        members = rows_by_class(labels, len(self.classes))
        if settings is None:
            digests = np.random.default_rng(0).integers(0, 256, (len(labels), 16), np.uint8)
            settings = tuning.cross_validate(train.features, labels, digests, members).settings
        self.settings = settings
        self.moments = head.moments_of(train.features, members)
        self.head = head.solve(self.moments, settings.shrinkage)

    def familiarity(self, features: np.ndarray) -> np.ndarray:
        cosines, log_distance = self.head.measure(features)
        rating = tuning.rating(cosines) - self.settings.distance_weight * log_distance
        return (rating - self.settings.zero) / self.settings.deviation

    def nearness(self, features: np.ndarray, shrinkage: float) -> np.ndarray:
        """Minus the Mahalanobis distance to the nearest class mean."""
        whitening = head.solve(self.moments, shrinkage).whitening
        points, means = features @ whitening.T, self.moments.means @ whitening.T
        return -np.min([np.linalg.norm(points - mean, axis=1) for mean in means], 0)


def unknown(images: Images, trials: int) -> dict[str, float]:
    """Each trial teaches other classes, and holds out another image of each."""
    ranks = rank_in_class(images.labels)
    classes = images.labels.max() + 1
    settings = None
    aurocs: dict[str, list[float]] = {}
    for trial in range(trials):
        order = np.random.default_rng(trial).permutation(classes)
        taught = np.isin(images.labels, order[: round(TAUGHT_SHARE * classes)])
        learned = taught & (ranks != trial % (ranks.max() + 1))
        probe = Probe(images.of(learned), settings)
        settings = probe.settings  # The first trial's serve all, which saves most of the time.
        queries = images.features[~learned]
        ratings = {f"mahalanobis_{share}": probe.nearness(queries, share) for share in SHRINKAGES}
        ratings["cosines_alone"] = tuning.rating(probe.head.cosines(queries))
        for name, values in (ratings | {"familiarity": probe.familiarity(queries)}).items():
            is_known = taught[~learned]
            aurocs.setdefault(name, []).append(
                confidence.auroc(values[is_known], values[~is_known])
            )
    return {name: float(np.mean(values)) for name, values in aurocs.items()}


def untaught_products(train: Images, test: Images) -> dict[str, float]:
    """Every fifth class is never taught."""
    probe = Probe(train.of(train.labels % 5 != 4))
    is_known = test.labels % 5 != 4
    familiarity = probe.familiarity(test.features)
    ratings = {f"mahalanobis_{x}": probe.nearness(test.features, x) for x in SHRINKAGES}
    ratings["cosines_alone"] = tuning.rating(probe.head.cosines(test.features))
    ratings["familiarity"] = familiarity
    aurocs = {name: confidence.auroc(x[is_known], x[~is_known]) for name, x in ratings.items()}
    return aurocs | {"known": 100 * float(np.mean(familiarity[is_known] >= 0))}


def retired(train: Images, test: Images) -> dict[str, float]:
    """Retires each class in turn."""
    probe = Probe(train)
    logits = probe.head.cosines(test.features) / probe.settings.temperature
    was_known = probe.familiarity(test.features) >= 0
    was_right = logits.argmax(1) == test.labels
    rows = []
    for label in probe.classes:
        own = test.labels == label
        shown = np.where(probe.classes == label, -np.inf, logits)
        is_known = was_known & (shown.max(1) - logits[:, label] >= Scale().retired_lead)
        is_right = shown.argmax(1) == test.labels
        before = np.stack([was_right, was_known, was_right & was_known])[:, ~own].mean(1)
        after = np.stack([is_right, is_known, is_right & is_known])[:, ~own].mean(1)
        rows.append(100 * np.array([is_known[own].mean(), *(after - before)]))
    still_known, accuracy, known, both = np.transpose(rows)
    return {
        "accuracy": 100 * float(was_right.mean()),
        "still_known": float(still_known.mean()),
        "classes_within_a_quarter": int((still_known <= 25).sum()),
        "others_accuracy": float(accuracy.mean()),
        "others_known": float(known.mean()),
        "others_right_and_known": float(both.mean()),
    }


def mislabelled(images: Images, trials: int) -> dict[str, float]:
    """Each trial takes the first 150 images of the classes in another order."""
    found = []
    for trial in range(trials):
        rng = np.random.default_rng(trial)
        place = rng.permutation(images.labels.max() + 1)[images.labels]
        rows = np.argsort(place, kind="stable")[:AUDITED]
        labels = place[rows]
        count = labels.max() + 1
        planted = rng.permutation(AUDITED)[:PLANTED]
        labels[planted] = (labels[planted] + rng.integers(1, count, PLANTED)) % count
        leads = leave_one_out.rivals(images.features[rows], labels).leads
        found.append((np.isin(planted, np.argsort(-leads)[:FIRST]) & (leads[planted] > 0)).sum())
    return {"found": float(np.mean(found)), "five_or_more": int(np.sum(np.array(found) >= 5))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("set", choices=("tiny_imagenet", "grocery"))
    parser.add_argument("run", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("store", type=Path, help="a folder for the features")
    flags = parser.parse_args()
    allocator.keep_freed_memory()
    flags.store.mkdir(parents=True, exist_ok=True)

    def load(split: str, classes: slice, count: int) -> Images:
        folders = sorted((flags.data / split).iterdir())[classes]
        return embedded(flags.run, folders, count, flags.store / f"{flags.set}_{split}.npz")

    if flags.set == "tiny_imagenet":
        images = load("train", slice(0, 183, 3), 16)
        is_first = rank_in_class(images.labels) < 10
        train, test = images.of(is_first), images.of(~is_first)
        print(json.dumps({"unknown": unknown(images, 16)}), flush=True)
    else:
        train, test = load("train", slice(None), 12), load("test", slice(None), 6)
        images = train
        print(json.dumps({"unknown": untaught_products(train, test)}), flush=True)
    print(json.dumps({"retired": retired(train, test), "mislabelled": mislabelled(images, 100)}))


if __name__ == "__main__":
    main()
