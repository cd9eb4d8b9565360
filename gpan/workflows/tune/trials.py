"""A search's trials, with Optuna's sampling and pruning.

The trials are the only state. Optuna's study is rebuilt from them for each decision, so a search that
resumes has nothing else to restore.
"""

from dataclasses import dataclass, field
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState

from gpan.core.checkpoint import History
from gpan.core.config import RunConfig, Value
from gpan.workflows.tune.space import Space

RANDOM_TRIALS = 5
"""Trials before the sampler starts to follow the results."""
TRIALS_BEFORE_PRUNING = 3
MAX_DRAWS = 20

_STATES = {
    "running": TrialState.RUNNING,
    "finished": TrialState.COMPLETE,
    "pruned": TrialState.PRUNED,
    "failed": TrialState.FAIL,
}

optuna.logging.set_verbosity(optuna.logging.ERROR)


@dataclass
class Trial:
    """One sampled set of hyper-parameters, and how its training went."""

    number: int
    params: dict[str, Value]
    outcome: str = "running"
    history: History | None = None
    error: str = ""

    @property
    def name(self) -> str:
        return f"trial-{self.number}"


@dataclass
class Trials:
    """The state of a search: its base config, its space, its objective and the trials so far."""

    base: RunConfig
    space: Space
    metric: str
    sign: int
    """1 if more of the metric is better, -1 if less is."""
    all: list[Trial] = field(default_factory=list)

    def propose(self) -> Trial:
        """The next trial: the base config first, then the sampler's, avoiding repeats while it can."""
        number = max((trial.number for trial in self.all), default=-1) + 1
        params = {key: self.base.flat()[key] for key in self.space}
        for draw in range(MAX_DRAWS if self.all else 0):
            seed = hash((self.base.seed, number, draw)) % 2**32
            tpe = optuna.samplers.TPESampler(seed=seed, n_startup_trials=RANDOM_TRIALS, constant_liar=True)
            params = self.study(optuna.samplers.RandomSampler(seed) if draw else tpe).ask(self.space).params
            if all(params != trial.params for trial in self.all):
                break
        self.all.append(trial := Trial(number, params))
        return trial

    def should_prune(self, trial: Trial) -> bool:
        """Whether it trails the median finished trial at this epoch. The base config always runs in full."""
        if trial.number == 0 or not trial.history:
            return False
        planned = int(trial.params.get("train.epochs", self.base.train.epochs))
        pruner = optuna.pruners.MedianPruner(TRIALS_BEFORE_PRUNING, n_warmup_steps=planned // 4)
        return pruner.prune(self.study(), self._frozen(trial))

    def value(self, trial: Trial) -> float | None:
        """The metric at the trial's best epoch."""
        return trial.history.best.metrics[self.metric] if trial.history else None

    def epochs_to_refit(self, trial: Trial, tolerance: float) -> int:
        """The trial's last epoch whose metric is within the relative `tolerance` of its best.

        An early epoch often leads by chance, and a refit of that length would be undertrained.
        """
        assert trial.history
        best = trial.history.best.metrics[self.metric]
        gaps = {e.number: self.sign * (best - e.metrics[self.metric]) for e in trial.history.epochs}
        return max(number for number, gap in gaps.items() if gap <= tolerance * abs(best))

    def ranked(self) -> list[Trial]:
        """Finished trials first, each group from best to worst, the earlier trial winning a tie."""

        def order(trial: Trial) -> tuple[bool, bool, float, int]:
            value = self.value(trial) or 0
            return trial.outcome != "finished", trial.outcome == "failed", -self.sign * value, trial.number

        return sorted(self.all, key=order)

    def row(self, trial: Trial) -> dict[str, Any]:
        """The trial's row of the leaderboard."""
        epochs = trial.history.epochs if trial.history else ()
        return {
            "trial": trial.number,
            "outcome": trial.outcome,
            self.metric: self.value(trial),
            **trial.params,
            "epochs": len(epochs),
            "seconds": sum(epoch.seconds + epoch.validation_seconds for epoch in epochs),
            "error": trial.error,
        }

    def study(self, sampler: optuna.samplers.BaseSampler | None = None) -> optuna.Study:
        """A new in-memory Optuna study that holds the trials so far."""
        study = optuna.create_study(direction="maximize" if self.sign > 0 else "minimize", sampler=sampler)
        study.add_trials(self._frozen(trial) for trial in self.all)
        return study

    def _frozen(self, trial: Trial) -> FrozenTrial:
        # The base config may lie outside a space that the user has edited.
        params = {key: value for key, value in trial.params.items() if _contains(self.space[key], value)}
        epochs = trial.history.epochs if trial.history else ()
        return optuna.trial.create_trial(
            state=_STATES[trial.outcome],
            value=self.value(trial) if trial.outcome in ("finished", "pruned") else None,
            params=params,
            distributions={key: self.space[key] for key in params},
            intermediate_values={epoch.number: epoch.metrics[self.metric] for epoch in epochs},
        )


def _contains(distribution: BaseDistribution, value: Value) -> bool:
    if isinstance(distribution, CategoricalDistribution):
        return value in distribution.choices
    assert isinstance(distribution, FloatDistribution | IntDistribution)
    steps = (float(value) - distribution.low) / distribution.step if distribution.step else 0
    return distribution.low <= float(value) <= distribution.high and abs(steps - round(steps)) < 1e-8
