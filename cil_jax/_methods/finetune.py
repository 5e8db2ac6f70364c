"""The lower bound: train on each task's images alone, and forget."""

from cil_jax import Fit, Method, State, Task, common


def train(task: Task, state: State) -> Fit:
    return common.padded_fit(task, common.fit_cosine_network(task, state, task.train))


METHOD = Method(
    stages=lambda task: [train], scores=common.cosine_scores, padded=common.padded_heads
)
