"""What a search proposes, prunes and prefers, without training anything."""

import pytest
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from gpan.catalog.models import configure
from gpan.training.checkpoint import Epoch, History
from gpan.workflows.request import Request
from gpan.workflows.tune.combination import shortlist
from gpan.workflows.tune.sampling import ALWAYS_DRAWN, propose, should_prune
from gpan.workflows.tune.space import read_space
from gpan.workflows.tune.trials import Kind, Trials
from tests.commands import ROOT

SPACES = ROOT / "search_spaces"
METRIC = "val/m"


def search_of(space, settings=None, sign=1):
    return Trials([Kind(configure("gpan", settings), space)], METRIC, sign)


def default_kind(name):
    return Kind(configure(name), read_space(None, configure(name)))


def history(*values):
    epochs = tuple(Epoch(number, {METRIC: value}, 1, 1.0) for number, value in enumerate(values, 1))
    return History(epochs, epochs[-1], finished=True)


def finish(trial, *values, ranked=None):
    """With `ranked`, the last epoch has that figure, and its network's beside it."""
    trial.history, trial.outcome = history(*values), "finished"
    if ranked:
        trial.history.best.metrics.update({METRIC: ranked, "val/network_m": values[-1]})
    return trial


@pytest.mark.parametrize(
    "name", [str(path.relative_to(SPACES).with_suffix("")) for path in SPACES.rglob("*.yaml")]
)
def test_every_shipped_space_proposes_valid_configs(name):
    base = configure(name.partition("-")[0])
    trials = Trials([Kind(base, read_space(ROOT / f"search_spaces/{name}.yaml", base))], METRIC, 1)
    configs = [base.override(propose(trials).params) for _ in range(5)]
    assert configs[0] == base != configs[1]


@pytest.mark.parametrize("sign", [1, -1])
def test_the_sampler_follows_the_results_from_a_default_outside_the_space(sign):
    trials = search_of({"train.l2": FloatDistribution(1, 2)}, sign=sign)
    for _ in range(30):
        trial = propose(trials)
        finish(trial, -sign * abs(trial.params["train.l2"] - 1.9))
    assert trials.all[0].params == {"train.l2": 0.05}
    assert sum(abs(trial.params["train.l2"] - 1.9) for trial in trials.all[20:]) / 10 < 0.2  # 0.41 at random
    assert trials.ranked()[0].params["train.l2"] == pytest.approx(1.9, abs=0.03)


def test_no_choice_is_tried_twice_while_another_is_untried():
    trials = search_of({"model.layers": CategoricalDistribution(range(1, 25))})
    assert sorted(propose(trials).params["model.layers"] for _ in range(24)) == [*range(1, 25)]


def test_other_kinds_come_first_and_then_the_best_grows_longer_wider_and_reads_more():
    trials = Trials([default_kind("topn/gat"), default_kind("topn/gpan")], METRIC, 1)
    for value in (0.1, 0.2, 0.3, 0.25, 0.4):
        finish(propose(trials), value)
    assert [trial.kind.base.name for trial in trials.all] == ["gat", *["gpan"] * 4]
    shapes = [
        [t.params[key] for key in ("train.epochs", "model.dim", "model.window")] for t in trials.all[1:]
    ]
    assert shapes == [[6, 64, 16], [9, 64, 16], [9, 96, 16], [9, 64, 32]]
    assert [trial.number for trial in shortlist(trials, 2)] == [4, 0, 2]
    assert shortlist(trials, 1) == []


@pytest.mark.parametrize("name", ["gpan", "gat", "sasrec", "topn/gpan", "topn/gat", "topn/sasrec"])
def test_the_main_models_hold_their_defaults_and_always_draw_the_four_classic_keys(name):
    kind = default_kind(name)
    assert kind.space.keys() >= {"model.layers", "train.lr_decay", "model.dropout", "train.l2"}
    far = Kind(kind.base.override({"train.lr": 1e-6, "train.epochs": 99}), kind.space)
    assert far.with_start(kind.base.flat()) == kind.start
    trials = Trials([kind], METRIC, 1)
    for _ in range(8):
        finish(propose(trials), 0.5)
    assert all(len({trial.params[key] for trial in trials.all}) > 1 for key in ALWAYS_DRAWN)


def test_pruning_compares_networks_alone_and_as_far_into_their_schedules():
    trials = search_of({"train.epochs": IntDistribution(1, 9)})
    for shift in (-0.01, 0, 0.01):
        trial = trials.add(trials.kinds[0], {"train.epochs": 4})
        finish(trial, 0.1 + shift, 0.2 + shift, 0.3 + shift, 0.4 + shift, ranked=0.9)
    late = trials.add(trials.kinds[0], {"train.epochs": 8})
    for values, weak in (([0.01], False), ([0.05, 0.11], False), ([0.05, 0.09], True)):
        late.history = history(*values)
        assert should_prune(trials, late) == weak
    late.outcome = "pruned"
    assert late not in trials.contenders()
    assert trials.spent == pytest.approx(3 + 2 * 2 / 8)


@pytest.mark.parametrize(("longer", "winner"), [(0.501, 0), (0.505, 1)])
def test_the_best_on_validation_wins_unless_a_cheaper_one_is_as_good(longer, winner):
    trials = search_of({"train.epochs": IntDistribution(1, 9)})
    for epochs, value in ((4, 0.5), (8, longer), (2, 0.45)):
        finish(trials.add(trials.kinds[0], {"train.epochs": epochs}), value)
    assert trials.contenders()[0].number == winner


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
def test_a_refit_runs_to_the_last_epoch_whose_network_is_as_good_as_the_best(sign, values):
    trials = search_of({}, sign=sign)
    assert trials.epochs_to_refit(finish(propose(trials), *values, ranked=1 + sign / 2)) == 3


def test_suggestions_come_first_but_never_leave_the_space():
    space = {"train.l2": FloatDistribution(0, 1), "model.dim": CategoricalDistribution((8, 16))}
    trials = search_of(space, {"train.l2": 0.9, "model.dim": 8})
    suggestions = [{"train.l2": 0.9}, {"train.l2": 0.1, "model.dim": 48, "train.lr": 1}]
    first, second, third = (propose(trials, suggestions).params for _ in range(3))
    assert (first, second) == ({"train.l2": 0.9, "model.dim": 8}, {"train.l2": 0.1, "model.dim": 8})
    assert third["model.dim"] == 16
    assert 0.65 <= third["train.l2"] <= 1  # near the start, since nothing has done better
