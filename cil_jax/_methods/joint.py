"""The upper bound: at each step, go on training with every training image of every seen class."""

from cil_jax import Fit, Method, State, Task, Updates, common


def train(task: Task, state: State) -> Fit:
    # After `add` the earlier files are gone, and their exemplars are all that is left.
    kept = task.exemplars(state)
    readable = map(task.train_of, range(task.first_readable, task.index + 1))
    data = sum(readable, kept[kept.tasks < task.first_readable])
    return common.padded_fit(task, common.fit_cosine_network(task, state, data))


def remember(task: Task, state: State) -> Updates:
    return task.remember(state)


METHOD = Method(
    stages=lambda task: [train, remember],
    scores=common.cosine_scores,
    padded=common.padded_heads,
    shelves=(),
)
