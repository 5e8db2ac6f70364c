"""Score fusion (Wu et al., CVPR 2022): a frozen trunk, a branch for each task, and a combiner.

The state holds `trunk`, then `branch/<t>` and `head/<t>` for each task, none of which changes
once trained, and `rules`, the current combiners. A slot is a head's row; classes that several
tasks share have one in each.
"""

from cil_jax import Method, Stage, Task
from cil_jax._methods.fusion import branches, distillation, grid, guarding, options, replay, rules


def stages(task: Task) -> list[Stage]:
    combiner = replay if task.options.replays else grid
    after_add: list[Stage] = [guarding.guard] if task.index and task.first_readable else []
    return branches.stages(task) + combiner.stages(task) + after_add


METHOD = Method(
    stages=stages,
    scores=rules.scores,
    features=rules.joined_features,
    variants=rules.VARIANTS,
    model=rules.model,
    narrowed=rules.narrowed,
    padded=rules.padded_model,
    uses_dev=True,
    options=options.Options,
    unused=lambda chosen: () if chosen.replays else ("replay",),
    check=options.check,
    stale=options.stale,
    needs_exemplars=True,
    refit_keeps=("run_trunk", "train"),
    adopt=branches.as_base,
    distil=distillation.distil,
)
