"""Proposes and prunes trials with Optuna, whose study is rebuilt from the trials for each decision."""

import math
from collections.abc import Iterable, Mapping

import optuna
from optuna.distributions import BaseDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState

from gpan.catalog.models import model_class
from gpan.core.config import Value
from gpan.workflows.tune.space import contains
from gpan.workflows.tune.trials import FAILED, FINISHED, PRUNED, RUNNING, Trial, Trials

NEARBY_TRIALS, NEARBY = 8, 0.3
"""Before TPE takes over, so many trials are drawn around the best so far, within this share of each range."""
COST_PENALTY = 0.25
"""What a config must gain to be worth twice the time, as a share of the task's margin."""
TRIALS_BEFORE_PRUNING = 3
MAX_DRAWS = 200

optuna.logging.set_verbosity(optuna.logging.ERROR)


def propose(trials: Trials, suggestions: Iterable[Mapping[str, Value]] = ()) -> Trial:
    """Add the next trial: the start, then the `suggestions`, then the sampler's, avoiding repeats."""
    tried = [trial.params for trial in trials.all]
    for suggestion in ({}, *suggestions):
        if (params := trials.with_start(suggestion)) not in tried:
            return trials.add(params)
    for draw in range(MAX_DRAWS):
        seed = hash((trials.base.seed, len(tried), draw)) % 2**32
        if draw or len(tried) <= NEARBY_TRIALS:
            centre = _centre(trials)
            space = trials.space if draw else {k: _near(v, centre[k]) for k, v in trials.space.items()}
            params = optuna.create_study(sampler=optuna.samplers.RandomSampler(seed)).ask(space).params
        else:
            tpe = optuna.samplers.TPESampler(seed=seed, n_startup_trials=1, constant_liar=True)
            params = study_of(trials, tpe).ask(trials.space).params
        if params not in tried:
            break
    return trials.add(params)


def merit(trials: Trials, trial: Trial) -> float | None:
    """The trial's first-round figure, where more is better, less a penalty for its cost."""
    if (value := trials.first_round_value(trial)) is None or trial.outcome == FAILED:
        return None
    margin = model_class(trials.base.qualified_name).task.margin
    cost = max(1.0, trials.cost(trial))
    return trials.sign * value - COST_PENALTY * margin * abs(value) * math.log2(cost)


def should_prune(trials: Trials, trial: Trial) -> bool:
    """Whether an unscreened trial trails the median finished one at this epoch. The start never does."""
    if trials.screens or not trials.prunes or trial.number == 0 or not trial.history:
        return False
    planned = int(trial.params.get("train.epochs", trials.base.train.epochs))
    pruner = optuna.pruners.MedianPruner(TRIALS_BEFORE_PRUNING, n_warmup_steps=planned // 4)
    return pruner.prune(study_of(trials), _frozen(trials, trial))


def study_of(trials: Trials, sampler: optuna.samplers.BaseSampler | None = None) -> optuna.Study:
    """A new in-memory Optuna study that maximises the trials' `merit`."""
    study = optuna.create_study(direction="maximize", sampler=sampler)
    study.add_trials(_frozen(trials, trial) for trial in trials.all)
    return study


def _centre(trials: Trials) -> Mapping[str, Value]:
    """The settings of the best trial so far."""
    merits = {t.number: m for t in trials.all if (m := merit(trials, t)) is not None}
    best = max(merits, key=merits.__getitem__, default=0)
    return next((trial.params for trial in trials.all if trial.number == best), trials.start)


def _near(values: BaseDistribution, centre: Value) -> BaseDistribution:
    """The part of a range around `centre`. Choices and stepped ranges stay whole."""
    if not isinstance(values, FloatDistribution | IntDistribution) or values.step not in (None, 1):
        return values
    inside = min(max(float(centre), values.low), values.high)
    if values.log:
        reach = (values.high / values.low) ** NEARBY
        low, high = inside / reach, inside * reach
    else:
        reach = (values.high - values.low) * NEARBY
        low, high = inside - reach, inside + reach
    if isinstance(values, IntDistribution):
        return IntDistribution(max(values.low, round(low)), min(values.high, round(high)), values.log)
    return (
        values if values.step else FloatDistribution(max(values.low, low), min(values.high, high), values.log)
    )


def _frozen(trials: Trials, trial: Trial) -> FrozenTrial:
    # The start and the suggestions may lie outside the space.
    params = {key: value for key, value in trial.params.items() if contains(trials.space[key], value)}
    value, epochs = merit(trials, trial), trial.history.epochs if trial.history and not trials.screens else ()
    states = {RUNNING: TrialState.RUNNING, FINISHED: TrialState.COMPLETE, PRUNED: TrialState.PRUNED}
    state = states.get(trial.outcome, TrialState.FAIL)
    if trials.screens and state != TrialState.FAIL:
        state = TrialState.RUNNING if value is None else TrialState.COMPLETE
    return optuna.trial.create_trial(
        state=state,
        value=None if state == TrialState.RUNNING else value,
        params=params,
        distributions={key: trials.space[key] for key in params},
        intermediate_values={epoch.number: trials.sign * epoch.metrics[trials.metric] for epoch in epochs},
    )
