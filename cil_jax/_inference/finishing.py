"""What a command writes beside a run's checkpoints, once it has finished."""

import jax

from cil_jax._inference import familiarity
from cil_jax._inference.predictor import Predictor
from cil_jax._methods import find_method
from cil_jax._run.store import run_folder
from cil_jax._run.store.record import Json
from cil_jax._storage import fileio


def finish(results: Json, workdir: fileio.PathLike, predictor: Predictor | None = None) -> Json:
    """Returns the results, with the run's id. Give its default `predictor` if that is at hand."""
    if jax.process_index():  # Shared storage may not show it the first host's last commit yet.
        return results
    run = predictor.run if predictor else run_folder.open_finished(workdir)
    results = results | {"id": run.identity()}
    fileio.write_json(run.path / "results.json", results)
    method = find_method(run.manifest.settings.method)
    if not method.rates_familiarity:
        familiarity.store(predictor or Predictor(run, method))
    if results["test_split"]["images"]:
        from cil_jax._report import plots

        curves = {name: [variant] for name, variant in results["variants"].items()}
        figure = plots.by_step(curves, results["tasks"])
        fileio.write_whole(run.path / "accuracy.png", plots.rendered(figure, "png"))
    return results
