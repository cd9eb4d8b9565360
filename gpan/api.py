"""Every command as a function. Imports are deferred to the call, so that importing gpan is instant.

Keywords are named after the command's flags, with `overrides={KEY: VALUE}` for `--set`. `progress` is shown
in a notebook or on a terminal, unless it is set to True or False.
"""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields
from functools import wraps
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, Unpack

from gpan.core.environment import LOOPBACK
from gpan.core.errors import InputError, unknown
from gpan.items.rules import Rules, with_rules

if TYPE_CHECKING:
    from pathlib import Path

    import pandas as pd

    from gpan.catalog.data import Data
    from gpan.core.dataset import DataReport
    from gpan.core.ids import Columns
    from gpan.core.model import Model
    from gpan.locations import Location
    from gpan.recommender import Recommender
    from gpan.workflows.forget import Erasure
    from gpan.workflows.request import Request
    from gpan.workflows.result import Result
    from gpan.workflows.retrain.gate import Decision
    from gpan.workflows.study import StudyResult
    from gpan.workflows.versions import ChampionChange, Pruning

    ModelSpec = str | type[Model[Any]]

P = ParamSpec("P")
T = TypeVar("T")


def _command(function: Callable[P, T]) -> Callable[P, T]:
    """Decorate an API function so that an unknown keyword raises an InputError with a hint."""
    known = inspect.signature(function).parameters

    @wraps(function)
    def checked(*arguments: P.args, **keywords: P.kwargs) -> T:
        for key in sorted(keywords.keys() - known.keys()):
            hint = " A setting is given as in overrides={'train.epochs': 5}." * ("overrides" in known)
            raise InputError(f"{unknown(f'gpan.{function.__name__} keyword', key, known)}{hint}")
        return function(*arguments, **keywords)

    return checked


@_command
def load(ref: Location, *, items: Data | None = None) -> Recommender:
    """Open a saved folder or its URL, the model of an MLflow run id, or `models:/NAME@champion`.

    `items` is a table of new or changed items, as `with_items` takes it.
    """
    from gpan.serving.loading import load_recommender

    model = load_recommender(ref)
    return model if items is None else model.with_items(items)


@_command
def data(
    data: Data = "demo",
    *,
    task: str | None = None,
    test: Data | None = None,
    items: Data | None = None,
    columns: Columns = None,
    overrides: Mapping[str, object] | None = None,
) -> DataReport:
    """Read `data` (a name, a path, a URL or a DataFrame), and report what was dropped and how it is split."""
    from gpan.catalog.data import infer_task
    from gpan.catalog.names import MAIN_MODEL
    from gpan.core.ids import columns_text

    request = _request(locals(), MAIN_MODEL[infer_task(data, columns_text(columns), task)])
    config = request.run_config()
    return request.source(config).split(config).report


@_command
def train(
    model: ModelSpec | None = None,
    data: Data = "demo",
    *,
    task: str | None = None,
    test: Data | None = None,
    items: Data | None = None,
    columns: Columns = None,
    overrides: Mapping[str, object] | None = None,
    config: Location | None = None,
    preset: str | None = None,
    seed: int | None = None,
    goal: str | None = None,
    metric: str | None = None,
    workers: int = 1,
    cpus: float | None = None,
    gpus: float | None = None,
    name: str | None = None,
    out: Location | None = None,
    storage: Location | None = None,
    progress: bool | None = None,
) -> Result:
    """Train one model, test it, bring it up to the end of the log, and save it.

    `model` is a name such as "gpan" or "gat", a class of your own, or its "package.module:Class".
    Without one, the data decides the task and the model.
    `task="topn"` asks for lists for users, and `items` is a table of items to learn from and to filter by.
    `gpan.load(result.model)` opens what was saved.
    """
    from gpan.workflows.console import progress_display
    from gpan.workflows.train import train as run

    request = _request(locals(), model or "")
    with progress_display(progress) as display:
        return run(request.with_model(display), display)


