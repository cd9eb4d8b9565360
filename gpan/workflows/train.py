"""One tracked run: train or resume, test once, bring up to date and save."""

import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from gpan.catalog.models import model_class
from gpan.catalog.plugins import needed_files
from gpan.core.dataset import Dataset
from gpan.core.errors import InputError
from gpan.core.task import Evaluation
from gpan.distributed.checkpoint_store import CheckpointStore
from gpan.distributed.parsing import in_cluster
from gpan.distributed.plan import TrainingPlan, run_epochs
from gpan.distributed.resources import Resources, free_cores, gpu_problem
from gpan.recommender import Recommender
from gpan.serving.loading import load_recommender
from gpan.tracking.models import log_model
from gpan.tracking.store import Run
from gpan.training.progress import Progress
from gpan.training.trainer import steps_per_epoch
from gpan.training.warm_start import warm_start
from gpan.workflows.baselines import flatten_baseline_metrics
from gpan.workflows.examples import EXAMPLES_PAGE, examples_page
from gpan.workflows.finalize import finalize
from gpan.workflows.live_figures import flatten_live_figures
from gpan.workflows.outputs import Output
from gpan.workflows.request import DataSource, Request
from gpan.workflows.result import Result
from gpan.workflows.runs import (
    active_run,
    config_identity,
    resume_hint,
    resume_or_create_run,
    run_lock,
    with_original_defaults,
)

RESULT = "result.json"


def train(
    request: Request,
    progress: Progress,
    parent_run: Run | None = None,
    warm_start_from: Recommender | None = None,
) -> Result:
    """Run `gpan train`. `parent_run` makes it a child run; `warm_start_from` gives the initial weights."""
    request = with_original_defaults(request)
    config, metric, requested = request.run_config(), request.objective(), request.resources
    name, out, storage = request.run_name(), Output.of(request.out), CheckpointStore.open(request.storage)
    data = (source := request.source(config)).split(config)
    steps_per_epoch(len(data.train), config.train, requested.workers)
    progress.data(data.report)
    with (
        run_lock(name, parent_run) as store,
        allocate_resources(requested, progress) as (resources, on_workers),
    ):
        progress.message(f"Training {config.name} on {resources}.{resume_hint(name, parent_run)}")
        plan = TrainingPlan(
            model_class(config.qualified_name), config, data.without_test(), metric, resources, on_workers
        )
        plan.check_memory()
        if warm_start_from:
            warm_start(
                model := plan.model(), data.vocabularies, warm_start_from.model, warm_start_from.vocabularies
            )
            plan = replace(plan, initial=model.state_dict())
        digest = config_identity(config, metric)
        run = resume_or_create_run(  # after every refusal, which would leave it RUNNING
            store, name, "train", data.report.fingerprint, digest, config.flat(), parent_run
        )
        if warm_start_from:
            run.log(tags={"gpan.warm_start": warm_start_from.trained_on["run_id"]})
        result = run_training(run, plan, data, source, storage.child(run.id), progress)
    if out:
        with out.folder() as folder:
            load_recommender(result.model).save(folder)
    return replace(result, model=str(out or result.model))


@contextmanager
def allocate_resources(requested: Resources, progress: Progress) -> Iterator[tuple[Resources, bool]]:
    """Yield one run's resources, and whether it runs on Ray Train workers. Ray starts only if needed."""
    problem = None if requested.gpus == 0 else gpu_problem()
    gpus = float(not problem) if requested.gpus is None else requested.gpus
    local = replace(requested, cpus=requested.cpus or free_cores(), gpus=gpus)
    fits_locally = requested.workers == 1 and not (gpus and problem)
    if fits_locally and not in_cluster():
        if local.threads > (cores := os.cpu_count() or 1):
            raise InputError(f"Cannot place {local}: this machine has {cores} CPUs. Lower --cpus.")
        if problem and Path("/dev/nvidiactl").exists():
            progress.message(f"Using CPUs: this machine has a GPU, but {problem}.")
        yield local, False
        return
    from gpan.distributed.cluster import connect

    with connect() as cluster:
        resources = cluster.resolve_resources(requested, progress, concurrent_runs=False)
        # Other jobs may use a cluster that this process did not start, so a GPU there must be reserved.
        must_reserve = bool(resources.gpus) and not cluster.is_local
        is_elsewhere = len(cluster.nodes) > 1 or bool(resources.gpus) != bool(gpus)
        on_workers = not fits_locally or must_reserve or is_elsewhere
        yield resources if on_workers else local, on_workers


def run_training(
    run: Run,
    plan: TrainingPlan,
    data: Dataset[Any],
    source: DataSource,
    storage: CheckpointStore,
    progress: Progress,
    on_test: Callable[[Evaluation], None] = lambda _: None,
) -> Result:
    """Train or resume `run`, then test, update and log its model. A finished run returns its result."""
    if run.outcome == "finished":
        progress.message(f"{run.name} has already finished.")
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
        final = finalize(model.eval(), history.best.metrics, plan, data, source, run.id, progress)
        on_test(final.test)
        address, location = log_model(run, final.recommender)
        run.log_text(EXAMPLES_PAGE, examples_page(final.recommender, data))
        if own_code := needed_files(plan.model_class):
            progress.message(f"The MLflow model carries these files of yours: {', '.join(own_code)}.")
        result = Result(
            run.id,
            plan.config.flat(),
            history.best.metrics | final.test_metrics,
            final.baselines,
            time.perf_counter() - started,
            location,
            address,
            run.name,
            history.examples_per_second,
            figures=final.note,
            update=final.update,
            versus_baseline=final.versus_baseline,
            live=final.live,
        )
        if final.versus_baseline:
            run.describe(" ".join(own["text"] for own in (final.versus_baseline, final.live) if own))
        run.log(
            final.test_metrics
            | {"best_epoch": history.best.number}
            | flatten_baseline_metrics(final.baselines)
            | flatten_live_figures(final.live)
        )
        if final.update:
            update_metrics = {
                f"update/{key}": final.update[key] for key in ("examples", "before", "after", "seconds")
            }
            run.log(update_metrics, tags={"gpan.update": final.update["shipped"]})
        run.log_text(RESULT, json.dumps(asdict(result), indent=2))
    storage.clear()
    return result
