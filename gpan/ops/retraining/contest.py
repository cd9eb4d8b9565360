"""One challenger against the champion, on events that neither has trained on."""

from dataclasses import dataclass, replace

import pandas as pd
from mlflow.entities.model_registry import ModelVersion

from gpan.core.config import RunConfig
from gpan.core.contracts import Metrics
from gpan.core.holdout import Cut, Holdout
from gpan.core.intervals import Outcomes
from gpan.ops.evaluate import Result, fit_baseline
from gpan.ops.progress import Progress
from gpan.ops.references import MODEL, load_recommender
from gpan.ops.request import Request, Search
from gpan.ops.retraining import gate
from gpan.ops.retraining.policy import Decision, Policy
from gpan.ops.retraining.registry import PASSED, REPLACES, Registry
from gpan.ops.tracking import Run
from gpan.ops.train import train
from gpan.recommender import Recommender

REASON, DECIDED_BY = "gpan.reason", "gpan.decision_run"


@dataclass(frozen=True)
class Champion:
    version: ModelVersion
    saved: Recommender

    @classmethod
    def of(cls, registry: Registry) -> "Champion | None":
        version = registry.champion()
        return (
            cls(version, load_recommender(f"models:/{registry.name}/{version.version}")) if version else None
        )

    @property
    def number(self) -> int:
        return int(self.version.version)

    def lag(self, now: Cut) -> str:
        behind = max(0, now.latest - self.saved.trained_on["cut"]["trained_until"])
        return (
            f"{pd.Timedelta(behind) / pd.Timedelta(hours=1):,.1f} hours"
            if now.timed
            else f"{behind:,} events"
        )


@dataclass(frozen=True)
class Contest:
    run: Run
    registry: Registry
    champion: Champion | None
    newest_at_start: int
    held: Holdout
    policy: Policy

    def decide(
        self, request: Request, config: RunConfig, search: Search | None, progress: Progress
    ) -> Decision:
        champion = self.champion
        if champion and champion.version.tags.get(DECIDED_BY) == self.run.id:  # it died just after promoting
            return self._decision(champion, champion.version.tags[REASON], champion.number)
        if champion and (why := self._not_worth_training(champion)):
            return self._decision(champion, f"Nothing was trained: {why}")
        name = f"challenger-of-{champion.number}" if champion else "challenger"
        request = replace(request, name=name, base=config, prepared=self.held)
        return self._judge(self._train(request, search, progress))

    def _not_worth_training(self, champion: Champion) -> str | None:
        now, then = self.held.cut, Cut(**champion.saved.trained_on["cut"])
        if not now.examples:
            return (
                "the data has no event later than those the champion trained on, so nothing can be compared."
            )
        usual = then.rows if then.window == now.window else 0
        why = (
            None
            if self.policy.accept_change
            else gate.collapse(now.rows, usual, self._outcomes(champion.saved))
        )
        return why and f"{why}. If that is meant, run once with --accept-change."

    def _train(self, request: Request, search: Search | None, progress: Progress) -> Result:
        if search:
            from gpan.ops.tune import tune  # only a search needs Ray Tune

            return tune(request, search, progress, self.run)
        warm = self.policy.window is not None if self.policy.warm is None else self.policy.warm
        earlier = self.champion.saved if warm and self.champion else None
        same_kind = earlier and earlier.model.config.name == request.run_config().name
        return train(request, progress, self.run, earlier if same_kind else None)

    def _judge(self, trained: Result) -> Decision:
        """Judge the model as it was stored: the one promoted is the one that was measured."""
        address, champion = str(trained.model_uri), self.champion
        challenger = load_recommender(address)
        task, data = challenger.model.task, self.held.split(challenger.model.config)
        verdict = gate.judge(
            task,
            self._outcomes(challenger),
            {name: fit_baseline(name, data)[0].outcomes(data.test) for name in task.must_beat},
            self._outcomes(champion.saved) if champion else None,
            task.margin if self.policy.margin is None else self.policy.margin,
        )
        self.run.log(
            evidence := verdict.evidence | {"holdout/examples": self.held.cut.examples}, tags={MODEL: address}
        )
        self.run.store.flush()
        tags = {PASSED: verdict.passed, REASON: verdict.reason, DECIDED_BY: self.run.id}
        version = self.registry.register(address, tags | ({REPLACES: champion.number} if champion else {}))
        reason = verdict.reason
        if verdict.passed and self.registry.promote(
            version, champion.version if champion else None, self.newest_at_start
        ):
            champion = Champion(version, challenger)
        elif verdict.passed:
            reason = "The challenger passed, but another run or a rollback got to the champion first."
            champion = Champion.of(self.registry)
        return self._decision(champion, reason, int(version.version), evidence)

    def _decision(
        self,
        champion: Champion | None,
        reason: str,
        version: int | None = None,
        evidence: Metrics | None = None,
    ) -> Decision:
        number, lag = (champion.number, champion.lag(self.held.cut)) if champion else (None, None)
        return Decision(
            version is not None and version == number,
            version,
            reason,
            number,
            self.run.id,
            lag,
            evidence or {},
        )

    def _outcomes(self, saved: Recommender) -> Outcomes:
        return saved.model.outcomes(self.held.split(saved.model.config, saved.vocabularies).test)
