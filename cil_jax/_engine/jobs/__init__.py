"""Turns what a stage asks for into a job."""

from cil_jax._engine.jobs.context import JobContext
from cil_jax._engine.jobs.extract_job import ExtractJob, SumJob
from cil_jax._engine.jobs.fit_job import FitJob
from cil_jax._engine.jobs.job import Job, Progress
from cil_jax._engine.stages import Extract, Fit
from cil_jax._errors import Stop

__all__ = ["ExtractJob", "FitJob", "Job", "Progress", "JobContext", "job_for"]


def job_for(work: Fit | Extract, label: str, seed: int, context: JobContext) -> Job:
    if not len(work.data):
        raise Stop(f"There are no readable images for {label}. Run `cil-jax check` on the data.")
    if isinstance(work, Fit):
        return FitJob(work, label, seed, context)
    return (SumJob if work.summed else ExtractJob)(work, label, context)
