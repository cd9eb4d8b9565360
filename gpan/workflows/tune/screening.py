"""The cheap first round of a search, and the choice of the finalists that then train in full."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from gpan.core.config import Value
from gpan.core.dataset import Dataset
from gpan.distributed.trial_actor import TrialSpec
from gpan.workflows.tune.sampling import merit
from gpan.workflows.tune.trials import Trial, Trials

MIN_EXAMPLES = 10_000
"""A smaller training part is not screened: its full runs are cheap, and a slice of it would show little."""
SLICE_EXAMPLES, MIN_SHARE, MAX_SHARE = 25_000, 1 / 24, 1 / 4
EXAMPLES_PER_ITEM = 4
"""A slice with fewer teaches little about any item, so it is widened and gets fewer epochs."""
MIN_VALIDATION, VALIDATION_SHARE = 6000, 1 / 16
"""Screening validates on a sample of this share of the examples that it trains on, all epochs counted."""
MIN_FINALISTS, TRIALS_PER_FINALIST = 2, 12
FINALIST_COST = 1.05
"""What the finalists may cost on average, where the start costs 1."""


def screening_share(examples: int) -> float:
    """The share of a full training that a config gets in the first round, for so many training examples."""
    return 1.0 if examples < MIN_EXAMPLES else min(MAX_SHARE, max(MIN_SHARE, SLICE_EXAMPLES / examples))


def screening_spec(spec: TrialSpec, trials: Trials, data: Dataset[Any]) -> TrialSpec:
    """`spec` cut to the trials' `share` of its work.

    It keeps its epochs where it can, and trains on the latest examples: dropout and L2 only show their worth
    over several epochs, so a short schedule would favour the configs that go on to overfit.
    """
    train, settings = spec.config.train, spec.config.flat()
    cheaper = dict(spec.model_class.screening_overrides(trials.space.keys()))
    work = trials.share * len(data.train)
    if type(settings.get("train.passes")) is int:  # a step reads the whole graph, so take fewer steps
        own_passes = int(trials.base.flat()["train.passes"])
        latest, steps = 1.0, math.ceil(own_passes * trials.share) / own_passes
        cheaper["train.passes"] = max(1, round(int(settings["train.passes"]) * steps))
    else:
        affordable = round(train.epochs * work / (EXAMPLES_PER_ITEM * data.sizes["items"]))
        # The step schedule decays by the epoch, so it would not show in a shorter run.
        epochs = train.epochs if train.schedule == "step" else min(train.epochs, max(1, affordable))
        cheaper["train.epochs"] = epochs
        latest = steps = min(1.0, trials.share * train.epochs / epochs)
    config = spec.config.override(cheaper | {"train.min_steps": round(train.min_steps * steps)})
    sample = max(MIN_VALIDATION, int(VALIDATION_SHARE * work * trials.base.train.epochs))
    return replace(spec, config=config, screen=latest, validation_examples=sample)


def finalists(trials: Trials, suggestions: Iterable[Mapping[str, Value]]) -> list[Trial]:
    """The screened trials that earn a full run.

    The best always does. Others must be ahead of the start, and be suggested or fit the budget. On a large
    log, where a full run is dear, the budget opens only once the best has shown that there may be a gain.
    """
    merits = {trial.number: m for trial in trials.all if (m := merit(trials, trial)) is not None}
    bar = merits.pop(0, -math.inf)
    first_of_each = {
        frozenset(trial.params.items()): trial for trial in reversed(trials.all)
    }  # a small space repeats itself
    ranked = sorted(
        (trial for trial in first_of_each.values() if trial.number in merits),
        key=lambda trial: (-merits[trial.number], trial.number),
    )
    ahead, chosen = [trial for trial in ranked[1:] if merits[trial.number] > bar], ranked[:1]
    places = max(MIN_FINALISTS, len(trials.all) // TRIALS_PER_FINALIST)
    if trials.share < MAX_SHARE and ranked and not _beat_the_start(trials, ranked[0]):
        places = 1
    for trial in ahead:
        if len(chosen) < places and sum(map(trials.cost, [*chosen, trial])) <= FINALIST_COST * places:
            chosen.append(trial)
    suggested = [trials.with_start(suggestion) for suggestion in suggestions]
    return chosen + [trial for trial in ahead if trial.params in suggested and trial not in chosen]


def _beat_the_start(trials: Trials, trial: Trial) -> bool:
    own, start = trial.measurement, trials.all[0].measurement
    return bool(own and (not start or trials.sign * (own.value - start.value) > 0))
