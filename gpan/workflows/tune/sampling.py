"""Proposes and prunes trials. Optuna's study is rebuilt from the trials for each decision."""

import math
from collections.abc import Iterable, Iterator, Mapping

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState

from gpan.core.config import Value
from gpan.workflows.tune.cost import EXPONENTS
from gpan.workflows.tune.space import contains
from gpan.workflows.tune.trials import PRUNED, RUNNING, Kind, Trial, Trials

Proposal = tuple[Kind, dict[str, Value]]

GROWTH = {"train.epochs": 1.5, "model.dim": 1.5, "model.window": 2.0}
"""The keys that are raised one at a time, in the order in which that is likely to help, and by how much."""
ALWAYS_DRAWN = ("model.layers", "train.lr_decay", "model.dropout", "train.l2")
NEARBY = 0.25
"""While a key is raised, ALWAYS_DRAWN move by up to this share of their ranges."""
TRIALS_BEFORE_PRUNING, PRUNING_STEPS = 3, 4
MAX_DRAWS = 200

optuna.logging.set_verbosity(optuna.logging.ERROR)


def openers(trials: Trials, suggestions: Iterable[Mapping[str, Value]]) -> list[Proposal]:
    """What is tried whatever the results: the start, the `suggestions`, and the other kinds of model."""
    own, *others = trials.kinds
    return [
        *((own, own.with_start(settings)) for settings in ({}, *suggestions)),
        *((kind, kind.start) for kind in others),
    ]


def propose(trials: Trials, suggestions: Iterable[Mapping[str, Value]] = ()) -> Trial:
    """Add the next trial. It repeats an earlier one only if nothing else is left."""
    tried = [(trial.kind, trial.params) for trial in trials.all]
    for proposal in _proposals(trials, suggestions):
        if proposal not in tried:
            break
    return trials.add(*proposal)


def should_prune(trials: Trials, trial: Trial) -> bool:
    """Whether its network trails the median finished one of its kind, as far into its schedule."""
    if trial.number == 0 or not _steps(trials, trial):
        return False
    pruner = optuna.pruners.MedianPruner(TRIALS_BEFORE_PRUNING)
    return pruner.prune(study_of(trials, trial.kind), _frozen(trials, trial, None))


def study_of(trials: Trials, kind: Kind, sampler: optuna.samplers.BaseSampler | None = None) -> optuna.Study:
    """A new in-memory Optuna study that maximises the merit of the trials of one kind."""
    study = optuna.create_study(direction="maximize", sampler=sampler)
    merits = trials.merits()
    study.add_trials(_frozen(trials, t, merits.get(t.number)) for t in trials.all if t.kind is kind)
    return study


def _proposals(trials: Trials, suggestions: Iterable[Mapping[str, Value]]) -> Iterator[Proposal]:
    """The openers or else a neighbour of the start, the best with one key raised, and then TPE's draws."""
    yield from openers(trials, suggestions)
    best = next(iter(trials.contenders()), trials.all[0])
    kind, space = best.kind, best.kind.space
    seeds = (hash((kind.base.seed, len(trials.all), draw)) % 2**32 for draw in range(MAX_DRAWS))
    nearby = {name: _near(space[name], best.params[name]) for name in ALWAYS_DRAWN if name in space}
    if len(trials.all) == 1 and GROWTH.keys() & space.keys():  # a second network at the start's cost
        yield kind, best.params | _drawn({k: v for k, v in nearby.items() if k not in EXPONENTS}, next(seeds))
    for key, factor in GROWTH.items():
        values = {trial.params.get(key) for trial in trials.all if trial.kind is kind}
        if key in space and len(values) == 1 and (raised := _raised(space[key], best.params[key], factor)):
            yield kind, best.params | _drawn(nearby, next(seeds)) | {key: raised}
    tpe = optuna.samplers.TPESampler(seed=next(seeds), n_startup_trials=1, constant_liar=True)
    yield kind, study_of(trials, kind, tpe).ask(space).params
    for seed in seeds:
        yield kind, _drawn(space, seed)


def _drawn(space: dict[str, BaseDistribution], seed: int) -> dict[str, Value]:
    return optuna.create_study(sampler=optuna.samplers.RandomSampler(seed)).ask(space).params


def _raised(values: BaseDistribution, value: Value, factor: float) -> int | None:
    """The least of the `values` that is `factor` times `value`, or else the largest, if that is more."""
    if isinstance(values, CategoricalDistribution):
        choices = [choice for choice in values.choices if isinstance(choice, int)]
    else:
        assert isinstance(values, IntDistribution)
        choices = list(range(values.low, values.high + 1, values.step))
    larger = sorted(choice for choice in choices if choice > int(value) > 0)  # 0 leaves it to the data
    return next((choice for choice in larger if choice >= factor * int(value)), max(larger, default=None))


def _near(values: BaseDistribution, centre: Value) -> BaseDistribution:
    """The part of a range around `centre`. Choices and ranges with steps stay whole."""
    if isinstance(values, IntDistribution) and values.step == 1:
        middle = min(max(int(centre), values.low), values.high)
        reach = math.ceil((values.high - values.low) * NEARBY)
        return IntDistribution(max(values.low, middle - reach), min(values.high, middle + reach))
    if not isinstance(values, FloatDistribution) or values.step:
        return values
    inside = min(max(float(centre), values.low), values.high)
    if values.log:
        ratio = (values.high / values.low) ** NEARBY
        return FloatDistribution(max(values.low, inside / ratio), min(values.high, inside * ratio), log=True)
    width = (values.high - values.low) * NEARBY
    return FloatDistribution(max(values.low, inside - width), min(values.high, inside + width))


def _steps(trials: Trials, trial: Trial) -> dict[int, float]:
    """Its network's figure on reaching each quarter of its epochs, since the rate falls over all of them."""
    steps: dict[int, float] = {}
    for number, value in enumerate(trials.curve(trial), 1):
        steps.setdefault(PRUNING_STEPS * number // trial.planned_epochs, trials.sign * value)
    return {step: value for step, value in steps.items() if step}


def _frozen(trials: Trials, trial: Trial, merit: float | None) -> FrozenTrial:
    # The start and the suggestions may lie outside the space.
    params = {key: value for key, value in trial.params.items() if contains(trial.kind.space[key], value)}
    unfinished = {RUNNING: TrialState.RUNNING, PRUNED: TrialState.PRUNED}.get(trial.outcome, TrialState.FAIL)
    return optuna.trial.create_trial(
        state=unfinished if merit is None else TrialState.COMPLETE,
        value=merit,
        params=params,
        distributions={key: trial.kind.space[key] for key in params},
        intermediate_values=_steps(trials, trial),
    )
