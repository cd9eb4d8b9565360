"""One challenger: trained, judged against the champion, registered, and promoted if it passes."""

from dataclasses import dataclass, replace
from typing import Any

import gpan.workflows.retrain.gate as gate
from gpan.catalog.models import configure
from gpan.core.config import RunConfig
from gpan.core.dataset import Dataset
from gpan.core.model import Model
from gpan.core.task import GateScores
from gpan.serving.loading import load_recommender
from gpan.tracking.models import MODEL
from gpan.tracking.registry import CHOICES, DECIDED_BY, INPUT, PASSED, REASON, REPLACES, Registry
from gpan.tracking.store import Run
from gpan.training.progress import Progress
from gpan.workflows.baselines import fit_baseline
from gpan.workflows.request import Request
from gpan.workflows.result import Result
from gpan.workflows.retrain.carried_settings import CarriedSettings
from gpan.workflows.retrain.champion import Champion
from gpan.workflows.retrain.comparison import Comparison
from gpan.workflows.retrain.policy import DecisionCode, RetrainPolicy, Verdict
from gpan.workflows.train import train
from gpan.workflows.tune.options import SearchOptions


@dataclass(frozen=True)
class ChallengerEvaluation:
    """Trains one retraining's challenger, and compares it with the champion and the baselines."""

    run: Run
    registry: Registry
    champion: Champion | None
    newest_at_start: int
    """The highest registered version when this run started, to detect overlapping runs."""
    comparison: Comparison
    data: Dataset[Any]
    """The holdout, and all before it as the training part."""
    policy: RetrainPolicy
    input_digest: str
    """A digest of the data and the settings."""

    def decide(
        self,
        request: Request,
        settings: CarriedSettings,
        config: RunConfig,
        search: SearchOptions | None,
        progress: Progress,
    ) -> tuple[Verdict, int, Champion | None]:
        """Train, gate and register the challenger. Returns the verdict, its version and the champion now."""
        champion = self.champion
        name = f"challenger-of-{champion.number}" if champion else "challenger"
        fixed = {key: value for key, value in settings.chosen.items() if key not in request.file_settings()}
        request = replace(request, name=name, base=config, preset=settings.preset)
        request = replace(request, overrides={**fixed, **request.overrides})  # a search leaves them alone
        address = str((result := self._train(request, search, progress)).model_uri)
        # Judge it on the scores stored with it, which also proves that the saved model loads.
        challenger = load_recommender(address, wait_for_store=True)
        assert challenger.record and challenger.record.holdout
        verdict = self._judge(challenger.model, challenger.record.holdout[1])
        self.run.log(tags={MODEL: address})
        self.run.store.flush()
        if search:
            winner = configure(config.qualified_name, result.config)
            settings = settings.with_search_results(config, winner, challenger.model.config)
        passed = verdict.code == DecisionCode.PROMOTED
        tags = {
            PASSED: passed,
            REASON: verdict.reason,
            DECIDED_BY: self.run.id,
            INPUT: self.input_digest,
            CHOICES: settings,
        }
        version = self.registry.register(address, tags | ({REPLACES: champion.number} if champion else {}))
        number = int(version.version)
        command = f"gpan promote {self.registry.name} {number}"
        if not passed:
            reason = f"{verdict.reason} `{command}` promotes it all the same."
            return replace(verdict, reason=reason), number, champion
        if hold := self.registry.hold():
            reason = f"The challenger passed, but {hold}. `{command}` promotes it and lifts the hold."
            return replace(verdict, code=DecisionCode.HELD, reason=reason), number, Champion.of(self.registry)
        if self.registry.promote(version, champion.version if champion else None, self.newest_at_start):
            return verdict, number, Champion(version, challenger, settings)
        reason = "The challenger passed, but another run or a promotion by hand got to the champion first."
        return (
            replace(verdict, code=DecisionCode.OVERLAPPED, reason=reason),
            number,
            Champion.of(self.registry),
        )

    def _judge(self, model: Model[Any], scores: GateScores) -> Verdict:
        task, champion, units = model.task, self.comparison.champion_scores, scores.objective.units

        def baseline(name: str) -> GateScores:
            return task.gate_scores(fit_baseline(name, self.data)[0].evaluate(self.data.test))

        verdict = gate.judge(
            task,
            scores.objective,
            {name: baseline(name).objective for name in task.must_beat},
            replace(champion.objective, units=units) if champion else None,
            task.margin if self.policy.margin is None else self.policy.margin,
        )
        if not (task.list_check and scores.lists):
            return verdict
        metric, rival = task.list_check
        lists = {rival: baseline(rival).lists, "champion": champion and champion.lists}
        references = {name: replace(found, units=units) for name, found in lists.items() if found}
        return gate.check_lists(verdict, metric, scores.lists, references, ranks=task.ranks(model))

    def _train(self, request: Request, search: SearchOptions | None, progress: Progress) -> Result:
        if search:
            from gpan.workflows.tune.workflow import tune  # only a search needs Ray Tune

            return tune(request, search, progress, self.run)
        warm = self.policy.window is not None if self.policy.warm is None else self.policy.warm
        initial = self.comparison.warm_start_from if warm else None
        same_model = initial and initial.model.config.qualified_name == request.model
        return train(request, progress, self.run, initial if same_model else None)
