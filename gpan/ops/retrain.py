"""Scheduled retraining: train on the latest data, register the result, and promote it if it passes."""

import json
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import pandas as pd
from mlflow.entities.model_registry import ModelVersion

from gpan.catalog.data import Data, infer_task, load
from gpan.catalog.models import MAIN_MODEL, configure
from gpan.core.config import RunConfig
from gpan.core.contracts import Holdout, Metrics, Source
from gpan.core.dataset import Dataset
from gpan.core.errors import InputError
from gpan.core.intervals import Outcomes
from gpan.ops import gate
from gpan.ops.evaluate import Result, fit_baseline
from gpan.ops.progress import Progress
from gpan.ops.references import load_recommender
from gpan.ops.registry import PASSED, REPLACES, Registry
from gpan.ops.request import Request, Search, checked_name, duration, identity, only_one, read_yaml
from gpan.ops.tracking import Run, Store
from gpan.ops.train import MODEL_RUN, open_run, train
from gpan.recommender import Recommender

DECISION = "decision.json"
UNTIL, TIMED, ROWS, WINDOW = "gpan.trained_until", "gpan.timed", "gpan.rows", "gpan.window"
HOLDOUT = "gpan.holdout"


@dataclass(frozen=True)
class Policy:
    """The arguments that only `retrain` has."""

    window: str | None = None
    holdout: int | None = None
    margin: float | None = None
    warm: bool | None = None
    accept_change: bool = False

    def __post_init__(self) -> None:
        if self.holdout is not None and self.holdout < 1:
            raise InputError(f"--holdout must be at least 1 example, not {self.holdout}.")
        if self.margin is not None and not 0 <= self.margin < 1:
            raise InputError(f"--margin is a share such as 0.02, from 0 to below 1, not {self.margin}.")

    def window_ns(self) -> int | None:
        if self.window is not None and self.window.replace(".", "").isdigit():
            raise InputError(f"--window needs a unit, as in {self.window}d or {self.window}h.")
        return None if self.window is None else round(duration(self.window, "--window") * 1e9)


@dataclass(frozen=True)
class Decision:
    """What `retrain` returns, and prints with --json."""

    promoted: bool
    version: int | None
    """The challenger's, or None where none was trained."""
    reason: str
    champion: int | None
    run_id: str | None = None
    lag: str | None = None
    """How far the champion's training data ends before the log does."""
    metrics: Metrics = field(default_factory=dict)


def retrain(
    name: str, request: Request, search: Search | None, policy: Policy, progress: Progress
) -> Decision:
    asked, window = request.run_config(), policy.window_ns()
    with closing(Store()) as store, only_one(f"retrain-{checked_name(name)}"):
        registry = Registry(store, name)
        newest = max((int(version.version) for version in registry.versions()), default=0)
        version = registry.champion()
        champion = load_recommender(str(version.run_id)) if version else None
        number = int(version.version) if version else None
        config = _config(request, champion, search)
        source = load(request.data, config, columns=request.columns, keep_times=True)
        cut = source.holdout(policy.holdout, window, None)
        # What the user asked for, and not what the champion adds: promoting must not make the same input new.
        settings = identity(asked.flat(), sorted(request.settings()), _described(search), asdict(policy))
        run_name = f"{name}-{identity(cut.fingerprint, settings)[:10]}"
        earlier = store.find(name=run_name)
        if earlier and earlier[-1].outcome == "finished":
            reason = f"The data and the config are unchanged since run {earlier[-1].id}."
            return Decision(False, None, reason, number, earlier[-1].id, _lag(version, cut))
        if version and champion:
            cut = _unseen_by(version, champion, source, cut, policy)
        if not cut.examples:
            reason = (
                "The data has no event later than those the champion trained on, so nothing can be compared."
            )
            return Decision(False, None, reason, number)
        data = cut.source.split(config)
        params = {"model": config.name, "registered_name": name, **asdict(policy)}
        run = open_run(store, run_name, "retrain", config, data, settings, params=params)
        run.reopen()
        with run.running():
            contest = _Contest(run, registry, version, champion, newest, cut, data, policy)
            decision = contest.refusal() or contest.decide(contest.train(request, config, search, progress))
            told = {
                "gpan.promoted": decision.promoted,
                "gpan.reason": decision.reason,
                "gpan.lag": decision.lag,
            }
            run.log(decision.metrics, tags=told)
            run.log_text(DECISION, json.dumps(asdict(decision), indent=2))
    return decision


def usual_model(name: str, data: Data, columns: str | None) -> str:
    """The champion's kind of model, or without one the main model for the data."""
    with closing(Store()) as store:
        if version := Registry(store, checked_name(name)).champion():
            return str(store.client.get_run(str(version.run_id)).data.params["model"])
    return MAIN_MODEL[infer_task(data, columns)]


def rollback(name: str) -> tuple[int, int]:
    """The version that was champion, and the one that is now."""
    with closing(Store()) as store:
        return Registry(store, checked_name(name)).rollback()