@_command
def tune(
    model: ModelSpec | None = None,
    data: Data = "demo",
    *,
    task: str | None = None,
    test: Data | None = None,
    items: Data | None = None,
    columns: Columns = None,
    trials: int | None = None,
    time_budget: str | float | None = None,
    space: Location | Mapping[str, Any] | None = None,
    parallel: int | None = None,
    networks: int | None = None,
    overrides: Mapping[str, object] | None = None,
    config: Location | None = None,
    preset: str | None = None,
    seed: int | None = None,
    goal: str | None = None,
    metric: str | None = None,
    workers: int = 1,
    cpus: float | None = None,
    gpus: float | None = None,
    name: str | None = None,
    out: Location | None = None,
    storage: Location | None = None,
    progress: bool | None = None,
) -> Result:
    """Search settings, combine the best trials' networks, then refit the winner, test it once and save it.

    `space` is a search space file, or a dict such as the one that `gpan.space(model)` returns.
    """
    from gpan.workflows.console import progress_display
    from gpan.workflows.tune.options import SearchOptions
    from gpan.workflows.tune.workflow import tune as run

    request = _request(locals(), model or "")
    any_model = not (model or request.settings().get("model"))
    search = SearchOptions(trials, time_budget, space, parallel, networks, any_model)
    with progress_display(progress) as display:
        return run(request.with_model(display), search, display)


@_command
def space(model: ModelSpec, *, task: str | None = None) -> dict[str, Any]:
    """The search space that `tune` uses for `model`, to edit and pass back as `space`."""
    from gpan.catalog.models import in_task, model_name
    from gpan.workflows.tune.default_space import space_entries

    return space_entries(None, in_task(model_name(model), task))


@_command
def study(
    study: str,
    data: Data = "demo",
    *,
    task: str | None = None,
    test: Data | None = None,
    items: Data | None = None,
    columns: Columns = None,
    models: Sequence[ModelSpec] = (),
    seeds: int = 1,
    only: Sequence[ModelSpec] | None = None,
    parallel: int | None = None,
    overrides: Mapping[str, object] | None = None,
    config: Location | None = None,
    preset: str | None = None,
    seed: int | None = None,
    metric: str | None = None,
    workers: int = 1,
    cpus: float | None = None,
    gpus: float | None = None,
    name: str | None = None,
    out: Location | None = None,
    storage: Location | None = None,
    progress: bool | None = None,
) -> StudyResult:
    """Run one of the papers' experiments on `data`, and write its report.

    `models` are classes of your own that join the `baselines` study. `only` picks the variants to run now.
    """
    from gpan.catalog.models import model_name
    from gpan.catalog.plugins import is_import_path
    from gpan.core.ids import columns_text
    from gpan.workflows.console import progress_display
    from gpan.workflows.study import StudyScope, select_study
    from gpan.workflows.study import study as run

    variants = None if only is None else [model_name(variant) for variant in _as_list(only)]
    custom_models = [*map(model_name, _as_list(models)), *filter(is_import_path, variants or ())]
    design = select_study(study, task, data, columns_text(columns), custom_models)
    request = _request(locals(), design.model)
    with progress_display(progress) as display:
        return run(design, request, StudyScope(seeds, variants, parallel), display)


@_command
@with_rules()
def evaluate(
    ref: Location,
    data: Data = "demo",
    *,
    test: Data | None = None,
    items: Data | None = None,
    columns: Columns = None,
    progress: bool | None = None,
    **rules: Unpack[Rules],
) -> Result:
    """Test a saved model and the baselines on the events of `data` that it has not learned.

    Given any rules, the result's `rules` has the model's figures without them and with them.
    """
    from gpan.core.ids import columns_text
    from gpan.workflows.console import progress_display
    from gpan.workflows.evaluate import evaluate as run

    with progress_display(progress) as display:
        return run(ref, data, test, columns_text(columns), items, display, rules)


