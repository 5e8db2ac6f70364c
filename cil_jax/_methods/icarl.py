"""iCaRL (Rebuffi et al., CVPR 2017): sigmoid distillation, herding and nearest-mean inference."""

import functools
from typing import Any

from jax import Array

from cil_jax._backbones.resnet import Network, pool
from cil_jax._data.feeds import Batch
from cil_jax._engine.stages import Fit, Method, State, Task
from cil_jax._math.losses import icarl
from cil_jax._methods import common


def loss(network: Network, params: Any, stats: Any, frozen: Any, batch: Batch) -> Any:
    taps, stats = common.trained_taps(network, params, stats, frozen, batch)
    logits = common.linear_logits(params["head"], taps[-1])
    old = logits[:, :0]
    if "teacher" in frozen:
        teacher = frozen["teacher"]
        old = common.linear_logits(
            teacher["head"], common.last_tap(network, teacher, batch["images"])
        )
    return icarl(logits, batch["labels"], old), stats


def train(task: Task, state: State) -> Fit:
    return common.fit_network(
        task,
        *common.grown_linear_model(task, state),
        common.as_model,
        frozen={"teacher": state["model"]} if task.index else {},
        data=task.train + task.exemplars(state),
        loss=functools.partial(loss, task.network),
    )


def scores(network: Network, model: Any, images: Array) -> dict[str, Array]:
    tap = common.last_tap(network, model, images)
    return {
        "nme": common.nearest_mean(model, pool(tap)),
        "cnn": common.linear_logits(model["head"], tap),
    }


METHOD = Method(
    stages=lambda task: [train, common.herd, common.class_means],
    scores=scores,
    variants=("nme", "cnn"),
    model=common.model_with_prototypes,
)
