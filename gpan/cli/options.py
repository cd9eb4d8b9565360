"""The flag for each keyword of the API, and how its text is read."""

import json
import re
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any

from typer import Argument, Option

from gpan.catalog.names import MODELS
from gpan.core.errors import InputError
from gpan.items.rules import RULES


def flag(kind: Any, help: str, metavar: str | None = None, name: str = "", panel: str | None = None) -> Any:
    """The annotation from which Typer makes a flag. Without a `name`, it has its keyword's."""
    names = [name] if name else []
    option = Option(*names, help=help, metavar=metavar, rich_help_panel=panel)
    return Annotated[kind | None, option]


def argument(kind: Any, help: str, metavar: str | None = None) -> Any:
    return Annotated[kind | None, Argument(help=help, metavar=metavar)]


_data, _settings, _hardware, _results, _search, _study, _promotion, _rules = (
    partial(flag, panel=panel)
    for panel in ("Data", "Settings", "Hardware", "Results", "Search", "Study", "Promotion", "Rules")
)
_MODELS = " ".join(f"{task.capitalize()}: {', '.join(models)}." for task, models in MODELS.items())
MODEL_HELP = f"{_MODELS} Your own: package.module:Class."
DATA_HELP = "demo, a benchmark's name or folder, or your own file, folder or glob."

FLAGS = {
    "model": argument(str, f"{MODEL_HELP} Default: chosen by the data."),
    "ref": argument(str, "A saved folder, an MLflow run id, or models:/NAME@champion."),
    "item": argument(str, "The item's id."),
    "k": flag(int, "How many items.", name="-k"),
    "explain": flag(bool, "Give each item's strongest reason.", name="--explain"),
    "events": flag(str, "A stream of events that this machine does not know of.", "FOLDER|URL"),
    "data": _data(str, DATA_HELP),
    "task": _data(str, "sessions, ratings or topn. Default: by the model and the columns."),
    "test": _data(str, "A ready-made test part.", "FILE"),
    "items": _data(str, "A table of items: an id, and any text, category, number or vector columns.", "FILE"),
    "columns": _data(
        str, "Which column is what, as in session=visit,item=sku. Also dates=, encoding= and files=."
    ),
    "overrides": _settings(list[str], "Change one setting. Repeatable.", "KEY=VALUE", "--set"),
    "config": _settings(str, "A YAML file of settings."),
    "preset": _settings(str, "paper: the model as printed; or default."),
    "seed": _settings(int, "Seeds everything random. Default 0."),
    "goal": _settings(str, "Rank for a later event of this type, as in purchase.", "EVENT"),
    "metric": _settings(str, "What picks the best. Default val/mrr@20, val/rmse or val/ndcg@20."),
    "workers": _hardware(int, "DDP workers of one run."),
    "cpus": _hardware(float, "Cores for each worker."),
    "gpus": _hardware(float, "GPUs for each worker: 0, a fraction or 1. Default 1 if there are any."),
    "name": _results(str, "The run's name. The same name resumes."),
    "out": _results(str, "Also save the model in this folder or at this URL."),
    "storage": _results(str, "A folder or URI for checkpoints.", "URI"),
    "json": _results(bool, "Print one JSON object and nothing else.", name="--json"),
    "trials": _search(int, "How many configs. Default: as eight trainings' time allows."),
    "networks": _search(int, "Combine up to so many trials' networks. Default 2."),
    "time_budget": _search(str, "Start no trial after this long, as in 30m or 2h."),
    "space": _search(str, "A search space file; `gpan space MODEL` prints the default."),
    "parallel": _search(int, "Trials at a time. Default: as many as fit now."),
}
"""By keyword. The tables below have those that only some commands take, or whose help differs there."""

NEW_ITEMS = flag(str, "A table of new or changed items, to add to the model's own.", "FILE")
REGISTERED = argument(str, "The name in MLflow's model registry.", "NAME")
STUDY = {
    "study": argument(
        str, "baselines. Sessions: ablation, depth. Ratings and topn: sparsity, updates, regularization."
    ),
    "models": _study(list[str], "Add your own package.module:Class. Repeatable.", name="--model"),
    "seeds": _study(int, "Runs of each variant, from --seed upwards."),
    "only": _study(list[str], "Run only these variants now: A,B. Repeatable."),
    "parallel": _study(int, "Runs at a time. Default: as many as fit now."),
    "out": _results(str, "Also write the report to this folder or URL."),
}
RETRAIN = {
    "name": REGISTERED,
    "model": flag(str, "Default: the champion's, else chosen by the data."),
    "trials": _search(int, "Run a new search with this many trials."),
    "window": _promotion(str, "Use only the latest events, as in 30d."),
    "holdout": _promotion(int, "Latest examples to judge on. Default 2,000, or a tenth if fewer."),
    "margin": _promotion(
        float, "The share by which it may trail the champion. Default 0.02; for ratings 0.005."
    ),
    "warm": _promotion(
        bool, "Start from the champion's weights. Default: only with --window.", name="--warm/--cold"
    ),
    "accept_change": _promotion(
        bool, "The data has shrunk, or changed its items or its period, on purpose.", name="--accept-change"
    ),
    "max_age": _promotion(str, "Fail if the data's last event is older than this, as in 36h."),
}
SERVE = {
    "host": flag(str, "Any address but loopback needs GPAN_SERVE_TOKEN."),
    "port": int,
    "workers": flag(int, "Processes. Each uses one core and holds the model."),
    "allow": flag(list[str], "Only these items: A,B or @FILE, which is followed."),
    "exclude": flag(list[str], "Never these items: A,B or @FILE, likewise."),
    "items": flag(str, "A table of new or changed items, likewise.", "FILE"),
    "rules": flag(str, "Named sets of rules in YAML, likewise.", "FILE"),
    "events": flag(str, "The stream of posted events. Default: in GPAN_HOME.", "FOLDER|URL"),
    "challenger": flag(str, "A model to test against this one.", "REF"),
    "share": flag(float, "The challenger's part of the visitors. Default: 0.1."),
}


