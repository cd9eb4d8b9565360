"""What a search proposes, screens and prunes, without training anything."""

from types import SimpleNamespace

import pytest
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from gpan.catalog.models import configure, model_class
from gpan.core.checkpoint import Epoch, History
from gpan.distributed.trial_actor import TrialSpec
from gpan.workflows.request import Request
from gpan.workflows.tune.sampling import propose, should_prune
from gpan.workflows.tune.screening import finalists, screening_share, screening_spec
from gpan.workflows.tune.space import read_space
from gpan.workflows.tune.trials import Measurement, Trials
from tests.commands import ROOT

SPACES = ROOT / "search_spaces"


def history(*values):
    epochs = tuple(Epoch(number, {"m": value}, 1, 1.0) for number, value in enumerate(values, 1))
    return History(epochs, epochs[-1], finished=True)


def finish(trial, *values):
    trial.history, trial.outcome = history(*values), "finished"


@pytest.mark.parametrize(
    "name", [str(path.relative_to(SPACES).with_suffix("")) for path in SPACES.rglob("*.yaml")]
)
def test_every_shipped_space_proposes_valid_configs(name):
    base = configure(name.partition("-")[0])
    trials = Trials(base, read_space(ROOT / f"search_spaces/{name}.yaml", base), "m", 1)
    configs = [base.override(propose(trials).params) for _ in range(4)]
    assert configs[0] == base != configs[1]


@pytest.mark.parametrize("sign", [1, -1])
def test_the_sampler_follows_the_results_from_a_default_outside_the_space(sign):
    trials = Trials(configure("gpan"), {"train.l2": FloatDistribution(1, 2)}, "m", sign)
    for _ in range(30):
        trial = propose(trials)
        finish(trial, -sign * abs(trial.params["train.l2"] - 1.9))
    assert trials.all[0].params == {"train.l2": 0.05}
    assert sum(abs(trial.params["train.l2"] - 1.9) for trial in trials.all[20:]) / 10 < 0.2  # 0.41 at random
    assert trials.ranked()[0].params["train.l2"] == pytest.approx(1.9, abs=0.03)


def test_no_choice_is_tried_twice_while_another_is_untried():
    trials = Trials(configure("gpan"), {"model.layers": CategoricalDistribution(range(1, 25))}, "m", 1)
    assert sorted(propose(trials).params["model.layers"] for _ in range(24)) == [*range(1, 25)]


def test_a_trial_behind_the_median_is_weak_and_never_wins():
    trials = Trials(configure("gpan"), {"train.l2": FloatDistribution(0, 1)}, "m", 1)
    for value in (0.2, 0.3, 0.4):
        finish(propose(trials), value, value, value)
    late = propose(trials)
    for value, weak in ((0.25, True), (0.95, False)):
        late.history = history(value)
        assert should_prune(trials, late) == weak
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
    (trial := propose(trials)).history = History(epochs, epochs[0], finished=True)
    assert [trials.epochs_to_refit(trial, share) for share in (0, 0.01)] == [1, 3]


@pytest.mark.parametrize("name", ["gpan", "gat", "topn/gpan", "topn/gat"])
def test_the_main_models_search_the_four_classic_keys_and_hold_their_defaults(name):
    base = configure(name)
    trials = Trials(base, read_space(None, base), "m", 1)
    assert trials.space.keys() >= {"model.layers", "train.lr_decay", "model.dropout", "train.l2"}
    assert (
        Trials(base.override({"train.lr": 1e-6}), trials.space, "m", 1).with_start(base.flat())
        == trials.start
    )


def test_suggestions_come_first_but_never_leave_the_space():
    space = {"train.l2": FloatDistribution(0, 1), "model.dim": CategoricalDistribution((8, 16))}
    trials = Trials(configure("gpan", {"train.l2": 0.9, "model.dim": 8}), space, "m", 1)
    suggestions = [{"train.l2": 0.9}, {"train.l2": 0.1, "model.dim": 48, "train.lr": 1}]
    first, second, third = (propose(trials, suggestions).params for _ in range(3))
    assert (first, second) == ({"train.l2": 0.9, "model.dim": 8}, {"train.l2": 0.1, "model.dim": 8})
    assert 0.6 <= third["train.l2"] <= 1  # near the start, since nothing has done better


