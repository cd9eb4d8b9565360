"""One tracked run: train or resume, save, and test once."""

import json
import os
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlparse
from urllib.request import url2pathname

import torch
import yaml

from gpan.core.config import RunConfig
from gpan.core.dataset import Dataset
from gpan.core.errors import InputError, TrainingError
from gpan.core.trainer import steps_per_epoch
from gpan.core.warm import inherit
from gpan.ops.evaluate import Result, baselines, measure
from gpan.ops.places import check_lasting, redacted
from gpan.ops.plan import Plan, epochs
from gpan.ops.progress import Progress
from gpan.ops.provenance import provenance
from gpan.ops.pyfunc import save_mlflow_model
from gpan.ops.references import ARTIFACT, load_recommender
from gpan.ops.request import Request, identity, only_one
from gpan.ops.resources import Resources, free_cores
from gpan.ops.storage import Storage
from gpan.ops.tracking import PARENT, Run, Store
from gpan.recommender import Recommender

IDENTITY, MODEL_RUN, RESULT = "gpan.identity", "gpan.model_run", "result.json"
START_SECONDS = 60


def train(
    request: Request, progress: Progress, within: Run | None = None, earlier: Recommender | None = None
) -> Result:
    """`within` makes it a child run, and `earlier` is a model to start from."""
    config, metric, asked = request.run_config(), request.goal(), request.resources
    name, out, storage = request.run_name(), request.out_folder(), Storage.open(request.storage)
    data = request.source(config).split(config)
    steps_per_epoch(len(data.train), config.train.batch_size, asked.workers)
    progress.data(data.report)
    with claimed(name, within) as store, placed(asked, progress) as (resources, on_workers):
        progress.say(f"Training {config.name} on {resources}.{resume_hint(name, within)}")
        run = open_run(store, name, "train", config, data, identity(config.flat(), metric), parent=within)
        plan = Plan(config, data.without_test(), metric, resources, on_workers)
        if earlier:
            run.log(tags={"gpan.warm_start": earlier.trained_on["run_id"]})
            inherit(model := plan.model(), data.vocabularies, earlier.model, earlier.vocabularies)
            plan = replace(plan, initial=model.state_dict())
        result = complete(run, plan, data, storage.child(run.id), progress)
    if out:
        load_recommender(result.model).save(out)
    return replace(result, model=str(out or result.model))


@contextmanager
def claimed(name: str, within: Run | None) -> Iterator[Store]:
    """The store, with `name` kept from other processes. A child run is covered by its parent's claim."""
    if within:
        yield within.store
        return
    with closing(Store()) as store, only_one(name):
        yield store


def resume_hint(name: str, within: Run | None) -> str:
    return "" if within else f" If it is cut short, resume with --name {name}."


@contextmanager
def placed(asked: Resources, progress: Progress) -> Iterator[tuple[Resources, bool]]:
    """The resources of a single run, and whether they are Ray Train's. Ray starts only if it is needed."""
    gpus = float(torch.cuda.is_available()) if asked.gpus is None else asked.gpus
    here = replace(asked, cpus=asked.cpus or free_cores(), gpus=gpus)
    fits_here = asked.workers == 1 and (torch.cuda.is_available() or not gpus)
    in_cluster = os.environ.get("RAY_ADDRESS") or (
        "ray" in sys.modules and sys.modules["ray"].is_initialized()
    )
    if fits_here and not in_cluster:
        if here.threads > (cores := os.cpu_count() or 1):
            raise InputError(f"Cannot place {here}: this machine has {cores} CPUs. Lower --cpus.")
        yield here, False
        return
    from gpan.ops.cluster import connect

    with connect() as cluster:
        resources = cluster.provide(asked, progress, side_by_side=False)
        on_workers = not fits_here or len(cluster.nodes) > 1 or bool(resources.gpus) != bool(gpus)
        yield resources if on_workers else here, on_workers


