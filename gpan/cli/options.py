"""The flags that several commands share."""

import json
import re
from collections.abc import Callable
from typing import Annotated, Any

from typer import Argument, Option

from gpan.catalog.names import MODELS
from gpan.core.errors import InputError
from gpan.items.rules import RULES, with_rules

_MODELS = " ".join(f"{task.capitalize()}: {', '.join(models)}." for task, models in MODELS.items())
_MODEL_HELP = f"{_MODELS} Your own: package.module:Class."
Model = Annotated[str, Argument(help=_MODEL_HELP)]
ModelOrNone = Annotated[str | None, Argument(help=f"{_MODEL_HELP} Default: chosen by the data.")]
Ref = Annotated[str, Argument(help="A saved folder, an MLflow run id, or models:/NAME@champion.")]

DATA_HELP = "demo, a benchmark's name or folder, or your own file, folder or glob."
Data = Annotated[str, Option(help=DATA_HELP, rich_help_panel="Data")]
Test = Annotated[str | None, Option(help="A ready-made test part.", metavar="FILE", rich_help_panel="Data")]
Items = Annotated[
    str | None,
    Option(
        help="A table of items: an id, and any text, category, number or vector columns.",
        metavar="FILE",
        rich_help_panel="Data",
    ),
]
NewItems = Annotated[
    str | None, Option(help="A table of new or changed items, to add to the model's own.", metavar="FILE")
]
Task = Annotated[
    str | None,
    Option(help="sessions, ratings or topn. Default: by the model and the columns.", rich_help_panel="Data"),
]
Columns = Annotated[
    str | None,
    Option(
        help="Which column is what, as in session=visit,item=sku. Also dates=, encoding= and files=.",
        rich_help_panel="Data",
    ),
]

Set = Annotated[
    list[str] | None,
    Option("--set", help="Change one setting. Repeatable.", metavar="KEY=VALUE", rich_help_panel="Settings"),
]
Config = Annotated[str | None, Option(help="A YAML file of settings.", rich_help_panel="Settings")]
Preset = Annotated[
    str | None, Option(help="paper: the model as printed; or default.", rich_help_panel="Settings")
]
Seed = Annotated[int | None, Option(help="Seeds everything random. Default 0.", rich_help_panel="Settings")]
Goal = Annotated[
    str | None,
    Option(
        help="Rank for a later event of this type, as in purchase.",
        metavar="EVENT",
        rich_help_panel="Settings",
    ),
]
Metric = Annotated[
    str | None,
    Option(
        help="What picks the best. Default val/mrr@20, val/rmse or val/ndcg@20.", rich_help_panel="Settings"
    ),
]

Workers = Annotated[int, Option(help="DDP workers of one run.", rich_help_panel="Hardware")]
Cpus = Annotated[float | None, Option(help="Cores for each worker.", rich_help_panel="Hardware")]
Gpus = Annotated[
    float | None,
    Option(
        help="GPUs for each worker: 0, a fraction or 1. Default 1 if there are any.",
        rich_help_panel="Hardware",
    ),
]

Name = Annotated[str | None, Option(help="The run's name. The same name resumes.", rich_help_panel="Results")]
Out = Annotated[
    str | None, Option(help="Also save the model in this folder or at this URL.", rich_help_panel="Results")
]
Storage = Annotated[
    str | None, Option(help="A folder or URI for checkpoints.", metavar="URI", rich_help_panel="Results")
]
Json = Annotated[
    bool, Option("--json", help="Print one JSON object and nothing else.", rich_help_panel="Results")
]

Trials = Annotated[
    int | None,
    Option(help="How many configs. Default: as eight trainings' time allows.", rich_help_panel="Search"),
]
Networks = Annotated[
    int | None, Option(help="Combine up to so many trials' networks. Default 2.", rich_help_panel="Search")
]
TimeBudget = Annotated[
    str | None, Option(help="Start no trial after this long, as in 30m or 2h.", rich_help_panel="Search")
]
Space = Annotated[
    str | None,
    Option(help="A search space file; `gpan space MODEL` prints the default.", rich_help_panel="Search"),
]
Parallel = Annotated[
    int | None, Option(help="Trials at a time. Default: as many as fit now.", rich_help_panel="Search")
]

Study = Annotated[
    str,
    Argument(
        help="baselines. Sessions: ablation, depth. Ratings and topn: sparsity, updates, regularization."
    ),
]
CustomModels = Annotated[
    list[str] | None,
    Option("--model", help="Add your own package.module:Class. Repeatable.", rich_help_panel="Study"),
]
Seeds = Annotated[int, Option(help="Runs of each variant, from --seed upwards.", rich_help_panel="Study")]
Only = Annotated[
    list[str] | None, Option(help="Run only these variants now: A,B. Repeatable.", rich_help_panel="Study")
]
ParallelRuns = Annotated[
    int | None, Option(help="Runs at a time. Default: as many as fit now.", rich_help_panel="Study")
]
ReportOut = Annotated[
    str | None, Option(help="Also write the report to this folder or URL.", rich_help_panel="Results")
]

K = Annotated[int, Option("-k", help="How many items.")]

Stream = Annotated[
    str | None, Option(help="A stream of events that this machine does not know of.", metavar="FOLDER|URL")
]
Registered = Annotated[str, Argument(help="The name in MLflow's model registry.", metavar="NAME")]
Window = Annotated[
    str | None, Option(help="Use only the latest events, as in 30d.", rich_help_panel="Promotion")
]
Holdout = Annotated[
    int | None,
    Option(
        help="Latest examples to judge on. Default 2,000, or a tenth if fewer.", rich_help_panel="Promotion"
    ),
]
Margin = Annotated[
    float | None,
    Option(
        help="The share by which it may trail the champion. Default 0.02; for ratings 0.005.",
        rich_help_panel="Promotion",
    ),
]
Warm = Annotated[
    bool | None,
    Option(
        "--warm/--cold",
        help="Start from the champion's weights. Default: only with --window.",
        show_default=False,
        rich_help_panel="Promotion",
    ),
]
AcceptChange = Annotated[
    bool,
    Option(
        "--accept-change",
        help="The data has shrunk, or changed its items or its period, on purpose.",
        rich_help_panel="Promotion",
    ),
]
MaxAge = Annotated[
    str | None,
    Option(help="Fail if the data's last event is older than this, as in 36h.", rich_help_panel="Promotion"),
]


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


def _flag(name: str, kind: Any, description: str) -> Any:
    names = "--" + name.replace("_", "-") + "/--include-seen" * (name == "exclude_seen")
    if name in _SPELLINGS:
        kind = list[str] | None
        description += f" Repeatable: {_SPELLINGS[name][0]}."
    return Annotated[kind, Option(names, help=description, show_default=False, rich_help_panel="Rules")]


rule_flags = with_rules({name: _flag(name, *rule) for name, rule in RULES.items()})
"""Gives a command a flag for each rule. It passes its `**flags` through `rules`."""


def rules(flags: dict[str, Any]) -> dict[str, Any]:
    """The keywords for the `rule_flags` that were given."""
    given = {name: value for name, value in flags.items() if value is not None}
    return {name: _SPELLINGS[name][1](own) if name in _SPELLINGS else own for name, own in given.items()}


def keywords(arguments: dict[str, Any], **changed: Any) -> dict[str, Any]:
    """A command's arguments as the keywords of its API function."""
    given = {name: value for name, value in arguments.items() if name not in ("json", "settings", "flags")}
    return (
        given | changed | ({"overrides": overrides(arguments["settings"])} if "settings" in arguments else {})
    )
