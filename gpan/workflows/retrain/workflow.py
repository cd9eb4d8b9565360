"""Scheduled retraining: train on the latest data, register the result, and promote it if it passes."""

import json
import re
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from gpan.catalog.models import configure, model_class, short_name
from gpan.catalog.names import tasks_of
from gpan.core.config import RunConfig, Value
from gpan.core.dataset import DataReport, Dataset
from gpan.core.errors import InputError
from gpan.core.metrics import Metrics
from gpan.core.model import Model
from gpan.core.task import GateScores
from gpan.distributed.parsing import load_log
from gpan.events.learned import EventKeys, LearnedEvents
from gpan.serving.loading import load_recommender
from gpan.tracking.models import MODEL
from gpan.tracking.registry import CHOICES, DECIDED_BY, INPUT, PASSED, REASON, REPLACES, Registry, Version
from gpan.tracking.store import Run, TrackingStore
from gpan.training.progress import Progress
from gpan.workflows.baselines import fit_baseline
from gpan.workflows.evaluate import without_test_part
from gpan.workflows.request import DataSource, Request
from gpan.workflows.result import Result
from gpan.workflows.retrain.champion import VALIDATION, CarriedSettings, Champion
from gpan.workflows.retrain.data_checks import Comparison, check_dropped_rows, check_item_table, compare
from gpan.workflows.retrain.gate import Decision, DecisionCode, RetrainPolicy, Verdict, check_lists, judge
from gpan.workflows.runs import active_run, identity, locked_registry, new_run
from gpan.workflows.train import train
from gpan.workflows.tune.default_space import space_entries
from gpan.workflows.tune.options import SearchOptions

EARLIEST_DATE = 10**17
"""Times before 1973 are read as seconds from an unknown start, and so have no age."""


def retrain(
    name: str, request: Request, search: SearchOptions | None, policy: RetrainPolicy, progress: Progress
) -> Decision:
    """Run `gpan retrain`. An empty `request.model` means the champion's, or else one that suits the data."""
    with locked_registry(name) as registry:
        store = registry.store
        _close_abandoned(store, name)
        registry.check_source()
        versions, champion = registry.versions(), Champion.of(registry)
        if request.columns is None and champion and champion.settings and champion.settings.columns:
            request = replace(request, columns=champion.settings.columns)
            progress.message(f"Kept from version {champion.number}: --columns {request.columns}")
        if not (request.model or (champion and champion.settings)):
            request = request.with_model(progress, registry.forgotten())
        settings, config = _resolve_settings(request, champion, search, policy)
        log = load_log(
            request.data, without_test_part(config), columns=request.columns, forgotten=registry.forgotten()
        )
        age, max_age = _data_age(log.events), policy.max_age_seconds()
        if max_age and age is None:
            raise InputError(f"--max-age needs dates, and {log.name} has none.")
        comparison = compare(log, champion, policy)
        holdout = comparison.holdout
        inherited = champion.recommender.items if champion and champion.recommender else None
        items = request.item_table(log, config) or inherited
        source = DataSource(holdout.log, holdout, items) if holdout.units else DataSource(log, items=items)
        without_validation = config.override({VALIDATION: 0})
        data = source.split(without_validation)
        failure = damage = None
        if champion and champion.recommender and not policy.accept_change:
            if learned := champion.learned(log.events):
                new = int(learned.new_among(log.events).sum())
                failure = check_dropped_rows(data.report, without_validation, champion.recommender, new)
            if items and inherited and items is not inherited:
                damage = check_item_table(items, inherited, log.rows.item_ids)
        if max_age and age and age > max_age:
            reason = (
                f"The data's last event is {_format_hours(age)} old, and --max-age allows {policy.max_age}."
            )
            failure = failure or Verdict(DecisionCode.STALE_DATA, reason)

        flags = {key: value for key, value in asdict(policy).items() if key != "max_age"}
        inputs = log.fingerprint, log.events.digest, config.flat(), _search_identity(search), flags
        digest = identity(*inputs, *([items.digest] if items else []))
        run = _retraining_run(store, f"{name}-{digest[:10]}", log.fingerprint)
        with active_run(
            run, config.flat(), data.report, {"model": config.name, "registered_name": name, **flags}
        ):
            monitoring = _data_health(data.report, comparison)
            number = None
            verdict = (
                failure or _check_unchanged(versions, champion, digest, run) or damage or comparison.refusal
            )
            if champion and champion.version.tags.get(DECIDED_BY) == run.id:  # it died just after promoting
                number = champion.number
                verdict = Verdict(DecisionCode.PROMOTED, champion.version.tags[REASON])
            elif not verdict:
                newest = max((int(version.version) for version in versions), default=0)
                evaluation = ChallengerEvaluation(
                    run, registry, champion, newest, comparison, data, policy, digest
                )
                request = replace(request, model=config.qualified_name, prepared=source)
                search = search and replace(search, suggestions=_last_finalists(store, name, config))
                verdict, number, champion = evaluation.decide(request, settings, config, search, progress)
                monitoring["holdout/examples"] = len(holdout.positions)
            decision = Decision(
                verdict.code == DecisionCode.PROMOTED,
                verdict.code,
                number,
                verdict.reason + " Nothing was trained." * (number is None),
                champion.number if champion else None,
                run.id,
                *_lag(log.events, champion.learned(log.events) if champion else None),
                age,
                verdict.evidence | monitoring,
            )
            _log_decision(run, decision)
    return decision