def open_run(
    store: Store,
    name: str,
    role: str,
    config: RunConfig,
    data: Dataset[Any],
    settings: str,
    *,
    parent: Run | None = None,
    params: Mapping[str, object] | None = None,
) -> Run:
    """The run of this name, if it has the same data and `settings`; else a new one."""
    same = {"data.fingerprint": data.report.fingerprint, IDENTITY: settings}
    if earlier := store.find(name=name, **({"parent": parent.id} if parent else {})):
        run = earlier[-1]
        for key, what in zip(same, ("other data", "other settings or another search space"), strict=True):
            if run.found.data.tags.get(key) != same[key]:
                raise InputError(f"The name {name!r} belongs to a run with {what}. Choose another --name.")
    else:
        run = store.start(name, role, {}, same | provenance() | ({PARENT: parent.id} if parent else {}))
    run.log(params=config.flat() if params is None else params)
    run.log_dataset(data.report)
    if folder := local_artifact(run, ""):
        check_lasting(folder, "The experiment's artifact folder")
    run.log_text("config.yaml", yaml.safe_dump(config.flat(), sort_keys=False))
    if not parent:  # a store that takes no files is found out now, not after the training
        try:
            store.flush(START_SECONDS)
        except (TrainingError, TimeoutError) as error:
            run.end("failed", str(error))
            raise InputError(
                f"Cannot store files in {redacted(run.found.info.artifact_uri)}. {error}"
            ) from None
    return run


def complete(run: Run, plan: Plan, data: Dataset[Any], storage: Storage, progress: Progress) -> Result:
    """Take `run` from wherever it stands to a saved and tested model."""
    if run.outcome == "finished":
        progress.say(f"{run.name} has already finished.")
        return Result(**run.read_json(RESULT))
    started = time.perf_counter()
    run.reopen()
    with run.running(), ExitStack() as stack:
        run.log(tags={"gpan.resources": plan.resources})
        stream = epochs(plan, storage, partial(progress.advance, "Training"))
        for checkpoint in stack.enter_context(closing(stream)):
            run.log_epochs(checkpoint.history.epochs)
            progress.epoch(checkpoint.history.epochs[-1], plan.metric)
        history, model = checkpoint.history, plan.model()
        model.load_state_dict(checkpoint.best_weights)
        del checkpoint  # the optimiser's state is twice the model's size
        trained_on = {"source": redacted(data.report.source), "fingerprint": data.report.fingerprint}
        recommender = Recommender(model, data.vocabularies, trained_on | {"run_id": run.id})
        location = _log_model(run, recommender)

        torch.set_num_threads(free_cores() if plan.on_workers else plan.resources.threads)
        tested, rivals = measure(recommender.model, data), baselines(model.task, data)
        result = Result(
            run.id,
            plan.config.flat(),
            history.best.metrics | tested,
            rivals,
            time.perf_counter() - started,
            location,
            run.name,
            history.examples_per_second,
        )
        run.log(tested | {"best_epoch": history.best.number} | flat_baselines(result))
        run.log_text(RESULT, json.dumps(asdict(result), indent=2))
    storage.clear()
    return result


def flat_baselines(result: Result) -> dict[str, float]:
    return {
        f"baseline/{name}/{k}": v for name, metrics in result.baselines.items() for k, v in metrics.items()
    }


def local_artifact(run: Run, name: str) -> Path | None:
    """An artifact's path, if the store keeps it on this machine's disk."""
    uri = urlparse(run.found.info.artifact_uri)
    return Path(url2pathname(uri.path), name) if uri.scheme in ("file", "") else None


def _log_model(run: Run, recommender: Recommender) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        save_mlflow_model(recommender, folder := Path(scratch, ARTIFACT))
        run.log_folder(folder, ARTIFACT)
    run.log(tags={MODEL_RUN: run.id})
    return str(local_artifact(run, ARTIFACT) or run.id)
