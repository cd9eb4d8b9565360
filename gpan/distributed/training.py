"""Runs a plan in this process or on DDP workers, saving a checkpoint after each epoch."""

from collections.abc import Generator
from contextlib import closing

from gpan.distributed.checkpoint_store import CheckpointStore
from gpan.distributed.plan import TrainingPlan
from gpan.ranking.upgrade import upgraded_checkpoint
from gpan.training.checkpoint import FORMAT, Checkpoint
from gpan.training.trainer import OnStep


def run_epochs(
    plan: TrainingPlan, storage: CheckpointStore | None, on_step: OnStep | None = None
) -> Generator[Checkpoint]:
    """Yield each epoch's checkpoint after saving it. Resumes from the one in `storage`, if there is one."""
    resume = storage.load() if storage else None
    if resume and resume.format < FORMAT:
        resume = upgraded_checkpoint(plan.model(), resume, plan.data)
    if resume and resume.history.finished:
        yield resume
        return
    if plan.on_workers:
        from gpan.distributed.ddp import fit_on_workers  # a lone worker never pays for importing Ray Train

        stream = fit_on_workers(plan, resume, on_step)
    else:
        stream = plan.fit(plan.local_context, resume, on_step)
    with closing(stream):
        for checkpoint in stream:
            if storage:
                storage.save(checkpoint)
            yield checkpoint