def _resolve_settings(
    request: Request, champion: Champion | None, search: SearchOptions | None, policy: RetrainPolicy
) -> tuple[CarriedSettings, RunConfig]:
    """The champion's settings with the request's on top, and their config. Only a search has validation."""
    inherited = champion and champion.settings
    task = model_class(inherited.model).task.name if inherited else None
    model = inherited.model if inherited and not request.model else request.model
    model = replace(request, model=model).in_its_task(task if task in tasks_of(model) else None).model
    if task and model_class(model).task.name != task:
        raise InputError(f"The champion is a model for {task}, and {short_name(model)} is not.")
    settings = (inherited or CarriedSettings(model)).with_request(
        replace(request, model=model), search=bool(search)
    )
    is_warm = policy.starts_warm and not search
    config = settings.config(champion.width_for(settings, is_warm) if champion and not request.preset else {})
    share = request.settings().get(VALIDATION, config.data.validation) if search else 0
    return settings, config.override({VALIDATION: share})


def _search_identity(search: SearchOptions | None) -> object:
    """The search options that count towards a retraining's input digest."""
    space = search and search.space and space_entries(search.space, "")
    return search and [search.trials, search.time_budget, space, *filter(None, [search.networks])]


def _retrainings(store: TrackingStore, name: str, status: str) -> list[Run]:
    """Those of the registered model `name`, oldest first."""
    runs = store.find(role="retrain", status=status)
    return [run for run in runs if re.fullmatch(rf"{re.escape(name)}-[0-9a-f]{{10}}", run.name)]


def _last_finalists(store: TrackingStore, name: str, config: RunConfig) -> list[dict[str, Value]]:
    """The best settings of the latest search that a retraining of this model made, promoted or not."""
    from gpan.workflows.tune.trial_records import best_params  # only a search needs Optuna

    for retraining in reversed(_retrainings(store, name, "FINISHED")):
        for search in store.find(parent=retraining.id, role="search", status="FINISHED"):
            if search.snapshot.data.params["model"] == config.name:
                return best_params(search)
    return []


def _close_abandoned(store: TrackingStore, name: str) -> None:
    """End the runs of retrainings that were killed. One that is resumed opens again."""
    runs = _retrainings(store, name, "RUNNING")
    for run in runs:
        runs += store.find(parent=run.id, status="RUNNING")
        run.end("interrupted")


def _retraining_run(store: TrackingStore, name: str, fingerprint: str) -> Run:
    """Resume the unfinished run of this name, which means the same input, or else create a run."""
    earlier = store.find(name=name)
    if earlier and earlier[-1].outcome != "finished":
        return earlier[-1]
    return new_run(store, name, "retrain", {"data.fingerprint": fingerprint})


