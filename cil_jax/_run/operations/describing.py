"""`info`: what a run is, where it came from, and what it holds. It runs none of its code."""

from cil_jax._engine.method import PHOTOS
from cil_jax._methods import built_in
from cil_jax._run.store import learned_images, stored_images, verdict
from cil_jax._run.store.record import Json
from cil_jax._run.store.run_folder import FinishedRun
from cil_jax._storage import fileio


def describe(run: FinishedRun) -> Json:
    manifest = run.manifest
    settings = manifest.settings
    method = built_in(settings.method)
    relearns = method is not None and method.relearns
    judged = verdict.verdict_of(run)
    return {
        "id": run.identity(),
        "parent": manifest.parent_run,
        "command": manifest.command,
        "gate": verdict.status_of(judged),
        "gate_failures": verdict.failures_in(judged),
        "history": manifest.history,
        "method": settings.method,
        "architecture": settings.model.architecture,
        "pretrained": settings.model.pretrained or None,
        "image_size": settings.transform.view_size,
        "data": settings.data.path or settings.data.name or None,
        "classes": manifest.shown,
        "retired": list(manifest.retired),
        "steps": len(manifest.tasks),
        "parameters": run.record.sizes.get("parameters"),
        "stored_photos": stored_images.count_pixels(run),
        "embedded_photos": len(run.state[PHOTOS]["labels"]) if relearns else 0,
        "saved": manifest.serving,
        "bytes": _bytes_in(run.path),
        "format": manifest.format,
    }


def list_images(run: FinishedRun) -> Json:
    """The id and class of each image that it has learned or holds out, and the forgotten ids."""
    images = learned_images.learned_by(run)
    rows = dict.fromkeys(zip(images.names, images.labels.tolist(), images.trained.tolist()))

    def listed(trained: bool) -> list[Json]:
        return [
            {"id": name, "label": run.manifest.classes[label]}
            for name, label, was_trained in rows
            if label != learned_images.FORGOTTEN and was_trained == trained
        ]

    forgotten = {name for name, label, _ in rows if label == learned_images.FORGOTTEN}
    return {"photos": listed(True), "held_out": listed(False), "forgotten": sorted(forgotten)}


def _bytes_in(path: fileio.PathLike) -> int:
    entry = fileio.resolve(path)
    return sum(map(_bytes_in, entry.iterdir())) if entry.is_dir() else entry.stat().length
