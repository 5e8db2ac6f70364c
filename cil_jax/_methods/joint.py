"""The upper bound: at each step, go on training with every training image of every seen class."""

from cil_jax._data import memory
from cil_jax._data.examples import Examples
from cil_jax._engine.stages import Fit, Method, State, Task, Updates
from cil_jax._methods import common


def train(task: Task, state: State) -> Fit:
    # After `add` the earlier files are gone, and their exemplars are all that is left.
    readable = (task._read_train(t) for t in range(task._first_readable, task.index + 1))
    data = memory.recall(state, task._first_readable - 1) + sum(readable, Examples())
    return common.fit_cosine_network(task, state, data)


def remember(task: Task, state: State) -> Updates:
    return task.remember(state)


METHOD = Method(stages=lambda task: [train, remember], scores=common.cosine_scores)