def test_the_first_draws_stay_near_the_best_so_far():
    trials = Trials(configure("gpan"), {"train.lr": FloatDistribution(1e-6, 1, log=True)}, "m", 1)
    for _ in range(9):
        finish(trial := propose(trials), float(trial.number == 0))
    assert all(0.01 / 64 < trial.params["train.lr"] < 0.01 * 64 for trial in trials.all)


def screened_search(*trials):
    """The start screens at 0.5. Each other trial is its figure and its params."""
    space = {"train.epochs": IntDistribution(1, 99), "train.l2": FloatDistribution(0, 1)}
    search = Trials(configure("gpan"), space, "m", 1, share=0.25, seeds={0: Measurement(0.5, None)})
    search.add(search.start)
    for value, params in trials:
        trial = search.add(search.with_start(params))
        trial.screened, trial.outcome = value, "pruned"
    return search


@pytest.mark.parametrize(
    ("trials", "expected"),
    [
        pytest.param([(0.6, 1), (0.8, 2), (0.7, 3)], [2, 3], id="the best two"),
        pytest.param([(0.3, 1), (0.4, 2)], [2], id="one, though all trail the start"),
        pytest.param([(0.8, 1), (0.8, 1), (0.6, 3)], [1, 3], id="no config twice"),
        pytest.param([(0.6, 9), (0.8, 2), (0.7, 3)], [2, 3, 1], id="a suggestion that beats the start"),
    ],
)
def test_the_finalists(trials, expected):
    search = screened_search(*((value, {"train.l2": tenths / 10}) for value, tenths in trials))
    assert [trial.number for trial in finalists(search, [{"train.l2": 0.9}])] == expected


@pytest.mark.parametrize(("full_run", "expected"), [(None, [2]), (0.7, [2]), (0.9, [2, 1])])
def test_on_a_large_log_a_second_finalist_waits_for_the_first_to_beat_the_start(full_run, expected):
    search = screened_search((0.6, {"train.l2": 0.1}), (0.7, {"train.l2": 0.2}))
    search.share, search.all[0].measurement = 1 / 24, Measurement(0.8, None)
    search.all[2].measurement = full_run and Measurement(full_run, None)
    assert [trial.number for trial in finalists(search, [])] == expected


def test_configs_are_compared_with_the_start_on_their_own_seed():
    search = screened_search((0.55, {"train.l2": 0.1}), (0.6, {"train.l2": 0.2}))
    search.seeds |= {1: Measurement(0.9, None), 2: Measurement(0.9, None)}
    assert [trial.number for trial in finalists(search, [])] == [2, 1]


def test_a_costly_config_must_screen_better_and_leaves_no_room_for_another():
    def chosen(value):
        search = screened_search((value, {"train.epochs": 8}), (0.6, {"train.l2": 0.1}))
        return [trial.number for trial in finalists(search, [])]

    assert (chosen(0.601), chosen(0.61)) == ([2], [1])


@pytest.mark.parametrize(
    ("model", "examples", "items", "expected"),
    [
        ("gpan", 40_000, 1000, {"train.epochs": 4, "model.blend": False, "latest": 1 / 4}),
        ("gpan", 720_000, 1000, {"train.epochs": 4, "latest": 1 / 24}),
        ("gpan", 720_000, 43_000, {"train.epochs": 1, "latest": 1 / 6}),
        (
            "topn/gat",
            40_000,
            1000,
            {"train.passes": 2, "train.min_steps": 8, "model.rerank": False, "latest": 1},
        ),
    ],
)
def test_screening_keeps_its_epochs_unless_the_slice_would_be_thin(model, examples, items, expected):
    trials = Trials(configure(model), {}, "m", 1, share=screening_share(examples))
    data = SimpleNamespace(train=range(examples), sizes={"items": items})
    spec = screening_spec(TrialSpec("trial", model_class(model), trials.base), trials, data)
    found = spec.config.flat() | {"latest": spec.screen}
    assert {key: found[key] for key in expected} == pytest.approx(expected)
