"""Scheduled retraining: train on the latest data, register the result, and promote it if it passes."""

import json
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

from gpan.catalog.data import Data, infer_task, load
from gpan.catalog.models import MAIN_MODEL, configure
from gpan.core.config import RunConfig
from gpan.core.errors import InputError
from gpan.core.holdout import unseen
from gpan.ops.progress import Progress
from gpan.ops.request import Request, Search, checked_name, identity, read_yaml
from gpan.ops.retraining.contest import REASON, Champion, Contest
from gpan.ops.retraining.policy import Decision, Policy
from gpan.ops.retraining.registry import Registry
from gpan.ops.runs import claimed, named_run, working_on
from gpan.ops.tracking import Store


def retrain(
    name: str, request: Request, search: Search | None, policy: Policy, progress: Progress
) -> Decision:
    window, settings = policy.window_ns(), _asked(request, search, policy)
    with claimed(f"retrain-{checked_name(name)}", None) as store:
        registry = Registry(store, name)
        newest = max((int(version.version) for version in registry.versions()), default=0)
        champion = Champion.of(registry)
        config = _config(request, champion, search)
        log = load(request.data, config, columns=request.columns, keep_times=True)
        held = (
            unseen(log, policy.holdout, window, champion.saved.trained_on)
            if champion
            else log.holdout(policy.holdout, window, None)
        )
        # The same input finds the same run: finished, it is the answer, and cut short, it resumes.
        run_name = f"{name}-{identity(held.fingerprint, settings)[:10]}"
        run = named_run(store, run_name, "retrain", held.fingerprint, settings, None)
        if run.outcome == "finished":
            reason = f"The data and the config are unchanged. Last time: {run.found.data.tags[REASON]}"
            number, lag = (champion.number, champion.lag(held.cut)) if champion else (None, None)
            return Decision(False, None, reason, number, run.id, lag)
        report = (held if held.cut.examples else log).split(config).report
        with working_on(
            run, config.flat(), report, {"model": config.name, "registered_name": name, **asdict(policy)}
        ):
            decision = Contest(run, registry, champion, newest, held, policy).decide(
                request, config, search, progress
            )
            run.log(
                tags={"gpan.promoted": decision.promoted, REASON: decision.reason, "gpan.lag": decision.lag}
            )
            run.log_text("decision.json", json.dumps(asdict(decision), indent=2))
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


def _asked(request: Request, search: Search | None, policy: Policy) -> str:
    """A digest of the user's own input. What the champion adds is left out, as a promotion changes that."""
    defaults = configure(request.model, preset=request.preset)
    settings = {
        key: defaults.parse(key, value) for key, value in request.settings().items() if key != "model"
    }
    if not search and "data.validation" in request.overrides and settings["data.validation"]:
        raise InputError(
            "Retraining learns from all but the holdout. data.validation is for a search (--trials)."
        )
    space = search and search.space and read_yaml(Path(search.space), "search space")
    searched = search and [search.trials, search.time_budget, space]
    return identity(defaults.name, request.preset, settings, searched, asdict(policy))


def _config(request: Request, champion: Champion | None, search: Search | None) -> RunConfig:
    """The champion's config with the user's changes. Only a search sets validation aside."""
    config, kept = configure(request.model, preset=request.preset), {}
    if champion and champion.saved.model.task is not request.task:
        raise InputError(
            f"The champion is a model for {champion.saved.model.task.name}, and {config.name} is not."
        )
    if champion and champion.saved.model.config.name == config.name and not request.preset:
        kept = champion.saved.model.config.flat()
    if search:  # afresh, but on data prepared as before
        prepared = {k: v for k, v in kept.items() if k.startswith("data.") and k != "data.validation"}
        return config.override({**prepared, **request.settings()})
    return config.override({**kept, **request.settings(), "data.validation": 0})
