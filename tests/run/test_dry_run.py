"""`--dry_run` counts the steps and the memory of a run, and writes nothing."""

import compile_stages
import pytest
import support

from cil_jax._engine import jobs
from cil_jax._run import dry_run


@pytest.mark.slow
@pytest.mark.parametrize("name", support.METHODS)
def test_full_size_imagenet_steps_lower_for_tpu_and_cuda(name):
    config = f"{name}_r18" if name in ("podnet", "bic", "icarl") else "fusion_r18"
    changes = {"fusion.combiner": name} if name == "replay" else {"method": name}
    changes |= {"memory.per_class": 2, "data.resident_bytes": 0, "incremental.min_steps": 0}
    # A base of 950 is quicker to walk. Only fusion's last steps depend on the tasks before.
    changes |= {} if name == "fusion" else {"protocol.base_classes": 950}
    sequence = compile_stages.made_up_walk(
        config, changes, "tpu", support.mesh_of(4), train=4, val=2
    )
    lowered = {}
    for stage in dry_run.plan_stages(sequence):
        if stage.task == len(sequence.manifest.tasks) - 1 or (stage.task, stage.name) == (
            0,
            "train",
        ):
            traces = filter(None, (stage.gathering(), stage.trace()))
            texts = [t.lower(lowering_platforms=("tpu", "cuda")).as_text() for t in traces]
            lowered[stage.name] = "".join(texts)
            assert "cil_conv" not in lowered[stage.name]
    batch = sequence.settings.incremental.batch_size // 4
    assert f"tensor<{batch}x224x224x3xbf16>" in lowered["train"]
    assert "all_reduce" in lowered["train"]
    assert "x1000xf32>" in lowered["evaluate"]


def test_the_dry_run_names_the_key_that_would_make_a_run_fit(data, cli, tmp_path):
    flags = support.flags(data, "finetune", protocol__max_tasks=1, run__device_bytes=1000)
    printed = cli("train", *flags, f"--workdir={tmp_path}/run", "--dry_run", status=1)
    assert "does not fit" in printed.out
    assert "base.batch_size for task 0 train" in printed.err
    assert "run.forward_batch for task 0 evaluate" in printed.err


@pytest.mark.slow
def test_the_dry_run_counts_the_real_steps_and_writes_nothing(data, cli, tmp_path, monkeypatch):
    flags = support.flags(data, incremental__views=2, protocol__max_tasks=2)
    printed = cli("train", *flags, f"--workdir={tmp_path}/run", "--dry_run").out
    assert not (tmp_path / "run").exists() and "so the run fits" in printed
    rows = [line.split() for line in printed.splitlines()[2:] if line.startswith(" ")]
    job_for, real = jobs.job_for, {}

    def recording(work, label, *rest):
        job = job_for(work, label, *rest)
        real[label] = len(job.sampler)
        return job

    monkeypatch.setattr(jobs, "job_for", recording)
    support.train(data, tmp_path / "run", incremental__views=2, protocol__max_tasks=2)
    assert {f"task {row[0]} {row[1]}": int(row[2]) for row in rows} == real
    assert all(float(row[4]) > 0 for row in rows)
