import pytest
from optuna.distributions import CategoricalDistribution, FloatDistribution

from gpan.catalog.models import configure
from gpan.core.checkpoint import Epoch, History
from gpan.workflows.request import Request
from gpan.workflows.tune.space import read_space
from gpan.workflows.tune.trials import Trials
from tests.commands import ROOT


def history(*values):
    epochs = tuple(Epoch(number, {"m": value}, 1, 1.0) for number, value in enumerate(values, 1))
    return History(epochs, epochs[-1], finished=True)


def finish(trial, *values):
    trial.history, trial.outcome = history(*values), "finished"


@pytest.mark.parametrize("name", [path.stem for path in (ROOT / "search_spaces").glob("*.yaml")])
def test_every_shipped_space_proposes_valid_configs(name):
    base = configure(name.partition("-")[0])
    trials = Trials(base, read_space(ROOT / f"search_spaces/{name}.yaml", base), "m", 1)
    configs = [base.override(trials.propose().params) for _ in range(4)]
    assert configs[0] == base != configs[1]


@pytest.mark.parametrize("sign", [1, -1])
def test_the_sampler_follows_the_results_from_a_default_outside_the_space(sign):
    trials = Trials(configure("gpan"), {"train.l2": FloatDistribution(1, 2)}, "m", sign)
    for _ in range(30):
        trial = trials.propose()
        finish(trial, -sign * abs(trial.params["train.l2"] - 1.9))
    assert trials.all[0].params == {"train.l2": 0.05}
    assert sum(abs(trial.params["train.l2"] - 1.9) for trial in trials.all[20:]) / 10 < 0.2  # 0.41 at random
    assert trials.ranked()[0].params["train.l2"] == pytest.approx(1.9, abs=0.03)


def test_no_choice_is_tried_twice_while_another_is_untried():
    trials = Trials(configure("gpan"), {"model.layers": CategoricalDistribution((1, 2, 3, 4))}, "m", 1)
    assert sorted(trials.propose().params["model.layers"] for _ in range(4)) == [1, 2, 3, 4]


def test_a_trial_behind_the_median_is_weak_and_never_wins():
    trials = Trials(configure("gpan"), {"train.l2": FloatDistribution(0, 1)}, "m", 1)
    for value in (0.2, 0.3, 0.4):
        finish(trials.propose(), value, value, value)
    late = trials.propose()
    for value, weak in ((0.25, True), (0.95, False)):
        late.history = history(value)
        assert trials.should_prune(late) == weak
    late.outcome = "pruned"
    assert [trial.number for trial in trials.ranked()] == [2, 1, 0, 3]


@pytest.mark.parametrize("name", ["diginetica", "tmall", "nowplaying"])
def test_a_shipped_config_is_a_point_of_the_space_that_it_was_searched_in(name):
    base, config = (
        configure("gpan", preset="wide"),
        Request("gpan", "demo", config=ROOT / f"configs/{name}.yaml").run_config(),
    )
    space = read_space(ROOT / "search_spaces/gpan-recipe.yaml", base)
    changed = {key: value for key, value in config.flat().items() if value != base.flat()[key]}
    assert changed.keys() <= space.keys()
    assert all(values.low <= config.flat()[key] <= values.high for key, values in space.items())


@pytest.mark.parametrize(("sign", "values"), [(1, (1.0, 0.98, 0.995, 0.9)), (-1, (1.0, 1.02, 1.005, 1.1))])
def test_a_refit_runs_to_the_last_epoch_that_is_as_good_as_the_best(sign, values):
    trials, epochs = Trials(configure("gpan"), {}, "m", sign), history(*values).epochs
    (trial := trials.propose()).history = History(epochs, epochs[0], finished=True)
    assert [trials.epochs_to_refit(trial, share) for share in (0, 0.01)] == [1, 3]
