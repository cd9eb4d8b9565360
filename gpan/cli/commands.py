"""The commands."""

from dataclasses import asdict
from functools import partial
from typing import Annotated

from typer import Argument, Context, Option, Typer

import gpan
from gpan.cli import options as o
from gpan.core.errors import InputError, TrainingError
from gpan.core.redaction import shown

app = Typer(
    help="Tune, train and ship graph-attention recommenders.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.command("data")
def describe(
    data: Annotated[str, Argument(help=o.DATA_HELP)] = "demo",
    task: o.Task = None,
    test: o.Test = None,
    columns: o.Columns = None,
    settings: o.Set = None,
    seed: o.Seed = None,
    json: o.Json = False,
) -> None:
    """Show what was read, dropped and split."""
    from gpan.catalog.data import infer_task
    from gpan.catalog.models import MAIN_MODEL, configure
    from gpan.cli import pages
    from gpan.ops.reading import load_log

    task = infer_task(data, columns, task)
    config = configure(MAIN_MODEL[task], {**o.overrides(settings), **({"seed": seed} if seed else {})})
    report = load_log(data, config, test=test, columns=columns).split(config).report
    pages.print_json(asdict(report)) if json else pages.print_report(report)


@app.command()
def train(
    model: o.Model,
    data: o.Data = "demo",
    test: o.Test = None,
    columns: o.Columns = None,
    settings: o.Set = None,
    config: o.Config = None,
    preset: o.Preset = None,
    seed: o.Seed = None,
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
    given = o.request_fields(locals())
    from gpan.cli import pages, terminal
    from gpan.ops import train as ops
    from gpan.ops.request import Request

    with terminal.progress() as progress:
        result = ops.train(Request(**given), progress)
    pages.print_json(asdict(result)) if json else pages.print_result(result)


@app.command()
def tune(
    model: o.Model,
    data: o.Data = "demo",
    test: o.Test = None,
    columns: o.Columns = None,
    trials: o.Trials = None,
    time_budget: o.TimeBudget = None,
    space: o.Space = None,
    parallel: o.Parallel = None,
    settings: o.Set = None,
    config: o.Config = None,
    preset: o.Preset = None,
    seed: o.Seed = None,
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
    given = o.request_fields(locals())
    from gpan.cli import pages, terminal
    from gpan.ops import tune as ops
    from gpan.ops.request import Request, Search

    with terminal.progress() as progress:
        result = ops.tune(Request(**given), Search(trials, time_budget, space, parallel), progress)
    pages.print_json(asdict(result)) if json else pages.print_result(result)


@app.command()
def study(
    study: o.Study,
    data: o.Data = "demo",
    test: o.Test = None,
    columns: o.Columns = None,
    task: o.Task = None,
    seeds: o.Seeds = 1,
    only: o.Only = None,
    parallel: o.RunsAtOnce = None,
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
    given = o.request_fields(locals())
    from gpan.cli import pages, terminal
    from gpan.ops import study as ops
    from gpan.ops.request import Request

    chosen = ops.choose(study, task, data, columns)
    with terminal.progress() as progress:
        scope = ops.Scope(seeds, o.item_list(only), parallel)
        result = ops.study(chosen, Request(chosen.model, **given), scope, progress)
    pages.print_json(asdict(result)) if json else pages.print_study(chosen, result)


@app.command()
def evaluate(
    ref: o.Ref, data: o.Data = "demo", test: o.Test = None, columns: o.Columns = None, json: o.Json = False
) -> None:
    """Test a saved model on the events that it has not learned, beside the baselines."""
    from gpan.cli import pages, terminal
    from gpan.ops import evaluate as ops

    with terminal.progress() as progress:
        result = ops.evaluate(ref, data, test, columns, progress)
    pages.print_json(asdict(result)) if json else pages.print_scores(result)


@app.command()
def recommend(
    ref: o.Ref,
    ids: Annotated[list[str] | None, Argument(help="A session's items, oldest first, or one user.")] = None,
    k: Annotated[int, Option("-k", help="How many items.")] = 20,
    exclude_seen: Annotated[
        bool | None,
        Option(
            "--exclude-seen/--include-seen",
            help="Leave out items already clicked or rated. Default: only for ratings.",
            show_default=False,
        ),
    ] = None,
    allow: Annotated[list[str] | None, Option(help="Only these items: A,B or @FILE. Repeatable.")] = None,
    exclude: Annotated[list[str] | None, Option(help="Never these items: A,B or @FILE. Repeatable.")] = None,
    source: Annotated[str | None, Option("--input", help="A file of sessions or users.")] = None,
    output: Annotated[str | None, Option(help="Where the answers to --input go.")] = None,
    columns: o.Columns = None,
    json: o.Json = False,
) -> None:
    """The best items for one session or user, or for a file of them."""
    if bool(ids) == bool(source) or bool(source) != bool(output):
        raise InputError("Give either ids, or both --input FILE and --output FILE.")
    from gpan.cli import pages, terminal

    recommender, allow, exclude = gpan.load(ref), o.item_list(allow), o.item_list(exclude)
    if source and output:
        from gpan.recommender.bulk import recommend_file

        with terminal.progress() as progress:
            rows = recommend_file(
                recommender,
                source,
                output,
                k=k,
                exclude_seen=exclude_seen,
                allow=allow,
                exclude=exclude,
                columns=columns,
                on_progress=partial(progress.advance, "Recommending"),
                on_note=progress.say,
            )
        pages.print_json({"rows": rows}) if json else print(f"Wrote {rows:,} rows to {shown(output)}.")
        return
    assert ids
    by_user = recommender.model.task.queries == "users"
    if by_user and len(ids) > 1:
        raise InputError(f"This model takes one user, not {len(ids)}. For many, give --input and --output.")
    answer = recommender.recommend(
        ids if by_user else [ids], k, exclude_seen=exclude_seen, allow=allow, exclude=exclude
    )
    pages.print_json({"rows": answer.to_dict("records")}) if json else pages.print_answer(answer)


@app.command()
def retrain(
    registered: o.Registered,
    model: Annotated[
        str | None, Option(help="Default: the champion's, else gpan or gat by the data.")
    ] = None,
    data: o.Data = "demo",
    columns: o.Columns = None,
    window: o.Window = None,
    holdout: o.Holdout = None,
    margin: o.Margin = None,
    warm: o.Warm = None,
    accept_change: o.AcceptChange = False,
    max_age: o.MaxAge = None,
    trials: Annotated[
        int | None, Option(help="Search afresh, with so many trials.", rich_help_panel="Search")
    ] = None,
    time_budget: o.TimeBudget = None,
    space: o.Space = None,
    parallel: o.Parallel = None,
    settings: o.Set = None,
    config: o.Config = None,
    preset: o.Preset = None,
    seed: o.Seed = None,
    workers: o.Workers = 1,
    cpus: o.Cpus = None,
    gpus: o.Gpus = None,
    storage: o.Storage = None,
    json: o.Json = False,
) -> None:
    """Train on the latest data, and promote the result if it passes. Keeping the champion is status 0 too."""
    given = o.request_fields(locals())
    from gpan.cli import pages, terminal
    from gpan.ops import retrain as ops
    from gpan.ops.request import Request, Search
    from gpan.ops.retraining.policy import Code, Policy

    search = Search(trials, time_budget, space, parallel)
    policy = Policy(window, holdout, margin, warm, accept_change, max_age)
    with terminal.progress() as progress:
        given["model"] = model or ""
        request = Request(**given)
        decision = ops.retrain(registered, request, search if search != Search() else None, policy, progress)
    pages.print_json(asdict(decision)) if json else pages.print_decision(registered, decision)
    if decision.decision == Code.STALE_DATA:
        raise TrainingError(decision.reason)


@app.command()
def rollback(registered: o.Registered, json: o.Json = False) -> None:
    """Give the champion alias back to the version that had it before, and hold it there."""
    from gpan.cli import pages
    from gpan.ops import retrain as ops

    was, now = ops.rollback(registered)
    if json:
        pages.print_json({"version": now, "was": was})
    else:
        print(f"Version {now} of {registered} is the champion again, in place of version {was}.")
        print(f"No retraining replaces it until you run: gpan promote {registered} [VERSION]")


@app.command()
def promote(
    registered: o.Registered,
    version: Annotated[int | None, Argument(help="Default: the newest that passed the gate.")] = None,
    json: o.Json = False,
) -> None:
    """Make a version the champion by hand, and lift the hold that a rollback sets."""
    from gpan.cli import pages
    from gpan.ops import retrain as ops

    was, now = ops.promote(registered, version)
    if json:
        pages.print_json({"version": now, "was": was})
    else:
        replaced = f", in place of version {was}" * (was not in (None, now))
        print(f"Version {now} of {registered} is the champion{replaced}. Retrainings may replace it.")


@app.command()
def ui(port: Annotated[int, Option(min=1, max=65535)] = 5000) -> None:
    """Serve MLflow's UI on the store that gpan writes to."""
    from gpan.core.redaction import redacted
    from gpan.ops.loopback import LOOPBACK, become_mlflow_ui
    from gpan.ops.places import tracking_uri
    from gpan.ops.tracking import Store

    if (store := tracking_uri()).startswith("http"):
        print(f"The runs are on a server with its own UI: {redacted(store)}")
        return
    page = f"experiments/{Store().experiment_id}/runs?workflowType=machine_learning"
    print(f"Starting http://{LOOPBACK}:{port}/#/{page}", flush=True)
    become_mlflow_ui(store, port)


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def head(context: Context) -> None:
    """Run a Ray head on this machine until Ctrl-C. Further flags go to `ray start`."""
    from gpan.ops.loopback import become_ray_head

    become_ray_head(context.args)