def overrides(settings: list[str] | None) -> dict[str, str]:
    """Parse the KEY=VALUE entries of --set."""
    parsed = {}
    for entry in settings or ():
        key, equals, value = entry.partition("=")
        if not equals:
            raise InputError(f"--set takes KEY=VALUE, as in --set train.epochs=5, not {entry!r}.")
        parsed[key.strip().lower()] = value
    return parsed


def listed(given: list[str] | None) -> list[str] | None:
    """The entries of a repeatable flag. Each value is separated by commas, or is one @FILE."""
    return given and [item for value in given for item in ([value] if value[:1] == "@" else value.split(","))]


def _ids(given: list[str]) -> Any:
    from gpan.recommender.stock import IdSource

    return IdSource.of(listed(given), "A flag")


def _where(given: list[str]) -> dict[str, Any]:
    conditions: dict[str, Any] = {}
    for name, condition in (pair for entry in given for pair in _conditions(entry).items()):
        parts = condition if isinstance(condition, dict) else {"any": condition}
        if conditions.setdefault(name, {}).keys() & parts.keys():
            raise InputError(f"--where names {name} twice. For several values, give {name}=A,B.")
        conditions[name] |= parts
    return conditions


def _conditions(entry: str) -> dict[str, Any]:
    """From NAME, one of the SIGNS and its values; or from a JSON object, as Python takes it."""
    if entry.lstrip().startswith("{"):
        try:
            return dict(json.loads(entry))
        except (ValueError, RecursionError) as error:
            raise InputError(f"A condition is not valid JSON: {error}.") from None
    if not (found := re.fullmatch(r"([^<>=!]+?)([<>!&]?=)([^=].*)", entry)):
        raise InputError(f"--where takes {CONDITIONS}, not {entry!r}.")
    name, sign, value = (part.strip() for part in found.groups())
    if sign in ("<=", ">="):
        return {name: {SIGNS[sign]: value}}
    # The whole text is a value too, since a category's name may hold a comma.
    may_be_one = sign != "&=" and ", " in value and not re.fullmatch(r"[-\d.,\s]+", value)
    return {name: {SIGNS[sign]: value.split(",") + [value] * may_be_one}}


def _max_per(given: list[str]) -> dict[str, str]:
    pairs = [entry.rpartition("=") for entry in listed(given) or ()]
    for name, _, limit in pairs:
        if not name:
            raise InputError(f"--max-per takes COLUMN=N, as in brand=2, not {limit!r}.")
    return {name: limit for name, _, limit in pairs}


def _boost(entry: str) -> dict[str, Any]:
    target, _, factor = entry.rpartition(":")
    if not target:
        raise InputError(
            f"--boost takes CONDITION:FACTOR or COLUMN:FACTOR, as in brand=acme:2, not {entry!r}."
        )
    is_condition = re.search("[=<>{]", target)
    return {"factor": factor} | ({"where": _conditions(target)} if is_condition else {"column": target})


SIGNS = {"=": "any", "!=": "not", "&=": "all", "<=": "max", ">=": "min"}
CONDITIONS = "NAME=A,B, NAME!=A,B, NAME&=A,B (both), NAME<=MAX, NAME>=MIN or a JSON object"
_SPELLINGS: dict[str, tuple[str, Callable[[list[str]], Any]]] = {
    "allow": ("A,B or @FILE", _ids),
    "exclude": ("A,B or @FILE", _ids),
    "where": (CONDITIONS, _where),
    "max_per": ("brand=2", _max_per),
    "pin": ("A,B or @FILE", _ids),
    "boost": ("brand=acme:2, or margin:2 for a column of numbers", lambda given: list(map(_boost, given))),
    "fields": ("title,price", listed),
}
"""For each rule that is no switch or number: how its flag is written, and its reader."""


def _rule_flag(rule: str, kind: Any, description: str) -> Any:
    name = "--" + rule.replace("_", "-") + "/--include-seen" * (rule == "exclude_seen")
    if rule in _SPELLINGS:
        return _rules(list[str], f"{description} Repeatable: {_SPELLINGS[rule][0]}.", name=name)
    return _rules(kind, description, name=name)


FLAGS |= {name: _rule_flag(name, *rule) for name, rule in RULES.items()}
_READERS = {name: read for name, (_, read) in _SPELLINGS.items()} | {"overrides": overrides, "only": listed}


def keywords(flags: dict[str, Any]) -> dict[str, Any]:
    """The flags that were given, as the API takes them."""
    given = {name: value for name, value in flags.items() if value is not None}
    return {name: _READERS[name](own) if name in _READERS else own for name, own in given.items()}
