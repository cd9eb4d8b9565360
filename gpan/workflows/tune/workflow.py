"""A search from start to end: trials, their combination, the winner's refit, and the verdict."""

import json
import math
import time
from collections.abc import Mapping
from contextlib import closing
from dataclasses import asdict, replace
from functools import partial

from gpan.catalog.models import configure, model_class
from gpan.core.config import Value
from gpan.core.errors import TrainingError
from gpan.core.model import Model
from gpan.distributed.checkpoint_store import CheckpointStore
from gpan.distributed.cluster import connect
from gpan.distributed.trials import run_trials
from gpan.tracking.store import Run
from gpan.training.progress import Progress
from gpan.training.trainer import steps_per_epoch
from gpan.workflows.baselines import evaluate_baselines
from gpan.workflows.outputs import Output
from gpan.workflows.request import Request
from gpan.workflows.result import Result
from gpan.workflows.runs import (
    active_run,
    config_identity,
    resume_hint,
    resume_or_create_run,
    run_lock,
    with_original_defaults,
)
from gpan.workflows.train import allocate_resources
from gpan.workflows.tune.combination import combine, has_ranker
from gpan.workflows.tune.datasets import search_datasets
from gpan.workflows.tune.final_runs import FinalRuns
from gpan.workflows.tune.kinds import SPACE, as_json, first_kind, other_kinds
from gpan.workflows.tune.options import DEFAULT_NETWORKS, MAX_TRIALS, SearchOptions
from gpan.workflows.tune.publish import publish
from gpan.workflows.tune.refit import refit, refit_start
from gpan.workflows.tune.trial_records import TrialRecords
from gpan.workflows.tune.trial_runs import Budget, TrialRuns
from gpan.workflows.tune.trials import FAILED, Kind, Trials
from gpan.workflows.tune.verdict import decide

DEFAULT_TRIALS, DEFAULT_TRAININGS = 24, 3.5
"""By default no trial starts once the others cost so many trainings. All that follows costs as much again."""


def tune(
    request: Request, search: SearchOptions, progress: Progress, parent_run: Run | None = None
) -> Result:
    """Run `gpan tune`, or resume the search of the same name. `parent_run` makes it a child run."""
    started, request = time.monotonic(), with_original_defaults(request)
    metric, requested = request.objective(), request.resources
    own = first_kind(request, search, progress, parent_run)
    config, budget = own.base, _budget(search, own, started)
    name, out, storage = request.run_name(), Output.of(request.out), CheckpointStore.open(request.storage)
    source = request.source(config)
    data = source.split(config)
    others = other_kinds(request, config, source.log) if search.any_model and not search.space else []
    may_be_combined = budget.networks > 1 and has_ranker(config, data)
    trials = Trials([own, *others], metric, request.task.objectives[metric], may_be_combined)
    steps_per_epoch(len(data.train), config.train, requested.workers)
    datasets = search_datasets(request, config, own.space, data)
    progress.data(data.report)
    space = as_json(own.space)
    digest = config_identity(config, metric, space, *(kind.base.name for kind in others))
    params = {key: value for key, value in config.flat().items() if key not in space} | {"metric": metric}
    default = configure(config.qualified_name, preset=request.preset).flat()
    suggestions = [_usable(settings) for settings in (default, *search.suggestions)]
    memory = max(model_class(k.base.qualified_name).training_memory(k.base, data) for k in trials.kinds)

    with run_lock(name, parent_run) as store, connect() as cluster:
        resources = cluster.resolve_resources(requested, progress, concurrent_runs=True)
        at_a_time = search.parallel or budget.at_a_time(cluster.runs_that_fit(resources, memory))
        parent = resume_or_create_run(
            store, name, "search", data.report.fingerprint, digest, params, parent_run
        )
        storage = storage.child(parent.id)
        with active_run(parent, config.flat(), data.report, params):
            parent.log(tags={"gpan.resources": resources, SPACE: json.dumps(space)})
            progress.message(
                f"Searching {', '.join(trials.searched)}: {at_a_time} at a time, a trial on {resources}."
                + resume_hint(name, parent_run)
            )
            with closing(TrialRecords(parent, trials, data.report)) as records:
                trial_runs = TrialRuns(
                    records, trials, list(datasets), suggestions, budget, storage, progress
                )
                if trial_runs.has_work():
                    run_trials(
                        trial_runs,
                        list(datasets.values()),
                        max_concurrent=at_a_time,
                        metric=metric,
                        checkpoints=storage,
                        cluster=cluster,
                        resources=resources,
                    )
            _require_a_finished_trial(trials)

            best = trials.contenders()[0].config
            best_source = source if best.data == config.data else request.source(best)
            with allocate_resources(replace(requested, gpus=resources.gpus), progress) as place:
                runs = FinalRuns(parent, metric, *place, storage, progress)
                winner = combine(trials, budget.networks, datasets[best.data], runs)
                result, saved = refit(trials, winner, best_source, runs)
                verdict = decide(trials, winner, saved, partial(refit_start, trials, source, runs))

            on_validation = evaluate_baselines(request.task, datasets[best.data])
            result = replace(
                result,
                run_id=parent.id,
                name=name,
                config=winner.config(trials).flat(),
                metrics=winner.metrics | result.metrics,
                baselines={key: on_validation[key] | tested for key, tested in result.baselines.items()},
                seconds=time.monotonic() - started,
                trials=[trials.row(t) | {"run_id": records.run_id(t)} for t in trials.ranked()],
                members=list(winner.members),
                verdict=asdict(verdict),
            )
            result = publish(parent, trials, winner, verdict, result, data.report, str(resources), out)
        storage.clear()
    return result


def _budget(search: SearchOptions, kind: Kind, started: float) -> Budget:
    """By default, a small space is tried whole, and a model that only counts is too cheap to ration."""
    deadline, networks = started + search.seconds(), search.networks or DEFAULT_NETWORKS
    if search.trials or search.time_budget is not None:
        return Budget(
            search.trials or int(min(kind.distinct_configs, MAX_TRIALS)), deadline, math.inf, networks
        )
    only_counts = model_class(kind.base.qualified_name).forward is Model.forward
    trainings = math.inf if only_counts or kind.distinct_configs <= DEFAULT_TRIALS else DEFAULT_TRAININGS
    return Budget(int(min(kind.distinct_configs, DEFAULT_TRIALS)), deadline, trainings, networks)


def _usable(settings: Mapping[str, Value]) -> dict[str, Value]:
    """A suggestion without its `data.*` keys, for whose values there may be no dataset."""
    return {key: value for key, value in settings.items() if not key.startswith("data.")}


def _require_a_finished_trial(trials: Trials) -> None:
    if not trials.contenders():
        failed = [trial for trial in trials.all if trial.outcome == FAILED]
        count = (
            f"All {len(failed)}" if len(failed) == len(trials.all) else f"None finished, and {len(failed)}"
        )
        raise TrainingError(f"{count} trials failed. Trial {failed[0].number}: {failed[0].error}")
