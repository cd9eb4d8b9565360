"""Chooses what a search ships: its best trial, and further trials' networks under the same ranker."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from gpan.catalog.models import model_class, with_members
from gpan.core.config import RunConfig
from gpan.core.dataset import Dataset, Queries
from gpan.core.metrics import Metrics, metric_label
from gpan.core.model import Model
from gpan.ranking.model import RankedModel
from gpan.tracking.store import Run
from gpan.training.trainer import build_model
from gpan.workflows.tune.final_runs import FinalRuns
from gpan.workflows.tune.trials import Trial, Trials

MAX_QUERY_TIME = 2.0
"""Of a combination, where its first trial alone takes 1."""
TIMED_QUERIES, LIST_LENGTH = 40, 20
QUERY_TIME = "query_time"


@dataclass(frozen=True)
class Winner:
    """The trials whose networks are shipped, and their validation metrics under one ranker."""

    trials: Sequence[Trial]
    metrics: Metrics
    members: Sequence[dict[str, Any]] = ()
    """A row for each network that was tried under that ranker, with what it added."""

    @classmethod
    def of(cls, trial: Trial) -> "Winner":
        assert trial.history
        return cls([trial], trial.history.best.metrics)

    @property
    def label(self) -> str:
        return "+".join(str(trial.number) for trial in self.trials)

    def config(self, trials: Trials) -> RunConfig:
        return _combined(trials, self.trials)

    def refit_config(self, trials: Trials) -> RunConfig:
        """For training and validation together, with all that validation chose."""
        chosen = trials.task.refit_overrides(self.metrics)
        epochs = trials.epochs_to_refit(self.trials[0])
        return self.config(trials).override({**chosen, "train.epochs": epochs, "data.validation": 0})


def shortlist(trials: Trials, networks: int) -> list[Trial]:
    """The best trial and up to `networks` to try beside it; or none, if nothing is to be combined.

    The best of each other kind come first, since a network that errs differently adds the most.
    """
    ranked = trials.contenders()
    if (
        networks == 1
        or not ranked
        or not issubclass(model_class(ranked[0].config.qualified_name), RankedModel)
    ):
        return []
    best_of_kinds = {trial.kind.base.name: trial for trial in reversed(ranked)}.values()
    data = ranked[0].config.data
    ordered = sorted(ranked, key=lambda trial: trial not in best_of_kinds)
    return [trial for trial in ordered if trial.config.data == data][: 1 + networks]


def combine(trials: Trials, networks: int, data: Dataset[Any], runs: FinalRuns) -> Winner:
    """Add networks to the best trial's, while each is worth its cost and a query stays quick."""
    best = trials.contenders()[0]
    candidates = [trial for trial in shortlist(trials, networks) if has_ranker(trial.config, data)]
    winner, metric = Winner.of(best), trials.metric
    if len(candidates) < 2 or candidates[0] is not best:
        return winner

    def merit(own: Winner) -> float:
        return trials.merit(own.metrics[metric], sum(trial.cost for trial in own.trials))

    def row(trial: Trial, value: float, query_time: float, *, kept: bool) -> dict[str, Any]:
        gain = trials.sign * (value - winner.metrics[metric])
        about = {"trial": trial.number, "model": trial.kind.base.name}
        return about | {metric: value, "gain": gain, QUERY_TIME: query_time, "kept": kept}

    rows = [row(best, winner.metrics[metric], 1.0, kept=True)]
    winner_time, added_time = 1.0, 0.0
    for trial in candidates[1:]:
        # Each network adds about as much time as the last.
        if len(winner.trials) == networks or winner_time + added_time > MAX_QUERY_TIME:
            break
        chosen = [*winner.trials, trial]
        label = "+".join(str(own.number) for own in chosen)
        measure = partial(_measure, trials, chosen, winner.metrics[metric], data, runs)
        metrics, query_time = runs.once("combination", label, _combined(trials, chosen), data, measure)
        larger = Winner(chosen, metrics)
        kept = merit(larger) > merit(winner) and query_time <= MAX_QUERY_TIME
        rows.append(row(trial, metrics[metric], query_time, kept=kept))
        runs.progress.message(
            f"Trials {label} {'kept' if kept else 'dropped'}: {metric_label(metric)} {metrics[metric]:.4f}, "
            f"and a query takes {query_time:.1f} times as long."
        )
        if kept:
            winner, winner_time, added_time = larger, query_time, query_time - winner_time
    return Winner(winner.trials, winner.metrics, rows)


def has_ranker(config: RunConfig, data: Dataset[Any]) -> bool:
    """Whether other networks could join this one."""
    own_class = model_class(config.qualified_name)
    return issubclass(own_class, RankedModel) and bool(
        getattr(config.model, own_class.switch) or data.features
    )


def _combined(trials: Trials, chosen: Sequence[Trial]) -> RunConfig:
    """A member trains without validation, so it gets the epochs that its trial found."""
    first, *others = chosen
    members = [trial.config.override({"train.epochs": trials.epochs_to_refit(trial)}) for trial in others]
    return with_members(first.kind.base.override(first.params | {"seed": first.seed}), members)


def _new_model(config: RunConfig, data: Dataset[Any]) -> Model[Any]:
    model = build_model(model_class(config.qualified_name), config, data.sizes)
    model.use_features(data.features)
    model.is_trial = True
    return model.eval()


def _measure(
    trials: Trials, chosen: Sequence[Trial], before: float, data: Dataset[Any], runs: FinalRuns, run: Run
) -> tuple[Metrics, float]:
    """Fit one ranker to the networks as the trials left them. Returns its metrics and a query's time."""
    states = [runs.weights(trial.name, trial.config, data) for trial in chosen]
    single, model = _new_model(chosen[0].config, data), _new_model(_combined(trials, chosen), data)
    assert isinstance(model, RankedModel) and data.val
    single.load_state_dict(states[0])
    model.take_networks(states)
    context = runs.plan(model.config, data).local_context
    with torch.no_grad():
        model.to(context.device).fit_ranker(data.train.to(context.device))
        found = model.task.validate(model, data.val.to(context.device), context)
        query_time = _relative_query_time(model.cpu(), single, data)
    metrics = {f"val/{name}": value for name, value in found.items()}
    run.log(metrics | {"gain": trials.sign * (metrics[trials.metric] - before), QUERY_TIME: query_time})
    return metrics, query_time


def _relative_query_time(model: Model[Any], single: Model[Any], data: Dataset[Any]) -> float:
    """The median ratio of their CPU times, taken in turns, so that a busy machine slows both alike."""
    scorers, task = (model.scorer(), single.scorer()), model.task

    def seconds(side: int, query: Queries) -> float:
        started = time.thread_time()
        for scores in scorers[side](query):
            scores.best(LIST_LENGTH)
        return max(time.thread_time() - started, 1e-9)

    queries = [
        task.encode_queries(model, data.vocabularies, [query], in_full=False).queries
        for query in task.example_queries(data.vocabularies, TIMED_QUERIES)
    ]
    return statistics.median(seconds(0, query) / seconds(1, query) for query in queries)
