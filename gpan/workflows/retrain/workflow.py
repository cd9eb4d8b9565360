"""Scheduled retraining: train on the latest data, register the result, and promote it if it passes."""

import json
import re
from collections.abc import Sequence
from dataclasses import asdict, replace

from gpan.catalog.models import model_class, short_name
from gpan.catalog.names import tasks_of
from gpan.core.config import RunConfig, Value
from gpan.core.errors import InputError
from gpan.distributed.parsing import load_log
from gpan.tracking.registry import DECIDED_BY, INPUT, PASSED, REASON, REPLACES, Registry, Version
from gpan.tracking.store import Run, TrackingStore
from gpan.training.progress import Progress
from gpan.workflows.data_source import DataSource
from gpan.workflows.evaluate import without_test_part
from gpan.workflows.request import Request, validate_name
from gpan.workflows.retrain.carried_settings import VALIDATION, CarriedSettings
from gpan.workflows.retrain.challenger import ChallengerEvaluation
from gpan.workflows.retrain.champion import Champion
from gpan.workflows.retrain.comparison import compare
from gpan.workflows.retrain.data_checks import check_dropped_rows, check_item_table
from gpan.workflows.retrain.health import data_age, data_health, format_hours, lag
from gpan.workflows.retrain.policy import Decision, DecisionCode, RetrainPolicy, Verdict
from gpan.workflows.runs import active_run, identity, new_run, run_lock
from gpan.workflows.tune.default_space import space_entries
from gpan.workflows.tune.options import SearchOptions


def retrain(
    name: str, request: Request, search: SearchOptions | None, policy: RetrainPolicy, progress: Progress
) -> Decision:
    """Run `gpan retrain`. An empty `request.model` means the champion's, or else one that suits the data."""
    with run_lock(f"retrain-{validate_name(name)}", None) as store:
        _close_abandoned(store, name)
        registry = Registry(store, name)
        registry.check_source()
        versions, champion = registry.versions(), Champion.of(registry)
        if request.columns is None and champion and champion.settings and champion.settings.columns:
            request = replace(request, columns=champion.settings.columns)
            progress.message(f"Kept from version {champion.number}: --columns {request.columns}")
        if not (request.model or (champion and champion.settings)):
            request = request.with_model(progress, registry.forgotten())
        settings, config = _resolve_settings(request, champion, search)
        log = load_log(
            request.data, without_test_part(config), columns=request.columns, forgotten=registry.forgotten()
        )
        age, max_age = data_age(log.events), policy.max_age_seconds()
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
                f"The data's last event is {format_hours(age)} old, and --max-age allows {policy.max_age}."
            )
            failure = failure or Verdict(DecisionCode.STALE_DATA, reason)

        flags = {key: value for key, value in asdict(policy).items() if key != "max_age"}
        inputs = log.fingerprint, log.events.digest, config.flat(), _search_identity(search), flags
        digest = identity(*inputs, *([items.digest] if items else []))
        run = _retraining_run(store, f"{name}-{digest[:10]}", log.fingerprint)
        with active_run(
            run, config.flat(), data.report, {"model": config.name, "registered_name": name, **flags}
        ):
            monitoring = data_health(data.report, comparison)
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
                *lag(log.events, champion.learned(log.events) if champion else None),
                age,
                verdict.evidence | monitoring,
            )
            _log_decision(run, decision)
    return decision


def _resolve_settings(
    request: Request, champion: Champion | None, search: SearchOptions | None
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
    config = settings.config()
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