@_command
@with_rules()
def recommend(
    ref: Location,
    queries: Iterable[Any] | pd.DataFrame,
    k: int = 20,
    *,
    explain: bool = False,
    items: Data | None = None,
    columns: Columns = None,
    **rules: Unpack[Rules],
) -> pd.DataFrame:
    """Open a saved model and call its `recommend`. For repeated calls, keep the model from `load`."""
    return load(ref, items=items).recommend(queries, k, explain=explain, columns=columns, **rules)


@_command
@with_rules()
def similar(
    ref: Location, item: Any, k: int = 20, *, items: Data | None = None, **rules: Unpack[Rules]
) -> pd.DataFrame:
    """Open a saved model and call its `similar`, for one item or for each of a list."""
    return load(ref, items=items).similar(item, k, **rules)


@_command
@with_rules()
def together(
    ref: Location, carts: Iterable[Any], k: int = 20, *, items: Data | None = None, **rules: Unpack[Rules]
) -> pd.DataFrame:
    """Open a saved model and call its `together`."""
    return load(ref, items=items).together(carts, k, **rules)


@_command
def audience(
    ref: Location, item: Any, k: int = 20, *, exclude_seen: bool | None = None, items: Data | None = None
) -> pd.DataFrame:
    """Open a saved model and call its `audience`, for one item or for each of a list."""
    return load(ref, items=items).audience(item, k, exclude_seen=exclude_seen)


@_command
def export(ref: Location, output: Location, *, items: Data | None = None) -> int:
    """Write a saved model's item vectors to a Parquet file. Returns the number of rows."""
    from gpan.serving.bulk import export_vectors

    return export_vectors(load(ref, items=items), output)


@_command
@with_rules()
def recommend_file(
    ref: Location,
    input: Location,
    output: Location,
    k: int = 20,
    *,
    explain: bool = False,
    items: Data | None = None,
    columns: Columns = None,
    workers: int | None = None,
    progress: bool | None = None,
    **rules: Unpack[Rules],
) -> int:
    """Write the best `k` items for each session or user in the file `input`. Returns the number of rows.

    With `workers`, that many Ray Data actors do the scoring, on this machine or on the cluster.
    """
    from gpan.serving.bulk import recommend_file as run
    from gpan.workflows.console import progress_display

    model = load(ref, items=items)
    with progress_display(progress) as display:
        return run(
            model, str(input), output, display, k, explain=explain, columns=columns, workers=workers, **rules
        )


@_command
def serve(
    ref: Location,
    *,
    host: str = LOOPBACK,
    port: int = 8080,
    workers: int = 1,
    allow: Iterable[Any] | Path | None = None,
    exclude: Iterable[Any] | Path | None = None,
    items: Location | None = None,
    rules: Location | None = None,
    events: Location | None = None,
    challenger: Location | None = None,
    share: float | None = None,
) -> None:
    """Answer over HTTP until SIGTERM or Ctrl-C. `models:/NAME@champion` follows every move of the alias.

    `allow` and `exclude` are the stock list: ids, or a file as a Path or "@FILE", which is read again when it
    changes, as are the item table `items` and `rules`, a YAML file of named sets of rules.
    Any `host` but loopback needs a token in GPAN_SERVE_TOKEN.
    Posted events go to the stream `events`, a folder or a redis:// URL. `challenger` answers a `share` of the
    visitors, by default a tenth.
    """
    from gpan.recommender.stock import IdSource
    from gpan.serving.server.run import serve as run
    from gpan.serving.server.settings import ServerSettings

    if not isinstance(items, str | os.PathLike | None):
        raise InputError(
            "A server follows a file of items. To serve a DataFrame, save model.with_items(frame)."
        )
    if share is not None and not challenger:
        raise InputError("--share is the challenger's part of the visitors. Add --challenger REF.")
    places = {"ref": ref, "items": items, "rules": rules, "events": events, "challenger": challenger}
    given: dict[str, Any] = {name: str(place) for name, place in places.items() if place is not None}
    given |= {"allow": IdSource.of(allow, "allow"), "exclude": IdSource.of(exclude, "exclude")}
    run(ServerSettings(**given, share=0.1 if share is None else share), host, port, workers)


