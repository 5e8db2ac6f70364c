"""Score fusion (Wu et al., CVPR 2022): a frozen trunk, a branch for each task, and a combiner.

The state holds `trunk`, then `branch/<t>` and `head/<t>` for each task, none of which changes
once trained, and `rules`, the current combiners. A slot is a head's row; classes that several
tasks share have one in each.
"""

from cil_jax._engine.stages import Method, Stage, Task
from cil_jax._methods.fusion import branches, grid, replay, rules


def stages(task: Task) -> list[Stage]:
    combiner = replay if task.config.fusion.combiner == "replay" else grid
    return branches.stages(task) + combiner.stages(task)


METHOD = Method(
    stages=stages,
    scores=rules.scores,
    variants=rules.VARIANTS,
    model=rules.model,
    uses_dev=True,
    _narrowed=lambda model, variant: model | {"rules": {variant: model["rules"][variant]}},
)
