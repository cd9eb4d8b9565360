"""The Typer commands. Each calls the API function of the same name and prints its result."""

import sys
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

from typer import Argument, Context, Exit, Option, Typer

import gpan
import gpan.cli.options as o
import gpan.cli.output as output
from gpan.core.environment import LOOPBACK
from gpan.core.errors import InputError, TrainingError, printable, redact_url, redacted

if TYPE_CHECKING:
    import pandas as pd

    from gpan.recommender import Recommender

T = TypeVar("T")
app = Typer(
    help="Tune, train and ship graph-attention recommenders.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _print_version(requested: bool) -> None:
    if requested:
        print(f"gpan {gpan.__version__}")
        raise Exit


@app.callback()
def _options(
    version: Annotated[
        bool, Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    pass


def _with_progress(command: Callable[..., T], **keywords: Any) -> T:
    """Call an API function. What libraries print goes to standard error, to keep --json clean."""
    with redirect_stdout(sys.stderr):
        return command(**keywords, progress=True)


@app.command("data")
def describe(
    data: Annotated[str, Argument(help=o.DATA_HELP)] = "demo",
    task: o.Task = None,
    test: o.Test = None,
    items: o.Items = None,
    columns: o.Columns = None,
    settings: o.Set = None,
    json: o.Json = False,
) -> None:
    """Show what was read, dropped and split."""
    report = gpan.data(**o.keywords(locals()))
    output.print_json(asdict(report)) if json else output.print_report(report)


@app.command()
def train(
    model: o.ModelOrNone = None,
    data: o.Data = "demo",
    task: o.Task = None,
    test: o.Test = None,
    items: o.Items = None,
    columns: o.Columns = None,
    settings: o.Set = None,
    config: o.Config = None,
    preset: o.Preset = None,
    seed: o.Seed = None,
    goal: o.Goal = None,
    metric: o.Metric = None,
    workers: o.Workers = 1,
    cpus: o.Cpus = None,
    gpus: o.Gpus = None,
    name: o.Name = None,
    out: o.Out = None,
    storage: o.Storage = None,
    json: o.Json = False,
) -> None:
    """Train one model, test it, bring it up to the end of the log and save it."""
    result = _with_progress(gpan.train, **o.keywords(locals()))
    output.print_json(asdict(result)) if json else output.print_result(result)


@app.command()
def tune(
    model: o.ModelOrNone = None,
    data: o.Data = "demo",
    task: o.Task = None,
    test: o.Test = None,
    items: o.Items = None,
    columns: o.Columns = None,
    trials: o.Trials = None,
    time_budget: o.TimeBudget = None,
    space: o.Space = None,
    parallel: o.Parallel = None,
    networks: o.Networks = None,
    settings: o.Set = None,
    config: o.Config = None,
    preset: o.Preset = None,
    seed: o.Seed = None,
    goal: o.Goal = None,
    metric: o.Metric = None,
    workers: o.Workers = 1,
    cpus: o.Cpus = None,
    gpus: o.Gpus = None,
    name: o.Name = None,
    out: o.Out = None,
    storage: o.Storage = None,
    json: o.Json = False,
) -> None:
    """Search settings on validation, then refit the winner, test it once and save it."""
    result = _with_progress(gpan.tune, **o.keywords(locals()))
    output.print_json(asdict(result)) if json else output.print_result(result)


@app.command()
def space(model: o.Model, task: o.Task = None, json: o.Json = False) -> None:
    """Print a model's default search space, to edit and pass back as --space FILE."""
    from gpan.catalog.models import in_task, model_name
    from gpan.workflows.tune.default_space import default_space_text

    if json:
        output.print_json(gpan.space(model, task=task))
    else:
        print(default_space_text(in_task(model_name(model), task)), end="")


@app.command()
def study(
    study: o.Study,
    data: o.Data = "demo",
    test: o.Test = None,
    items: o.Items = None,
    columns: o.Columns = None,
    task: o.Task = None,
    models: o.CustomModels = None,
    seeds: o.Seeds = 1,
    only: o.Only = None,
    parallel: o.ParallelRuns = None,
    settings: o.Set = None,
    config: o.Config = None,
    preset: o.Preset = None,
    seed: o.Seed = None,
    metric: o.Metric = None,
    workers: o.Workers = 1,
    cpus: o.Cpus = None,
    gpus: o.Gpus = None,
    name: o.Name = None,
    out: o.ReportOut = None,
    storage: o.Storage = None,
    json: o.Json = False,
) -> None:
    """Run one of the papers' experiments on your data, and write a report."""
    result = _with_progress(gpan.study, **o.keywords(locals(), only=o.listed(only), models=models or ()))
    if json:
        output.print_json({k: v for k, v in vars(result).items() if k != "design"})
    else:
        output.print_study(result)


@app.command()
@o.rule_flags
def evaluate(
    ref: o.Ref,
    data: o.Data = "demo",
    test: o.Test = None,
    items: o.NewItems = None,
    columns: o.Columns = None,
    json: o.Json = False,
    **flags: Any,
) -> None:
    """Test a saved model on the events that it has not learned, beside the baselines, and what rules cost."""
    result = _with_progress(gpan.evaluate, **o.keywords(locals(), **o.rules(flags)))
    output.print_json(asdict(result)) if json else output.print_scores(result)


@app.command()
@o.rule_flags
def recommend(
    ref: o.Ref,
    ids: Annotated[
        list[str] | None, Argument(help="A session's or a new user's items, oldest first; or one user.")
    ] = None,
    k: o.K = 20,
    explain: Annotated[bool, Option("--explain", help="Give each item's strongest reason.")] = False,
    items: o.NewItems = None,
    source: Annotated[str | None, Option("--input", help="A file of sessions or users.")] = None,
    target: Annotated[
        str | None, Option("--output", help="Where to write the recommendations for --input.")
    ] = None,
    columns: o.Columns = None,
    workers: Annotated[int | None, Option(help="Score --input on Ray Data, with this many cores.")] = None,
    json: o.Json = False,
    **flags: Any,
) -> None:
    """The best items for one session or user, or for a file of them."""
    if bool(ids) == bool(source) or bool(source) != bool(target):
        raise InputError("Give either ids, or both --input FILE and --output FILE.")
    if ids and workers is not None:
        raise InputError("--workers is for --input FILE.")
    rules = o.rules(flags)
    if source and target:
        rows = _with_progress(
            gpan.recommend_file,
            ref=ref,
            input=source,
            output=target,
            k=k,
            items=items,
            columns=columns,
            workers=workers,
            explain=explain,
            **rules,
        )
        _print_written(rows, target, json)
        return
    recommender = gpan.load(ref, items=items)
    query = recommender.model.task.parse_query(recommender.vocabularies, ids or ())
    _print_rows(recommender.recommend([query], k, explain=explain, **rules), recommender, json)


@app.command()
@o.rule_flags
def similar(
    ref: o.Ref,
    item: Annotated[str, Argument(help="The item's id.")],
    k: o.K = 20,
    items: o.NewItems = None,
    json: o.Json = False,
    **flags: Any,
) -> None:
    """The items most like one item, for its product page."""
    rules = o.rules(flags)
    recommender = gpan.load(ref, items=items)
    _print_rows(recommender.similar(item, k, **rules), recommender, json)


@app.command()
@o.rule_flags
def together(
    ref: o.Ref,
    cart: Annotated[list[str], Argument(help="The items in the cart.", metavar="ITEM...")],
    user: Annotated[str | None, Option(help="Whose cart it is.", metavar="ID")] = None,
    k: o.K = 20,
    items: o.NewItems = None,
    json: o.Json = False,
    **flags: Any,
) -> None:
    """The items that best complete a cart."""
    rules = o.rules(flags)
    recommender = gpan.load(ref, items=items)
    _print_rows(recommender.together([{"user": user, "items": cart}], k, **rules), recommender, json)


@app.command()
def audience(
    ref: o.Ref,
    item: Annotated[str, Argument(help="The item's id.")],
    k: Annotated[int, Option("-k", help="How many users.")] = 20,
    exclude_seen: Annotated[
        bool | None, Option("--exclude-seen/--include-seen", help="Leave out the users who have had it.")
    ] = None,
    items: o.NewItems = None,
    json: o.Json = False,
) -> None:
    """The users most likely to want one item, for a mailing."""
    recommender = gpan.load(ref, items=items)
    if recommender.unknown_items([item]):
        raise InputError(
            f"The model does not know the item {item!r}. Give a new one's row with --items FILE."
        )
    _print_rows(recommender.audience(item, k, exclude_seen=exclude_seen), recommender, json)


@app.command()
def export(
    ref: o.Ref,
    target: Annotated[str, Option("--output", help="The Parquet file to write.", metavar="FILE")],
    items: o.NewItems = None,
    json: o.Json = False,
) -> None:
    """Write each item's vector, for a vector database."""
    _print_written(gpan.export(ref, target, items=items), target, json)


def _print_rows(rows: "pd.DataFrame", recommender: "Recommender", json: bool) -> None:
    if json:
        unknown = {"unknown": rows.attrs["unknown"]} if rows.attrs else {}
        records = rows.astype(object).where(rows.notna(), None).to_dict("records")
        output.print_json({"rows": records, **unknown})
    else:
        output.print_recommendations(recommender.with_titles(rows))


def _print_written(rows: int, target: str, json: bool) -> None:
    output.print_json({"rows": rows}) if json else print(f"Wrote {rows:,} rows to {redact_url(target)}.")


@app.command()
def serve(
    ref: o.Ref,
    host: Annotated[str, Option(help="Any address but loopback needs GPAN_SERVE_TOKEN.")] = LOOPBACK,
    port: int = 8080,
    workers: Annotated[int, Option(help="Processes. Each uses one core and holds the model.")] = 1,
    allow: Annotated[
        list[str] | None, Option(help="Only these items: A,B or @FILE, which is followed.")
    ] = None,
    exclude: Annotated[list[str] | None, Option(help="Never these items: A,B or @FILE, likewise.")] = None,
    items: Annotated[
        str | None, Option(help="A table of new or changed items, likewise.", metavar="FILE")
    ] = None,
    rules: Annotated[
        str | None, Option(help="Named sets of rules in YAML, likewise.", metavar="FILE")
    ] = None,
    events: Annotated[
        str | None, Option(help="The stream of posted events. Default: in GPAN_HOME.", metavar="FOLDER|URL")
    ] = None,
    challenger: Annotated[str | None, Option(help="A model to test against this one.", metavar="REF")] = None,
    share: Annotated[
        float | None, Option(help="The challenger's part of the visitors. Default: 0.1.")
    ] = None,
) -> None:
    """Answer over HTTP. With models:/NAME@champion, follow every promotion and rollback."""
    with suppress(KeyboardInterrupt):  # a server's normal end
        gpan.serve(**o.keywords(locals(), allow=o.listed(allow), exclude=o.listed(exclude)))


@app.command()
def retrain(
    name: o.Registered,
    model: Annotated[str | None, Option(help="Default: the champion's, else chosen by the data.")] = None,
    data: o.Data = "demo",
    task: o.Task = None,
    items: o.Items = None,
    columns: o.Columns = None,
    window: o.Window = None,
    holdout: o.Holdout = None,
    margin: o.Margin = None,
    warm: o.Warm = None,
    accept_change: o.AcceptChange = False,
    max_age: o.MaxAge = None,
    trials: Annotated[
        int | None, Option(help="Run a new search with this many trials.", rich_help_panel="Search")
    ] = None,
    time_budget: o.TimeBudget = None,
    space: o.Space = None,
    parallel: o.Parallel = None,
    networks: o.Networks = None,
    settings: o.Set = None,
    config: o.Config = None,
    preset: o.Preset = None,
    seed: o.Seed = None,
    goal: o.Goal = None,
    workers: o.Workers = 1,
    cpus: o.Cpus = None,
    gpus: o.Gpus = None,
    storage: o.Storage = None,
    json: o.Json = False,
) -> None:
    """Train on the latest data, and promote the result if it passes. Keeping the champion also exits 0."""
    decision = _with_progress(gpan.retrain, **o.keywords(locals()))
    output.print_json(asdict(decision)) if json else output.print_decision(name, decision)
    if decision.failed:
        raise TrainingError(decision.reason)


@app.command()
def rollback(name: o.Registered, json: o.Json = False) -> None:
    """Give the champion alias back to the version that had it before, and hold it there."""
    change = gpan.rollback(name)
    if json:
        output.print_json(asdict(change))
    else:
        print(f"Version {change.version} of {name} is the champion again, in place of version {change.was}.")
        print(f"No retraining replaces it until you run: gpan promote {name} [VERSION]")


@app.command()
def promote(
    name: o.Registered,
    version: Annotated[int | None, Argument(help="Default: the newest that passed the gate.")] = None,
    json: o.Json = False,
) -> None:
    """Make a version the champion by hand, and lift the hold that a rollback sets."""
    change = gpan.promote(name, version)
    if json:
        output.print_json(asdict(change))
    else:
        replaced = f", in place of version {change.was}" * (change.was not in (None, change.version))
        print(f"Version {change.version} of {name} is the champion{replaced}. Retrainings may replace it.")


@app.command()
def forget(
    name: o.Registered,
    user: Annotated[list[str], Option(help="The user's id. Repeat the flag for several.", metavar="ID")],
    events: o.Stream = None,
    json: o.Json = False,
) -> None:
    """Erase a user from the stored models, events, checkpoints and cache, and from later retrainings."""
    erasure = gpan.forget(name, user, events=events)
    if json:
        output.print_json(asdict(erasure))
    else:
        print(f"Stored models rewritten: {erasure.models}, with {len(erasure.versions)} versions of {name}.")
        print(f"Live events and shown lists erased: {erasure.events:,}.")
        print(f"Runs whose checkpoints were deleted: {erasure.checkpoints}. The data cache was emptied.")
        print(f"Retrainings of {name} skip these rows from now on. Not reached:")
        for place in erasure.not_reached:
            print(f"- {printable(place)}")


@app.command()
def prune(
    name: o.Registered,
    keep: Annotated[int, Option(help="How many versions before the champion to keep.", metavar="N")],
    events_older_than: Annotated[
        str | None, Option(help="Also delete live events past this age, such as 90d.", metavar="AGE")
    ] = None,
    events: o.Stream = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what would be deleted.")] = False,
    json: o.Json = False,
) -> None:
    """Delete old versions and their files. What an alias or a rollback needs always stays."""
    pruning = _with_progress(gpan.prune, **o.keywords(locals()))
    if json:
        output.print_json(asdict(pruning))
    else:
        verb = "Would delete" if dry_run else "Deleted"
        total = len(pruning.deleted) + len(pruning.kept)
        megabytes = pruning.freed_bytes / 1e6
        print(f"{verb} {len(pruning.deleted)} of {total} versions of {name}: {megabytes:,.1f} MB.")
        if events_older_than:
            print(f"{verb} {pruning.events:,} live events and shown lists.")


@app.command()
def ui(port: Annotated[int, Option(min=1, max=65535)] = 5000) -> None:
    """Serve MLflow's UI on the store that gpan writes to."""
    from gpan.tracking.settings import tracking_uri
    from gpan.tracking.store import TrackingStore
    from gpan.tracking.ui import exec_mlflow_ui

    if (store := tracking_uri()).startswith("http"):
        print(f"The runs are on a server with its own UI: {redacted(store)}")
        return
    page = f"experiments/{TrackingStore().experiment_id}/runs?workflowType=machine_learning"
    print(f"Starting http://{LOOPBACK}:{port}/#/{page}", flush=True)
    exec_mlflow_ui(store, port)


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def head(context: Context) -> None:
    """Run a Ray head on this machine until Ctrl-C. Further flags go to `ray start`."""
    from gpan.distributed.local import exec_ray_head

    exec_ray_head(context.args)
