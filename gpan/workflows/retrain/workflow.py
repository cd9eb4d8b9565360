"""Scheduled retraining: train on the latest data, register the result, and promote it if it passes."""

import json
import re
from collections.abc import Sequence
from dataclasses import asdict, replace

from gpan.catalog.data import infer_task
from gpan.catalog.models import model_class
from gpan.catalog.names import MAIN_MODEL
from gpan.core.config import RunConfig
from gpan.core.errors import InputError
from gpan.core.progress import Progress
from gpan.distributed.parsing import load_log
from gpan.tracking.registry import DECIDED_BY, INPUT, PASSED, REASON, REPLACES, Registry, Version
from gpan.tracking.store import Run, TrackingStore
from gpan.workflows.data_source import DataSource
from gpan.workflows.evaluate import without_test_part
from gpan.workflows.request import Request, SearchOptions, checked_name
from gpan.workflows.retrain.carried_settings import VALIDATION, CarriedSettings
from gpan.workflows.retrain.challenger import ChallengerEvaluation
from gpan.workflows.retrain.champion import Champion
from gpan.workflows.retrain.comparison import compare
from gpan.workflows.retrain.health import data_age, health, hours, lag
from gpan.workflows.retrain.policy import Decision, DecisionCode, RetrainPolicy, Verdict
from gpan.workflows.runs import active_run, identity, new_run, run_lock
from gpan.workflows.tune.default_space import space_entries


def retrain(
    name: str, request: Request, search: SearchOptions | None, policy: RetrainPolicy, progress: Progress
) -> Decision:
    """With an empty `request.model`: the champion's kind of model, or else the main one for the data."""
    with run_lock(f"retrain-{checked_name(name)}", None) as store:
        _close_abandoned(store, name)
        registry = Registry(store, name)
        versions, champion = registry.versions(), Champion.of(registry)
        choices, config = _settings(request, champion, search)
        log = load_log(request.data, without_test_part(config), columns=request.columns)
        age, most_age = data_age(log.events), policy.max_age_seconds()
        if most_age and age is None:
            raise InputError(f"--max-age needs dates, and {log.name} has none.")
        comparison = compare(log, champion, policy)
        held = comparison.held
        source = DataSource(held.log, held) if held.units else DataSource(log)
        data = source.split(config.override({VALIDATION: 0}))

        flags = {key: value for key, value in asdict(policy).items() if key != "max_age"}
        digest = identity(log.fingerprint, log.events.digest, config.flat(), _searched(search), flags)
        run = _tonights_run(store, f"{name}-{digest[:10]}", log.fingerprint)
        with active_run(
            run, config.flat(), data.report, {"model": config.name, "registered_name": name, **flags}
        ):
            watched = health(data.report, comparison)
            number, verdict = None, _unchanged(versions, champion, digest, run) or comparison.refusal
            if champion and champion.version.tags.get(DECIDED_BY) == run.id:  # it died just after promoting
                number, verdict = (
                    champion.number,
                    Verdict(DecisionCode.PROMOTED, champion.version.tags[REASON]),
                )
            elif most_age and age and age > most_age:
                why = f"The data's last event is {hours(age)} old, and --max-age allows {policy.max_age}."
                verdict = Verdict(DecisionCode.STALE_DATA, why)
            elif not verdict:
                newest = max((int(version.version) for version in versions), default=0)
                contest = ChallengerEvaluation(
                    run, registry, champion, newest, comparison, data, policy, digest
                )
                request = replace(request, model=config.name, prepared=source)
                verdict, number, champion = contest.decide(request, choices, config, search, progress)
                watched["holdout/examples"] = len(held.positions)
            decision = Decision(
                verdict.code == DecisionCode.PROMOTED,
                verdict.code,
                number,
                verdict.reason + " Nothing was trained." * (number is None),
                champion.number if champion else None,
                run.id,
                *lag(log.events, champion.learned(log.events) if champion else None),
                age,
                verdict.evidence | watched,
            )
            _record(run, decision)
    return decision


def _settings(
    request: Request, champion: Champion | None, search: SearchOptions | None
) -> tuple[CarriedSettings, RunConfig]:
    """The champion's choices with tonight's, and their config. Only a search sets validation aside."""
    kept = champion and champion.choices
    model = request.model or (kept.model if kept else MAIN_MODEL[infer_task(request.data, request.columns)])
    if kept and (task := model_class(kept.model).task) is not model_class(model).task:
        raise InputError(f"The champion is a model for {task.name}, and {model} is not.")
    choices = (kept or CarriedSettings(model)).with_request(
        replace(request, model=model), search=bool(search)
    )
    config = choices.config()
    share = request.settings().get(VALIDATION, config.data.validation) if search else 0
    return choices, config.override({VALIDATION: share})


def _searched(search: SearchOptions | None) -> object:
    space = search and search.space and space_entries(search.space, "")
    return search and [search.trials, search.time_budget, space]


def _close_abandoned(store: TrackingStore, name: str) -> None:
    """End the runs of retrainings that were killed. One that is resumed opens again."""
    running = store.find(role="retrain", status="RUNNING")
    runs = [run for run in running if re.fullmatch(rf"{re.escape(name)}-[0-9a-f]{{10}}", run.name)]
    for run in runs:
        runs += store.find(parent=run.id, status="RUNNING")
        run.end("interrupted")


def _tonights_run(store: TrackingStore, name: str, fingerprint: str) -> Run:
    """Every night has a run of its own, but the same input resumes one that was cut short."""
    earlier = store.find(name=name)
    if earlier and earlier[-1].outcome != "finished":
        return earlier[-1]
    return new_run(store, name, "retrain", {"data.fingerprint": fingerprint})


def _unchanged(
    versions: Sequence[Version], champion: Champion | None, digest: str, run: Run
) -> Verdict | None:
    """Whether a version was already made from this input, and its verdict still means something."""
    for version in reversed(versions):
        tags = version.tags
        stands = champion.saved if champion else tags.get(PASSED) == "False" and REPLACES not in tags
        if tags.get(INPUT) == digest and tags.get(DECIDED_BY) != run.id and stands:
            why = (
                f"The data and the config are unchanged since version {version.version}. Then: {tags[REASON]}"
            )
            return Verdict(DecisionCode.UNCHANGED, why)
    return None


def _record(run: Run, decision: Decision) -> None:
    numbers = {"lag_seconds": decision.lag_seconds, "data_age_seconds": decision.data_age_seconds}
    known = {name: value for name, value in numbers.items() if value is not None}
    words = {"gpan.promoted": decision.promoted, "gpan.decision": decision.decision, "gpan.lag": decision.lag}
    run.log(
        decision.metrics | known | {"promoted": float(decision.promoted)},
        tags=words | {REASON: decision.reason},
    )
    run.log_text("decision.json", json.dumps(asdict(decision), indent=2))