def _check_unchanged(
    versions: Sequence[Version], champion: Champion | None, digest: str, run: Run
) -> Verdict | None:
    """An UNCHANGED verdict if a version was already trained on this input and its verdict still applies."""
    for version in reversed(versions):
        tags = version.tags
        still_valid = (
            champion.recommender if champion else tags.get(PASSED) == "False" and REPLACES not in tags
        )
        if tags.get(INPUT) == digest and tags.get(DECIDED_BY) != run.id and still_valid:
            reason = (
                f"The data and the config are unchanged since version {version.version}. Then: {tags[REASON]}"
            )
            return Verdict(DecisionCode.UNCHANGED, reason)
    return None


def _log_decision(run: Run, decision: Decision) -> None:
    numbers = {"lag_seconds": decision.lag_seconds, "data_age_seconds": decision.data_age_seconds}
    present = {name: value for name, value in numbers.items() if value is not None}
    tags = {"gpan.promoted": decision.promoted, "gpan.decision": decision.decision, "gpan.lag": decision.lag}
    run.log(
        decision.metrics | present | {"promoted": float(decision.promoted)},
        tags=tags | {REASON: decision.reason},
    )
    action = f"Promoted version {decision.version}" if decision.promoted else "Promoted nothing"
    run.describe(f"{action}. {decision.reason}")
    run.log_text("decision.json", json.dumps(asdict(decision), indent=2))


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
            code = DecisionCode.HELD
            reason = f"The challenger passed, but {hold}. `{command}` promotes it and lifts the hold."
        elif self.registry.promote(version, champion.version if champion else None, self.newest_at_start):
            return verdict, number, Champion(version, challenger, settings)
        else:
            code = DecisionCode.OVERLAPPED
            reason = (
                "The challenger passed, but another run or a promotion by hand got to the champion first."
            )
        return Verdict(code, reason, verdict.evidence), number, Champion.of(self.registry)

    def _judge(self, model: Model[Any], scores: GateScores) -> Verdict:
        task, champion, units = model.task, self.comparison.champion_scores, scores.objective.units

        def baseline(name: str) -> GateScores:
            return task.gate_scores(fit_baseline(name, self.data)[0].evaluate(self.data.test))

        verdict = judge(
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
        return check_lists(verdict, metric, scores.lists, references, ranks=task.ranks(model))

    def _train(self, request: Request, search: SearchOptions | None, progress: Progress) -> Result:
        if search:
            from gpan.workflows.tune.workflow import tune  # only a search needs Ray Tune

            return tune(request, search, progress, self.run)
        initial = self.comparison.warm_start_from if self.policy.starts_warm else None
        same_model = initial and initial.model.config.qualified_name == request.model
        return train(request, progress, self.run, initial if same_model else None)


def _data_health(report: DataReport, comparison: Comparison) -> Metrics:
    """The log's row counts, rows dropped by each cleaning rule, and share of items new to the champion."""
    cleaned = {f"log/{rule.replace(' ', '_')}": rows for rule, rows in report.cleaned.items()}
    metrics: Metrics = {"log/rows": report.rows, **cleaned, "log/repeats": report.repeats}
    if comparison.champion_scores:
        metrics["log/unknown_items"] = comparison.champion_scores.objective.unknown_items
    return metrics


def _data_age(events: EventKeys) -> float | None:
    """Seconds since the last event, or None if the log has no dates."""
    return time.time() - events.latest / 1e9 if events.timed and events.latest > EARLIEST_DATE else None


def _lag(events: EventKeys, learned: LearnedEvents | None) -> tuple[str | None, float | None]:
    """How far the champion's data ends before the log's: as text, and in seconds if there are times."""
    if not learned:
        return None, None
    if not events.timed:
        return f"{(~learned.contains(events)).sum():,} events", None
    seconds = (events.latest - learned.until) / 1e9
    return _format_hours(seconds), seconds


def _format_hours(seconds: float) -> str:
    return f"{seconds / 3600:,.1f} hours"