@dataclass(frozen=True)
class _Contest:
    run: Run
    registry: Registry
    version: ModelVersion | None
    champion: Recommender | None
    newest_at_start: int
    cut: Holdout
    data: Dataset[Any]
    policy: Policy

    def refusal(self) -> Decision | None:
        """The decision on data that has collapsed, which is not worth training on."""
        if not (self.version and self.champion) or self.policy.accept_change:
            return None
        comparable = self.version.tags.get(WINDOW) == str(self.policy.window_ns())
        usual = int(self.version.tags[ROWS]) if comparable else 0
        if why := gate.collapse(self.cut.rows, usual, self._outcomes(self.champion)):
            reason = f"Nothing was trained: {why}. If that is meant, run once with --accept-change."
            return Decision(
                False, None, reason, int(self.version.version), self.run.id, _lag(self.version, self.cut)
            )
        return None

    def train(self, request: Request, config: RunConfig, search: Search | None, progress: Progress) -> Result:
        name = f"challenger-of-{self.version.version}" if self.version else "challenger"
        request = replace(request, name=name, base=config, prepared=self.cut.source)
        if search:
            from gpan.ops.tune import tune  # only a search needs Ray Tune

            return tune(request, search, progress, self.run)
        warm = self.policy.window is not None if self.policy.warm is None else self.policy.warm
        same_kind = self.champion and self.champion.model.config.name == config.name
        return train(request, progress, self.run, self.champion if warm and same_kind else None)

    def decide(self, trained: Result) -> Decision:
        """Judge the model as it was stored: the one promoted is the one that was measured."""
        challenger = load_recommender(trained.run_id)
        task, model_run = challenger.model.task, challenger.trained_on["run_id"]
        verdict = gate.judge(
            task,
            self._outcomes(challenger),
            {name: fit_baseline(name, self.data)[0].outcomes(self.data.test) for name in task.must_beat},
            self._outcomes(self.champion) if self.champion else None,
            task.margin if self.policy.margin is None else self.policy.margin,
        )
        tags = {PASSED: verdict.passed, "gpan.reason": verdict.reason, "gpan.decision_run": self.run.id}
        tags |= {UNTIL: self.cut.trained_until, TIMED: self.cut.timed, HOLDOUT: self.cut.examples}
        tags |= {ROWS: self.cut.rows, WINDOW: self.policy.window_ns()}
        version = self.registry.register(
            model_run, tags | ({REPLACES: self.version.version} if self.version else {})
        )
        self.run.log(tags={MODEL_RUN: model_run})
        self.run.store.flush()
        promoted = verdict.passed and self.registry.promote(version, self.version, self.newest_at_start)
        reason = verdict.reason
        if verdict.passed and not promoted:
            reason = "The challenger passed, but another run or a rollback got to the champion first."
        now = self.registry.champion()
        evidence = verdict.evidence | {"holdout/examples": self.cut.examples}
        champion = int(now.version) if now else None
        return Decision(
            promoted, int(version.version), reason, champion, self.run.id, _lag(now, self.cut), evidence
        )

    def _outcomes(self, saved: Recommender) -> Outcomes:
        return saved.model.outcomes(self.cut.source.split(saved.model.config, saved.vocabularies).test)


def _config(request: Request, champion: Recommender | None, search: Search | None) -> RunConfig:
    """The champion's config with the user's changes. Only a search sets validation aside, unless asked."""
    fresh = configure(request.model, preset=request.preset)
    if champion and champion.model.task is not request.task:
        raise InputError(f"The champion is a model for {champion.model.task.name}, and {fresh.name} is not.")
    base = fresh
    if champion and champion.model.config.name == fresh.name and not request.preset:
        kept = champion.model.config.flat()  # a search starts afresh, on data prepared as before
        base = fresh.override({k: v for k, v in kept.items() if not search or k.startswith("data.")})
    if search or base is fresh:
        base = base.override({"data.validation": fresh.data.validation if search else 0})
    return base.override(request.settings())


def _unseen_by(
    version: ModelVersion, champion: Recommender, source: Source, cut: Holdout, policy: Policy
) -> Holdout:
    """`cut` without the events that the champion has trained on."""
    tags = version.tags
    if tags.get(TIMED) != str(cut.timed):
        raise InputError(
            f"It cannot be told which events version {version.version} has trained on: it was not registered "
            "by `gpan retrain`, or only one of its data and this data has times. Retrain under a new name."
        )
    if champion.trained_on["fingerprint"] == cut.fingerprint and tags[HOLDOUT] == str(cut.examples):
        return cut  # its own holdout
    return source.holdout(policy.holdout, policy.window_ns(), int(tags[UNTIL]))


def _described(search: Search | None) -> object:
    return search and [
        search.trials,
        search.time_budget,
        search.space and read_yaml(Path(search.space), "search space"),
    ]


def _lag(version: ModelVersion | None, cut: Holdout) -> str | None:
    if not version or version.tags.get(TIMED) != str(cut.timed):
        return None
    behind = max(0, cut.latest - int(version.tags[UNTIL]))
    return f"{pd.Timedelta(behind) / pd.Timedelta(hours=1):,.1f} hours" if cut.timed else f"{behind:,} events"
