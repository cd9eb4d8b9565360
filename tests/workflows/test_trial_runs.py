"""What a search runs, with made-up results and a made-up clock in place of Ray."""

from contextlib import closing

from optuna.distributions import CategoricalDistribution

from gpan.catalog.data import load
from gpan.catalog.models import configure
from gpan.distributed.checkpoint_store import CheckpointStore
from gpan.distributed.trials import EpochReport
from gpan.tracking.store import TrackingStore
from gpan.training.checkpoint import Epoch, History
from gpan.training.progress import Progress
from gpan.workflows.runs import new_run
from gpan.workflows.tune import trial_runs
from gpan.workflows.tune.trial_records import TrialRecords
from gpan.workflows.tune.trial_runs import Budget, TrialRuns
from gpan.workflows.tune.trials import Kind, Trials
from gpan.workflows.tune.workflow import DEFAULT_TRAININGS
from tests.logs import day
from tests.workflows.test_trials import METRIC, default_kind, finish


def run_search(monkeypatch, trials, budget):
    """The numbers of what runs, one at a time. An epoch takes 25 s, and all trials are as good."""
    base, clock, numbers = trials.kinds[0].base, [0.0], []
    monkeypatch.setattr(trial_runs, "time", type("Clock", (), {"monotonic": staticmethod(lambda: clock[0])}))
    report = load(day(0), base).split(base).report
    with closing(TrackingStore()) as store, (parent := new_run(store, "by-hand", "search", {})).running():
        records = TrialRecords(parent, trials, report)
        runs = TrialRuns(records, trials, [base.data], [], budget, CheckpointStore.open(None), Progress())
        while spec := runs.next_trial():
            numbers.append(int(spec.name.removeprefix("trial-")))
            epochs, goes_on = (), True
            while goes_on:
                clock[0] += 25
                epochs += (Epoch(len(epochs) + 1, {METRIC: 0.5}, 1, 25),)
                history = History(epochs, epochs[-1], len(epochs) == spec.config.train.epochs)
                goes_on = runs.on_epoch(spec, EpochReport(history))
    return numbers


def test_a_time_budget_stops_all_but_the_first_trial(monkeypatch):
    for deadline, outcomes in ((1, ["finished"]), (130, ["finished", "pruned"])):
        trials = Trials([default_kind("gpan")], METRIC, 1)
        run_search(monkeypatch, trials, Budget(99, deadline))
        assert [trial.outcome for trial in trials.all] == outcomes


def test_by_default_the_trials_stop_at_their_cost(monkeypatch):
    trials = Trials([default_kind("gpan")], METRIC, 1)
    run_search(monkeypatch, trials, Budget(24, trainings=DEFAULT_TRAININGS))
    assert trials.spent - trials.all[-1].cost < DEFAULT_TRAININGS <= trials.spent < 6


def test_trials_run_in_several_waves_however_many_cores_there_are():
    assert [Budget(24).at_a_time(room) for room in (1, 6, 64)] == [1, 6, 8]
    assert Budget(3).at_a_time(64) == 4


def test_configs_that_are_invalid_as_a_whole_fail_without_running(monkeypatch):
    trials = Trials([Kind(configure("gpan"), {"model.heads": CategoricalDistribution([5, 7])})], METRIC, 1)
    assert run_search(monkeypatch, trials, Budget(3)) == [0]
    assert ["must be a multiple" in trial.error for trial in trials.all] == [False, True, True]


def test_of_an_earlier_releases_trials_the_start_and_the_best_run_again_and_no_other_can_win(monkeypatch):
    trials = Trials([kind := default_kind("gpan")], METRIC, 1)
    for value in (0.6, 0.7, 0.8):
        finish(trials.add(kind, kind.with_start({"train.l2": value / 10})), value).is_outdated = True
    assert run_search(monkeypatch, trials, Budget(3)) == [0, 2]
    assert [trial.number for trial in trials.contenders()] == [0, 2]
