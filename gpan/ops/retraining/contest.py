"""One challenger: trained, judged against the champion, registered, and promoted if it passes."""

from dataclasses import dataclass, replace
from typing import Any

from gpan.core.config import RunConfig
from gpan.core.dataset import Dataset
from gpan.ops.evaluate import Result, fit_baseline
from gpan.ops.progress import Progress
from gpan.ops.references import MODEL, load_recommender
from gpan.ops.request import Request, Search
from gpan.ops.retraining import gate
from gpan.ops.retraining.champion import Champion
from gpan.ops.retraining.choices import Choices
from gpan.ops.retraining.comparison import Comparison
from gpan.ops.retraining.policy import Code, Policy, Verdict
from gpan.ops.retraining.registry import CHOICES, DECIDED_BY, INPUT, PASSED, REASON, REPLACES, Registry
from gpan.ops.tracking import Run
from gpan.ops.train import train


@dataclass(frozen=True)
class Contest:
    run: Run
    registry: Registry
    champion: Champion | None
    newest_at_start: int
    comparison: Comparison
    data: Dataset[Any]
    """The holdout, and all before it as the training part."""
    policy: Policy
    input: str
    """A digest of the data and the settings."""

    def decide(
        self, request: Request, choices: Choices, config: RunConfig, search: Search | None, progress: Progress
    ) -> tuple[Verdict, int, Champion | None]:
        """The verdict, the challenger's version, and the champion afterwards."""
        champion = self.champion
        name = f"challenger-of-{champion.number}" if champion else "challenger"
        fixed = {key: value for key, value in choices.chosen.items() if key not in request.from_file()}
        request = replace(request, name=name, base=config, prepared=self.comparison.held)
        request = replace(request, overrides={**fixed, **request.overrides})  # a search leaves them alone
        address = str(self._train(request, search, progress).model_uri)
        # Judged on the outcomes that were stored with it, so the model that is promoted is known to load.
        challenger = load_recommender(address, patient=True)
        assert challenger.record and challenger.record.holdout
        task, outcomes, rival = challenger.model.task, challenger.record.holdout[1], self.comparison.champion
        verdict = gate.judge(
            task,
            outcomes,
            {name: fit_baseline(name, self.data)[0].outcomes(self.data.test) for name in task.must_beat},
            rival and replace(rival, units=outcomes.units),
            task.margin if self.policy.margin is None else self.policy.margin,
        )
        self.run.log(tags={MODEL: address})
        self.run.store.flush()
        choices, passed = choices.with_finds(config, challenger.model.config), verdict.code == Code.PROMOTED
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
            return replace(verdict, code=Code.HELD, reason=why), number, Champion.of(self.registry)
        if self.registry.promote(version, champion.version if champion else None, self.newest_at_start):
            return verdict, number, Champion(version, challenger, choices)
        why = "The challenger passed, but another run or a promotion by hand got to the champion first."
        return replace(verdict, code=Code.OVERLAPPED, reason=why), number, Champion.of(self.registry)

    def _train(self, request: Request, search: Search | None, progress: Progress) -> Result:
        if search:
            from gpan.ops.tune import tune  # only a search needs Ray Tune

            return tune(request, search, progress, self.run)
        warm = self.policy.window is not None if self.policy.warm is None else self.policy.warm
        earlier = self.comparison.start if warm else None
        same_kind = earlier and earlier.model.config.name == request.run_config().name
        return train(request, progress, self.run, earlier if same_kind else None)
