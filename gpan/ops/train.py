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

from gpan.core.contracts import Log
from gpan.core.dataset import Dataset
from gpan.core.errors import InputError
from gpan.core.holdout import Holdout
from gpan.core.trainer import steps_per_epoch
from gpan.core.warm import inherit
from gpan.ops.evaluate import Result, flat_baselines
from gpan.ops.finish import finish
from gpan.ops.outputs import Output
from gpan.ops.plan import Plan, epochs
from gpan.ops.progress import Progress
from gpan.ops.reading import in_cluster
from gpan.ops.references import load_recommender
from gpan.ops.request import Request
from gpan.ops.resources import Resources, free_cores
from gpan.ops.runs import as_begun, claimed, config_identity, log_model, named_run, resume_hint, working_on
from gpan.ops.storage import Storage
from gpan.ops.tracking import Run
from gpan.recommender import Recommender

RESULT = "result.json"


def train(
    request: Request, progress: Progress, within: Run | None = None, earlier: Recommender | None = None
) -> Result:
    """`within` makes it a child run, and `earlier` is a model to start from."""
    request = as_begun(request)
    config, metric, asked = request.run_config(), request.goal(), request.resources
    name, out, storage = request.run_name(), Output.of(request.out), Storage.open(request.storage)
    data = (log := request.source(config)).split(config)
    steps_per_epoch(len(data.train), config.train.batch_size, asked.workers)
    progress.data(data.report)
    with claimed(name, within) as store, placed(asked, progress) as (resources, on_workers):
        progress.say(f"Training {config.name} on {resources}.{resume_hint(name, within)}")
        digest = config_identity(config, metric)
        run = named_run(store, name, "train", data.report.fingerprint, digest, config.flat(), within)
        plan = Plan(config, data.without_test(), metric, resources, on_workers)
        if earlier:
            run.log(tags={"gpan.warm_start": earlier.trained_on["run_id"]})
            inherit(model := plan.model(), data.vocabularies, earlier.model, earlier.vocabularies)
            plan = replace(plan, initial=model.state_dict())
        result = complete(run, plan, data, request.prepared or log, storage.child(run.id), progress)
    if out:
        with out.folder() as folder:
            load_recommender(result.model).save(folder)
    return replace(result, model=str(out or result.model))


@contextmanager
def placed(asked: Resources, progress: Progress) -> Iterator[tuple[Resources, bool]]:
    """The resources of a single run, and whether they are Ray Train's. Ray starts only if it is needed."""
    gpus = float(torch.cuda.is_available()) if asked.gpus is None else asked.gpus
    here = replace(asked, cpus=asked.cpus or free_cores(), gpus=gpus)
    fits_here = asked.workers == 1 and (torch.cuda.is_available() or not gpus)
    if fits_here and not in_cluster():
        if here.threads > (cores := os.cpu_count() or 1):
            raise InputError(f"Cannot place {here}: this machine has {cores} CPUs. Lower --cpus.")
        yield here, False
        return
    from gpan.ops.cluster import connect

    with connect() as cluster:
        resources = cluster.provide(asked, progress, side_by_side=False)
        on_workers = not fits_here or len(cluster.nodes) > 1 or bool(resources.gpus) != bool(gpus)
        yield resources if on_workers else here, on_workers


def complete(
    run: Run, plan: Plan, data: Dataset[Any], source: Log | Holdout, storage: Storage, progress: Progress
) -> Result:
    """Take `run` from wherever it stands to a saved and tested model."""
    if run.outcome == "finished":
        progress.say(f"{run.name} has already finished.")
        return Result(**run.read_json(RESULT))
    started = time.perf_counter()
    with working_on(run, plan.config.flat(), data.report, plan.config.flat()), ExitStack() as stack:
        run.log(tags={"gpan.resources": plan.resources})
        stream = epochs(plan, storage, partial(progress.advance, "Training"))
        for checkpoint in stack.enter_context(closing(stream)):
            run.log_epochs(checkpoint.history.epochs)
            progress.epoch(checkpoint.history.epochs[-1], plan.metric)
        history, model = checkpoint.history, plan.model()
        model.load_state_dict(checkpoint.best_weights)
        del checkpoint  # the optimiser's state is twice the model's size
        torch.set_num_threads(free_cores() if plan.on_workers else plan.resources.threads)
        done = finish(model.eval(), history.best.metrics, plan, data, source, run.id, progress)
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
