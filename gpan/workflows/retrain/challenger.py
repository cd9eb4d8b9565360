"""One challenger: trained, judged against the champion, registered, and promoted if it passes."""

from dataclasses import dataclass, replace
from typing import Any

import gpan.workflows.retrain.gate as gate
from gpan.core.config import RunConfig
from gpan.core.dataset import Dataset
from gpan.core.progress import Progress
from gpan.serving.loading import load_recommender
from gpan.tracking.models import MODEL
from gpan.tracking.registry import CHOICES, DECIDED_BY, INPUT, PASSED, REASON, REPLACES, Registry
from gpan.tracking.store import Run
from gpan.workflows.baselines import fit_baseline
from gpan.workflows.request import Request, SearchOptions
from gpan.workflows.result import Result
from gpan.workflows.retrain.carried_settings import CarriedSettings
from gpan.workflows.retrain.champion import Champion
from gpan.workflows.retrain.comparison import Comparison
from gpan.workflows.retrain.policy import DecisionCode, RetrainPolicy, Verdict
from gpan.workflows.train import train


@dataclass(frozen=True)
class ChallengerEvaluation:
    run: Run
    registry: Registry
    champion: Champion | None
    newest_at_start: int
    comparison: Comparison
    data: Dataset[Any]
    """The holdout, and all before it as the training part."""
    policy: RetrainPolicy
    input: str
    """A digest of the data and the settings."""

    def decide(
        self,
        request: Request,
        choices: CarriedSettings,
        config: RunConfig,
        search: SearchOptions | None,
        progress: Progress,
    ) -> tuple[Verdict, int, Champion | None]:
        """The verdict, the challenger's version, and the champion afterwards."""
        champion = self.champion
        name = f"challenger-of-{champion.number}" if champion else "challenger"
        fixed = {key: value for key, value in choices.chosen.items() if key not in request.from_file()}
        request = replace(request, name=name, base=config)
        request = replace(request, overrides={**fixed, **request.overrides})  # a search leaves them alone
        address = str(self._train(request, search, progress).model_uri)
        # Judged on the outcomes that were stored with it, so the model that is promoted is known to load.
        challenger = load_recommender(address, patient=True)
        assert challenger.record and challenger.record.holdout
        task, outcomes, rival = challenger.model.task, challenger.record.holdout[1], self.comparison.champion
        verdict = gate.judge(
            task,
            outcomes,
            {
                name: fit_baseline(name, self.data)[0].evaluate_per_example(self.data.test)
                for name in task.must_beat
            },
            rival and replace(rival, units=outcomes.units),
            task.margin if self.policy.margin is None else self.policy.margin,
        )
        self.run.log(tags={MODEL: address})
        self.run.store.flush()
        choices, passed = (
            choices.with_search_results(config, challenger.model.config),
            verdict.code == DecisionCode.PROMOTED,
        )
        tags = {
            PASSED: passed,
            REASON: verdict.reason,
            DECIDED_BY: self.run.id,
            INPUT: self.input,
            CHOICES: choices,
        }
        version = self.registry.register(address, tags | ({REPLACES: champion.number} if champion else {}))
        number = int(version.version)
        if not passed:
            return verdict, number, champion
        if hold := self.registry.hold():
            lift = f"gpan promote {self.registry.name} {number}"
            why = f"The challenger passed, but {hold}. `{lift}` promotes it and lifts the hold."
            return replace(verdict, code=DecisionCode.HELD, reason=why), number, Champion.of(self.registry)
        if self.registry.promote(version, champion.version if champion else None, self.newest_at_start):
            return verdict, number, Champion(version, challenger, choices)
        why = "The challenger passed, but another run or a promotion by hand got to the champion first."
        return replace(verdict, code=DecisionCode.OVERLAPPED, reason=why), number, Champion.of(self.registry)

    def _train(self, request: Request, search: SearchOptions | None, progress: Progress) -> Result:
        if search:
            from gpan.workflows.tune.workflow import tune  # only a search needs Ray Tune

            return tune(request, search, progress, self.run)
        warm = self.policy.window is not None if self.policy.warm is None else self.policy.warm
        earlier = self.comparison.start if warm else None
        same_kind = earlier and earlier.model.config.name == request.run_config().name
        return train(request, progress, self.run, earlier if same_kind else None)