@_command
def retrain(
    name: str,
    data: Data = "demo",
    *,
    model: ModelSpec | None = None,
    task: str | None = None,
    items: Data | None = None,
    columns: Columns = None,
    window: str | None = None,
    holdout: int | None = None,
    margin: float | None = None,
    warm: bool | None = None,
    accept_change: bool = False,
    max_age: str | None = None,
    trials: int | None = None,
    time_budget: str | float | None = None,
    space: Location | Mapping[str, Any] | None = None,
    parallel: int | None = None,
    networks: int | None = None,
    overrides: Mapping[str, object] | None = None,
    config: Location | None = None,
    preset: str | None = None,
    seed: int | None = None,
    goal: str | None = None,
    workers: int = 1,
    cpus: float | None = None,
    gpus: float | None = None,
    storage: Location | None = None,
    progress: bool | None = None,
) -> Decision:
    """Train a challenger on the latest data, and make it the champion of `name` if it passes the gate.

    Keeping the champion is no error: the result's `decision` says why. Any of `trials`, `time_budget`,
    `space` and `parallel` starts a search.
    """
    from gpan.workflows.console import progress_display
    from gpan.workflows.retrain.gate import RetrainPolicy
    from gpan.workflows.retrain.workflow import retrain as run
    from gpan.workflows.tune.options import SearchOptions

    request = _request(locals() | {"name": None}, model or "")
    search = SearchOptions(trials, time_budget, space, parallel, networks)
    policy = RetrainPolicy(window, holdout, margin, warm, accept_change, max_age)
    with progress_display(progress) as display:
        return run(name, request, search if search != SearchOptions() else None, policy, display)


@_command
def rollback(name: str) -> ChampionChange:
    """Give the champion alias back to the version that had it before, and hold it there until `promote`."""
    from gpan.workflows.versions import rollback as run

    return run(name)


@_command
def promote(name: str, version: int | None = None) -> ChampionChange:
    """Make a version the champion (by default the newest that passed the gate), and lift any hold."""
    from gpan.workflows.versions import promote as run

    return run(name, version)


@_command
def forget(name: str, user: Any, *, events: Location | None = None) -> Erasure:
    """Erase a user, or each of a list, from what is stored for `name`, and keep them out of its retrainings.

    `events` is a stream that this machine does not know of. The result's `not_reached` says where they may
    still be.
    """
    from gpan.core.histories import is_list
    from gpan.core.ids import as_ids
    from gpan.workflows.forget import forget as run

    return run(name, as_ids(user if is_list(user) else [user], "user"), events)


@_command
def prune(
    name: str,
    keep: int,
    *,
    events_older_than: str | None = None,
    events: Location | None = None,
    dry_run: bool = False,
    progress: bool | None = None,
) -> Pruning:
    """Delete the versions of `name` and their files, but for the champion and the `keep` before it.

    What an alias or a rollback needs always stays. So do live events, but for those `events_older_than` an
    age such as "90d". `events` is as for `forget`.
    """
    from gpan.workflows.console import progress_display
    from gpan.workflows.versions import prune as run

    with progress_display(progress) as display:
        return run(name, keep, display, events_older_than, events, dry_run=dry_run)


def _request(arguments: Mapping[str, Any], model: ModelSpec) -> Request:
    """The Request that a command's `arguments` make."""
    from gpan.catalog.models import model_name
    from gpan.core.ids import columns_text
    from gpan.workflows.request import Request

    given = {f.name: arguments[f.name] for f in fields(Request) if arguments.get(f.name) is not None}
    given |= {"model": model_name(model), "columns": columns_text(given.get("columns"))}
    return Request(**given, task_name=arguments.get("task"))


def _as_list(models: Sequence[ModelSpec] | ModelSpec) -> Sequence[ModelSpec]:
    if isinstance(models, str):
        return [name.strip() for name in models.split(",")]
    return [models] if isinstance(models, type) else models
