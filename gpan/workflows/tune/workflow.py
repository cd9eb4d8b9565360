"""A search from start to end: trials on validation, then the winner refitted, tested once and saved."""

import json
import time
from collections.abc import Mapping
from contextlib import closing
from dataclasses import asdict, replace

from optuna.distributions import distribution_to_json, json_to_distribution

from gpan.catalog.models import configure, model_class
from gpan.core.config import Value
from gpan.core.errors import InputError, TrainingError
from gpan.core.model import Model
from gpan.core.progress import Progress
from gpan.core.trainer import steps_per_epoch
from gpan.distributed.checkpoint_store import CheckpointStore
from gpan.distributed.cluster import connect
from gpan.distributed.plan import TrainingPlan
from gpan.distributed.resources import Resources
from gpan.distributed.trials import run_trials
from gpan.tracking.store import Run, TrackingStore
from gpan.workflows.baselines import evaluate_baselines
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
    runs_named,
    with_original_defaults,
)
from gpan.workflows.train import allocate_resources, run_training
from gpan.workflows.tune.datasets import data_choices, search_datasets
from gpan.workflows.tune.noise import Noise
from gpan.workflows.tune.options import SearchOptions
from gpan.workflows.tune.publish import publish
from gpan.workflows.tune.screening import screening_share
from gpan.workflows.tune.space import Space, read_space
from gpan.workflows.tune.trial_records import TrialRecords
from gpan.workflows.tune.trial_runs import Budget, TrialRuns
from gpan.workflows.tune.trials import FAILED, FINISHED, Trial, Trials
from gpan.workflows.tune.verdict import decide

SPACE, SAMPLED = "gpan.space", "data.sample_validation"


def tune(
    request: Request, search: SearchOptions, progress: Progress, parent_run: Run | None = None
) -> Result:
    """Run `gpan tune`, or resume the search of the same name. `parent_run` makes it a child run."""
    started, request = time.monotonic(), with_original_defaults(request)
    deadline, requested = started + search.seconds(), request.resources
    trials = _new_search(request, search, progress, parent_run)
    name, out, storage = request.run_name(), Output.of(request.out), CheckpointStore.open(request.storage)
    source = request.source(config := trials.base)
    data = source.split(config)
    steps_per_epoch(len(data.train), config.train, requested.workers)
    datasets = search_datasets(request, config, trials.space, data)
    progress.data(data.report)
    with run_lock(name, parent_run) as store, connect() as cluster:
        resources = cluster.resolve_resources(requested, progress, concurrent_runs=True)
        space = {key: json.loads(distribution_to_json(values)) for key, values in trials.space.items()}
        fixed = {key: value for key, value in config.flat().items() if key not in space}
        digest, params = config_identity(config, trials.metric, space), fixed | {"metric": trials.metric}
        parent = resume_or_create_run(
            store, name, "search", data.report.fingerprint, digest, params, parent_run
        )
        with active_run(parent, config.flat(), data.report, params):
            parent.log(tags={"gpan.resources": resources, SPACE: json.dumps(space)})
            trials.has_verdict = has_verdict = format_of(parent) > 2
            trials.prunes = format_of(parent) > 3
            budget = Budget(search.count(trials.distinct_configs, has_verdict=has_verdict), deadline)
            memory = model_class(config.qualified_name).training_memory(config, data)
            room = cluster.runs_that_fit(resources, memory)
            max_concurrent, storage = search.parallel or budget.at_a_time(room), storage.child(parent.id)
            trials.repeats_start = (
                has_verdict and model_class(config.qualified_name).forward is not Model.forward
            )
            trials.share = screening_share(len(data.train)) if trials.repeats_start else 1.0
            defaults = [configure(config.qualified_name, preset=request.preset).flat()] * has_verdict
            suggestions = [_usable(settings) for settings in (*defaults, *search.suggestions)]
            trials.default = trials.with_start(suggestions[0]) if has_verdict else None
            progress.message(
                f"Searching {', '.join(space)}: {max_concurrent} at a time, a trial on {resources}."
                + resume_hint(name, parent_run)
            )
            with closing(records := TrialRecords(parent, trials, data.report)):
                runs = TrialRuns(records, trials, datasets, suggestions, budget, storage, progress)
                if runs.has_work():
                    run_trials(
                        runs,
                        list(datasets.values()),
                        max_concurrent=max_concurrent,
                        metric=trials.metric,
                        checkpoints=storage,
                        cluster=cluster,
                        resources=resources,
                    )
            _require_a_finished_trial(trials)
            noise = Noise(trials) if has_verdict else None
            verdict = decide(trials, noise) if noise else None
            winner = next(t for t in trials.ranked() if not verdict or t.number == verdict.trial)
            found = config.override(winner.params)
            source = source if found.data == config.data else request.source(found)
            refit = _refit(
                parent, trials, winner, source, replace(requested, gpus=resources.gpus), storage, progress
            )
            val_baselines = evaluate_baselines(request.task, datasets[found.data])
            assert winner.history
            result = replace(
                refit,
                run_id=parent.id,
                name=name,
                config=found.flat(),
                metrics=winner.history.best.metrics | refit.metrics,
                baselines={
                    baseline: val_baselines[baseline] | test_metrics
                    for baseline, test_metrics in refit.baselines.items()
                },
                seconds=time.monotonic() - started,
                trials=[trials.row(t) | {"run_id": records.run_id(t)} for t in trials.ranked()],
                verdict=asdict(verdict) if verdict else None,
            )
            result = publish(parent, trials, noise, winner, result, data.report, str(resources), out)
        storage.clear()
    return result


