"""One tracked run: train or resume, test once, bring up to date and save."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch

from gpan.catalog.models import model_class
from gpan.core.dataset import Dataset
from gpan.core.errors import InputError
from gpan.core.progress import Progress
from gpan.core.trainer import steps_per_epoch
from gpan.core.warm_start import warm_start
from gpan.distributed.checkpoint_store import CheckpointStore
from gpan.distributed.parsing import in_cluster
from gpan.distributed.plan import TrainingPlan
from gpan.distributed.resources import Resources, free_cores
from gpan.distributed.training import run_epochs
from gpan.recommender import Recommender
from gpan.serving.loading import load_recommender
from gpan.tracking.models import log_model
from gpan.tracking.store import Run
from gpan.workflows.baselines import flat_baselines
from gpan.workflows.data_source import DataSource
from gpan.workflows.finalize import finalize
from gpan.workflows.outputs import Output
from gpan.workflows.request import Request
from gpan.workflows.result import Result
from gpan.workflows.runs import (
    active_run,
    config_identity,
    named_run,
    resume_hint,
    run_lock,
    with_original_defaults,
)

RESULT = "result.json"


def train(
    request: Request, progress: Progress, parent_run: Run | None = None, earlier: Recommender | None = None
) -> Result:
    """`parent_run` makes it a child run, and `earlier` is a model to start from."""
    request = with_original_defaults(request)
    config, metric, asked = request.run_config(), request.objective(), request.resources
    name, out, storage = request.run_name(), Output.of(request.out), CheckpointStore.open(request.storage)
    data = (source := request.source(config)).split(config)
    steps_per_epoch(len(data.train), config.train.batch_size, asked.workers)
    progress.data(data.report)
    with run_lock(name, parent_run) as store, allocate_resources(asked, progress) as (resources, on_workers):
        progress.say(f"Training {config.name} on {resources}.{resume_hint(name, parent_run)}")
        digest = config_identity(config, metric)
        run = named_run(store, name, "train", data.report.fingerprint, digest, config.flat(), parent_run)
        plan = TrainingPlan(
            model_class(config.name), config, data.without_test(), metric, resources, on_workers
        )
        plan.check_memory()
        if earlier:
            run.log(tags={"gpan.warm_start": earlier.trained_on["run_id"]})
            warm_start(model := plan.model(), data.vocabularies, earlier.model, earlier.vocabularies)
            plan = replace(plan, initial=model.state_dict())
        result = run_training(run, plan, data, source, storage.child(run.id), progress)
    if out:
        with out.folder() as folder:
            load_recommender(result.model).save(folder)
    return replace(result, model=str(out or result.model))


@contextmanager
def allocate_resources(asked: Resources, progress: Progress) -> Iterator[tuple[Resources, bool]]:
    """The resources of a single run, and whether they are Ray Train's. Ray starts only if it is needed."""
    gpus = float(torch.cuda.is_available()) if asked.gpus is None else asked.gpus
    here = replace(asked, cpus=asked.cpus or free_cores(), gpus=gpus)
    fits_here = asked.workers == 1 and (torch.cuda.is_available() or not gpus)
    if fits_here and not in_cluster():
        if here.threads > (cores := os.cpu_count() or 1):
            raise InputError(f"Cannot place {here}: this machine has {cores} CPUs. Lower --cpus.")
        yield here, False
        return
    from gpan.distributed.cluster import connect

    with connect() as cluster:
        resources = cluster.provide(asked, progress, side_by_side=False)
        on_workers = not fits_here or len(cluster.nodes) > 1 or bool(resources.gpus) != bool(gpus)
        yield resources if on_workers else here, on_workers


def run_training(
    run: Run,
    plan: TrainingPlan,
    data: Dataset[Any],
    source: DataSource,
    storage: CheckpointStore,
    progress: Progress,
) -> Result:
    """Take `run` from wherever it stands to a saved and tested model."""
    if run.outcome == "finished":
        progress.say(f"{run.name} has already finished.")
        return Result(**run.read_json(RESULT))
    started = time.perf_counter()
    with active_run(run, plan.config.flat(), data.report, plan.config.flat()), ExitStack() as stack:
        run.log(tags={"gpan.resources": plan.resources})
        stream = run_epochs(plan, storage, partial(progress.advance, "Training"))
        for checkpoint in stack.enter_context(closing(stream)):
            run.log_epochs(checkpoint.history.epochs)
            progress.epoch(checkpoint.history.epochs[-1], plan.metric)
        history, model = checkpoint.history, plan.model()
        model.load_state_dict(checkpoint.best_weights)
        del checkpoint  # the optimiser's state is twice the model's size
        torch.set_num_threads(free_cores() if plan.on_workers else plan.resources.threads)
        done = finalize(model.eval(), history.best.metrics, plan, data, source, run.id, progress)
        address, location = log_model(run, done.recommender)
        result = Result(
            run.id,
            plan.config.flat(),
            history.best.metrics | done.tested,
            done.baselines,
            time.perf_counter() - started,
            location,
            address,
            run.name,
            history.examples_per_second,
            figures=done.figures,
            update=done.update,
        )
        run.log(done.tested | {"best_epoch": history.best.number} | flat_baselines(done.baselines))
        if done.update:
            numbers = {
                f"update/{key}": done.update[key] for key in ("examples", "before", "after", "seconds")
            }
            run.log(numbers, tags={"gpan.update": done.update["shipped"]})
        run.log_text(RESULT, json.dumps(asdict(result), indent=2))
    storage.clear()
    return result
