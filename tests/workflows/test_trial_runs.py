"""The order in which a search runs things, with made-up results and a made-up clock in place of Ray."""

from contextlib import closing
from itertools import count

import numpy as np
import pytest
from optuna.distributions import CategoricalDistribution

from gpan.catalog.data import load
from gpan.catalog.models import configure, model_class
from gpan.core.checkpoint import Epoch, History
from gpan.core.intervals import PerExampleMetric
from gpan.core.progress import Progress
from gpan.core.task import Evaluation
from gpan.core.trainer import build_model, fit
from gpan.distributed.checkpoint_store import CheckpointStore
from gpan.distributed.trial_actor import EpochReport, TrialSpec, sampled
from gpan.tracking.store import TrackingStore
from gpan.workflows.runs import new_run
from gpan.workflows.tune import trial_runs
from gpan.workflows.tune.trial_records import TrialRecords
from gpan.workflows.tune.trial_runs import Budget, TrialRuns
from gpan.workflows.tune.trials import Trials
from tests.logs import day
from tests.topn.toys import purchases, reviews
from tests.toys import SMALL, with_random_features

METRIC = "val/mrr_at_20"


def run_search(monkeypatch, space, budget):
    """The names of what runs, one at a time. A full training takes 100 s, and a screening 25."""
    base, clock, names, better = configure("gpan", {"train.epochs": 2}), [1.0], [], count()
    monkeypatch.setattr(trial_runs, "time", type("Clock", (), {"monotonic": staticmethod(lambda: clock[0])}))
    data = load(day(0), base).split(base)
    trials = Trials(base, space, METRIC, 1, share=0.25, repeats_start=True)
    with closing(TrackingStore()) as store, (parent := new_run(store, "by-hand", "search", {})).running():
        records = TrialRecords(parent, trials, data.report)
        runs = TrialRuns(
            records, trials, {base.data: data}, [], budget, CheckpointStore.open(None), Progress()
        )
        while spec := runs.next_trial():
            seconds, value = 25 if spec.screen else 50, 0.5 + next(better) / 100
            epoch = Epoch(1, {METRIC: value}, 1, seconds)
            names.append(spec.name)
            clock[0] += seconds
            if not spec.screen:
                if not runs.on_epoch(spec, EpochReport(History((epoch,), epoch, finished=False))):
                    continue
                clock[0] += seconds
            scores = {"mrr_at_20": PerExampleMetric(np.full(30, value), np.arange(30), 0)}
            evaluation = Evaluation({"mrr_at_20": value}, scores) if spec.evaluate_on else None
            runs.on_epoch(spec, EpochReport(History((epoch,), epoch, finished=True), evaluation))
    return names, trials


def test_a_short_time_budget_still_screens_some_configs_and_finishes_the_best(monkeypatch):
    space = {"train.l2": CategoricalDistribution([0.1, 0.2, 0.3, 0.4, 0.5])}
    names, trials = run_search(monkeypatch, space, Budget(99, deadline=250))
    screened = [f"trial-{number}-screen" for number in (1, 2)]
    assert names == ["trial-0", *(f"start-seed-{n}" for n in range(3)), *screened, "trial-2"]
    assert trials.all[2].outcome == "finished"


def test_trials_run_in_several_waves_however_many_cores_there_are():
    assert [Budget(24, np.inf).at_a_time(room) for room in (1, 6, 64)] == [1, 6, 8]
    assert Budget(3, np.inf).at_a_time(64) == 4


@pytest.mark.parametrize("name", ["gpan", "topn/gat", "topn/gpan", "gat"])
def test_screening_fits_no_item_features(name):
    config = configure(name, {"train.epochs": 1}).override(model_class(name).trial_overrides)
    log = {"gpan": day(0), "gat": reviews()}.get(name, purchases())
    data = with_random_features(load(log, config).split(config).without_test())
    assert TrialSpec("full", model_class(name), config).data(data) is data
    plain = TrialSpec("screened", model_class(name), config, screen=1.0).data(data)
    (only,) = fit(model := build_model(model_class(name), config, plain.sizes), plain, screen=1.0)
    assert model.catalogue_size == data.sizes["items"]
    assert only.history.best.metrics[model.task.metric] > 0


def test_configs_that_are_invalid_as_a_whole_fail_without_running(monkeypatch):
    names, trials = run_search(
        monkeypatch, {"model.heads": CategoricalDistribution([5, 7])}, Budget(3, np.inf)
    )
    assert len(names) == 4
    assert ["must be a multiple" in trial.error for trial in trials.all] == [False, True, True]


def test_a_sample_of_weighted_validation_keeps_each_examples_weight():
    config = configure("gpan", SMALL | {"train.epochs": 1, "data.event_weights": "view=1,buy=5"})
    log = day(0).assign(event_type=lambda table: np.where(table.index % 3, "view", "buy"))
    data = load(log, config).split(config).without_test()
    half = sampled(data, len(data.val) // 2)
    chosen = np.arange(len(half.val)) * len(data.val) // len(half.val)
    assert half.val.weight.tolist() == data.val.weight[chosen].tolist()
    (only,) = fit(build_model(model_class("gpan"), config, data.sizes), half, screen=0.5)
    assert only.history.best.examples == pytest.approx(len(data.train) / 2, rel=0.2)
