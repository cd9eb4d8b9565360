"""Scheduled retraining: train on the latest data, register the result, and promote it if it passes."""

import json
import re
from collections.abc import Sequence
from contextlib import closing
from dataclasses import asdict, replace

from mlflow.entities.model_registry import ModelVersion

from gpan.catalog.data import infer_task
from gpan.catalog.models import MAIN_MODEL, model_kind
from gpan.core.config import RunConfig
from gpan.core.errors import InputError
from gpan.ops.evaluate import without_test_part
from gpan.ops.progress import Progress
from gpan.ops.reading import load_log
from gpan.ops.references import load_recommender
from gpan.ops.request import Request, Search, checked_name, identity, read_yaml
from gpan.ops.retraining.champion import Champion
from gpan.ops.retraining.choices import VALIDATION, Choices
from gpan.ops.retraining.comparison import compare
from gpan.ops.retraining.contest import Contest
from gpan.ops.retraining.health import data_age, health, hours, lag
from gpan.ops.retraining.policy import Code, Decision, Policy, Verdict
from gpan.ops.retraining.registry import DECIDED_BY, INPUT, PASSED, REASON, REPLACES, Registry
from gpan.ops.runs import claimed, new_run, working_on
from gpan.ops.tracking import Run, Store


def retrain(
    name: str, request: Request, search: Search | None, policy: Policy, progress: Progress
) -> Decision:
    """With an empty `request.model`: the champion's kind of model, or else the main one for the data."""
    with claimed(f"retrain-{checked_name(name)}", None) as store:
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
        data = (held.log if held.units else log).split(config.override({VALIDATION: 0}))

        flags = {key: value for key, value in asdict(policy).items() if key != "max_age"}
        digest = identity(log.fingerprint, log.events.digest, config.flat(), _searched(search), flags)
        run = _tonights_run(store, f"{name}-{digest[:10]}", log.fingerprint)
        with working_on(
            run, config.flat(), data.report, {"model": config.name, "registered_name": name, **flags}
        ):
            watched = health(data.report, comparison)
            number, verdict = None, _unchanged(versions, champion, digest, run) or comparison.refusal
            if champion and champion.version.tags.get(DECIDED_BY) == run.id:  # it died just after promoting
                number, verdict = champion.number, Verdict(Code.PROMOTED, champion.version.tags[REASON])
            elif most_age and age and age > most_age:
                why = f"The data's last event is {hours(age)} old, and --max-age allows {policy.max_age}."
                verdict = Verdict(Code.STALE_DATA, why)
            elif not verdict:
                newest = max((int(version.version) for version in versions), default=0)
                contest = Contest(run, registry, champion, newest, comparison, data, policy, digest)
                request = replace(request, model=config.name)
                verdict, number, champion = contest.decide(request, choices, config, search, progress)
                watched["holdout/examples"] = len(held.positions)
            decision = Decision(
                verdict.code == Code.PROMOTED,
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


def rollback(name: str) -> tuple[int, int]:
    """The version that was champion, and the one that is now. It stays so until `promote`."""
    with closing(Store()) as store:
        registry = Registry(store, checked_name(name))
        champion, earlier = registry.champion_and_predecessor()
        load_recommender(f"models:/{name}/{earlier}")  # a version whose files are gone must not serve
        registry.roll_back(champion, earlier)
        return int(champion.version), earlier


def promote(name: str, number: int | None) -> tuple[int | None, int]:
    """Make a version the champion, by default the newest that passed the gate. Returns as `rollback` does."""
    with closing(Store()) as store:
        registry = Registry(store, checked_name(name))
        versions = {int(version.version): version for version in registry.versions()}
        if not versions:
            raise InputError(f"No model named {name!r} is registered. Check the name and the store.")
        passed = [n for n, version in versions.items() if version.tags.get(PASSED) == "True"]
        if (chosen := max(passed, default=0) if number is None else number) not in versions:
            lacks = "no version that passed the gate" if number is None else f"no version {number}"
            raise InputError(f"{name} has {lacks}. Give one of: {', '.join(map(str, versions))}.")
        load_recommender(f"models:/{name}/{chosen}")
        return registry.promote_by_hand(versions[chosen]), chosen


def _settings(
    request: Request, champion: Champion | None, search: Search | None
) -> tuple[Choices, RunConfig]:
    """The champion's choices with tonight's, and their config. Only a search sets validation aside."""
    kept = champion and champion.choices
    model = request.model or (kept.model if kept else MAIN_MODEL[infer_task(request.data, request.columns)])
    if kept and (task := model_kind(kept.model).task) is not model_kind(model).task:
        raise InputError(f"The champion is a model for {task.name}, and {model} is not.")
    choices = (kept or Choices(model)).with_request(replace(request, model=model), search=bool(search))
    config = choices.config()
    share = request.settings().get(VALIDATION, config.data.validation) if search else 0
    return choices, config.override({VALIDATION: share})


def _searched(search: Search | None) -> object:
    space = search and search.space and read_yaml(search.space, "search space")
    return search and [search.trials, search.time_budget, space]


def _close_abandoned(store: Store, name: str) -> None:
    """End the runs of retrainings that were killed. One that is resumed opens again."""
    running = store.find(role="retrain", status="RUNNING")
    runs = [run for run in running if re.fullmatch(rf"{re.escape(name)}-[0-9a-f]{{10}}", run.name)]
    for run in runs:
        runs += store.find(parent=run.id, status="RUNNING")
        run.end("interrupted")


def _tonights_run(store: Store, name: str, fingerprint: str) -> Run:
    """Every night has a run of its own, but the same input resumes one that was cut short."""
    earlier = store.find(name=name)
    if earlier and earlier[-1].outcome != "finished":
        return earlier[-1]
    return new_run(store, name, "retrain", {"data.fingerprint": fingerprint})


def _unchanged(
    versions: Sequence[ModelVersion], champion: Champion | None, digest: str, run: Run
) -> Verdict | None:
    """Whether a version was already made from this input, and its verdict still means something."""
    for version in reversed(versions):
        tags = version.tags
        stands = champion.saved if champion else tags.get(PASSED) == "False" and REPLACES not in tags
        if tags.get(INPUT) == digest and tags.get(DECIDED_BY) != run.id and stands:
            why = (
                f"The data and the config are unchanged since version {version.version}. Then: {tags[REASON]}"
            )
            return Verdict(Code.UNCHANGED, why)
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