def _new_search(
    request: Request, search: SearchOptions, progress: Progress, parent_run: Run | None
) -> Trials:
    """A search with no trials yet, over the keys of the space that --set has not fixed."""
    config = request.run_config()
    if not config.data.validation:
        raise InputError("A search compares trials on validation, so data.validation must be above 0.")
    space = (not search.space and _stored_space(request, parent_run)) or read_space(search.space, config)
    if pinned := [key for key in space if key in request.overrides]:
        if len(pinned) == len(space):
            raise InputError("--set fixes every key of the search space. Use `gpan train`, or free a key.")
        progress.message(f"Fixed by --set, and so not searched: {', '.join(pinned)}.")
    space, metric = {k: v for k, v in space.items() if k not in pinned}, request.objective()
    if data_choices(space) and SAMPLED in config.flat():  # the sample's size follows the training part's
        config = config.override({SAMPLED: False})
    return Trials(config, space, metric, request.task.objectives[metric])


def _stored_space(request: Request, parent_run: Run | None) -> Space | None:
    """The space of the search that is being resumed, since the default may have changed since it began."""
    if request.name is None:
        return None
    with closing(TrackingStore()) as store:
        runs = runs_named(store, request.run_name(), parent_run)
    if not runs or runs[-1].snapshot.data.params.get("model") != request.run_config().name:
        return None
    stored = json.loads(runs[-1].snapshot.data.tags.get(SPACE, "{}"))
    return {key: json_to_distribution(json.dumps(values)) for key, values in stored.items()}


def _usable(settings: Mapping[str, Value]) -> dict[str, Value]:
    """A suggestion without its `data.*` keys, for whose values there may be no dataset."""
    return {key: value for key, value in settings.items() if not key.startswith("data.")}


def _require_a_finished_trial(trials: Trials) -> None:
    if trials.ranked()[0].outcome != FINISHED:
        failed = [trial for trial in trials.all if trial.outcome == FAILED]
        count = (
            f"All {len(failed)}" if len(failed) == len(trials.all) else f"None finished, and {len(failed)}"
        )
        raise TrainingError(f"{count} trials failed. Trial {failed[0].number}: {failed[0].error}")


def _refit(
    parent: Run,
    trials: Trials,
    winner: Trial,
    source: DataSource,
    requested: Resources,
    storage: CheckpointStore,
    progress: Progress,
) -> Result:
    """Train the winner on training and validation together."""
    assert winner.history
    best = winner.history.best
    winner_class = model_class(trials.base.qualified_name)
    from_validation, tolerance = winner_class.task.refit_overrides(best.metrics), winner_class.task.margin / 2
    epochs = trials.epochs_to_refit(winner, tolerance) if trials.has_verdict else best.number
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
        return run_training(run, plan, data, source, storage.child(name), progress)
