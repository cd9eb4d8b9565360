"""A search from start to end: trials on validation, then the winner refitted, tested once and saved."""

import json
import shutil
import tempfile
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pandas as pd
import yaml
from optuna.distributions import distribution_to_json

from gpan.catalog.models import model_class
from gpan.core.config import RunConfig
from gpan.core.errors import InputError, TrainingError
from gpan.core.files import atomic_write, home
from gpan.core.progress import Progress
from gpan.core.trainer import steps_per_epoch
from gpan.distributed.checkpoint_store import CheckpointStore
from gpan.distributed.cluster import connect
from gpan.distributed.plan import TrainingPlan
from gpan.distributed.resources import Resources
from gpan.distributed.trials import run_trials
from gpan.serving.loading import load_recommender
from gpan.tracking.models import MODEL, local_artifact
from gpan.tracking.store import Run
from gpan.workflows.baselines import evaluate_baselines, flatten_baseline_metrics
from gpan.workflows.data_source import DataSource
from gpan.workflows.outputs import Output
from gpan.workflows.request import Request
from gpan.workflows.result import Result
from gpan.workflows.runs import (
    active_run,
    config_identity,
    format_of,
    resume_hint,
    resume_or_create_run,
    run_lock,
    with_original_defaults,
)
from gpan.workflows.train import allocate_resources, run_training
from gpan.workflows.tune.options import SearchOptions
from gpan.workflows.tune.plots import save_plots
from gpan.workflows.tune.space import read_space
from gpan.workflows.tune.trial_runs import TrialRuns
from gpan.workflows.tune.trials import Trial, Trials

WINNER = "winner.yaml"


def tune(
    request: Request, search: SearchOptions, progress: Progress, parent_run: Run | None = None
) -> Result:
    """Run `gpan tune`, or resume the search of the same name. `parent_run` makes it a child run."""
    started, request = time.monotonic(), with_original_defaults(request)
    config, requested, deadline = request.run_config(), request.resources, started + search.seconds()
    trials = _new_search(request, search, config, progress)
    name, out, storage = request.run_name(), Output.of(request.out), CheckpointStore.open(request.storage)
    source = request.source(config)
    data = source.split(config)
    steps_per_epoch(len(data.train), config.train, requested.workers)
    progress.data(data.report)
    with run_lock(name, parent_run) as store, connect() as cluster:
        resources = cluster.resolve_resources(requested, progress, concurrent_runs=True)
        max_concurrent = search.parallel or cluster.workers_that_fit(resources) // resources.workers
        space = {key: json.loads(distribution_to_json(values)) for key, values in trials.space.items()}
        fixed = {key: value for key, value in config.flat().items() if key not in space}
        digest, params = config_identity(config, trials.metric, space), fixed | {"metric": trials.metric}
        parent = resume_or_create_run(
            store, name, "search", data.report.fingerprint, digest, params, parent_run
        )
        with active_run(parent, config.flat(), data.report, params):
            parent.log(tags={"gpan.resources": resources, "gpan.space": json.dumps(space)})
            runs = TrialRuns(
                parent, trials, data.report, storage.child(parent.id), search.count, deadline, progress
            )
            progress.message(
                f"Searching {', '.join(space)}: {max_concurrent} at a time, a trial on {resources}."
                + resume_hint(name, parent_run)
            )
            with closing(runs.children):
                run_trials(
                    runs,
                    [data.without_test()],
                    max_trials=runs.remaining(),
                    max_concurrent=max_concurrent,
                    metric=trials.metric,
                    checkpoints=runs.storage,
                    cluster=cluster,
                    resources=resources,
                )
            winner = trials.ranked()[0]
            if winner.outcome != "finished" or not winner.history:
                raise TrainingError(
                    f"All {len(trials.all)} trials failed. Trial {winner.number}: {winner.error}"
                )
            refit = _refit(runs, winner, source, replace(requested, gpus=resources.gpus), progress)
            val_baselines = evaluate_baselines(request.task, data.without_test())
            result = replace(
                refit,
                run_id=parent.id,
                name=name,
                config=config.override(winner.params).flat(),
                metrics=winner.history.best.metrics | refit.metrics,
                baselines={
                    baseline: val_baselines[baseline] | test_metrics
                    for baseline, test_metrics in refit.baselines.items()
                },
                seconds=time.monotonic() - started,
                trials=[trials.row(t) | {"run_id": runs.run_id(t)} for t in trials.ranked()],
                winner=str(local_artifact(parent, WINNER) or home() / "winners" / f"{parent.id}.yaml"),
            )
            _log_summary(runs, winner, result)
        runs.storage.clear()
    if out:
        with out.folder() as folder:
            load_recommender(result.model).save(folder)
            (folder / WINNER).write_text(yaml.safe_dump(result.config, sort_keys=False))
        return replace(result, model=str(out), winner=f"{out}/{WINNER}")
    return result


def _new_search(request: Request, search: SearchOptions, config: RunConfig, progress: Progress) -> Trials:
    """A search with no trials yet, over the keys of the space that --set has not fixed."""
    if not config.data.validation:
        raise InputError("A search compares trials on validation, so data.validation must be above 0.")
    space = read_space(search.space, config)
    if pinned := [key for key in space if key in request.overrides]:
        if len(pinned) == len(space):
            raise InputError("--set fixes every key of the search space. Use `gpan train`, or free a key.")
        progress.message(f"Fixed by --set, and so not searched: {', '.join(pinned)}.")
    metric = request.objective()
    return Trials(
        config, {k: v for k, v in space.items() if k not in pinned}, metric, request.task.objectives[metric]
    )


def _refit(
    runs: TrialRuns, winner: Trial, source: DataSource, requested: Resources, progress: Progress
) -> Result:
    """Train the winner on training and validation together."""
    assert winner.history
    best, trials, parent = winner.history.best, runs.trials, runs.parent
    winner_class = model_class(trials.base.qualified_name)
    from_validation, tolerance = winner_class.task.refit_overrides(best.metrics), winner_class.task.margin / 2
    epochs = trials.epochs_to_refit(winner, tolerance) if format_of(parent) > 2 else best.number
    config = trials.base.override(
        {**winner.params, **from_validation, "train.epochs": epochs, "data.validation": 0}
    )
    data = source.split(config)
    with allocate_resources(requested, progress) as (resources, on_workers):
        progress.message(f"Refitting trial {winner.number} on training and validation, on {resources}.")
        name, digest = f"refit-{winner.number}", config_identity(config)
        run = resume_or_create_run(
            parent.store, name, "refit", data.report.fingerprint, digest, config.flat(), parent
        )
        plan = TrainingPlan(winner_class, config, data.without_test(), trials.metric, resources, on_workers)
        return run_training(run, plan, data, source, runs.storage.child(name), progress)


def _log_summary(runs: TrialRuns, winner: Trial, result: Result) -> None:
    """Log the winner's metrics and config, the leaderboard and the plots to the search's run."""
    tags = {f"winner.{key}": value for key, value in {"trial": winner.number, **winner.params}.items()}
    runs.parent.log(
        result.metrics | flatten_baseline_metrics(result.baselines), tags=tags | {MODEL: result.model_uri}
    )
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / WINNER).write_text(yaml.safe_dump(result.config, sort_keys=False))
        pd.DataFrame(result.trials).to_csv(folder / "trials.csv", index=False)
        save_plots(runs.trials, folder)
        runs.parent.log_folder(folder)
        if not local_artifact(runs.parent, WINNER):
            with atomic_write(Path(str(result.winner))) as copy:
                shutil.copy(folder / WINNER, copy)
