"""The Typer commands. Each has the keywords of its API function as flags, calls it and prints its result."""

import inspect
import sys
from collections.abc import Callable
from contextlib import redirect_stdout, suppress
from dataclasses import asdict
from functools import partial, wraps
from typing import Annotated, Any, TypeVar

from typer import Context, Exit, Option, Typer

import gpan
from gpan.cli import options, output
from gpan.cli.options import NEW_ITEMS, REGISTERED, argument, flag
from gpan.cli.output import show, show_rows, show_written
from gpan.core.environment import LOOPBACK
from gpan.core.errors import InputError, TrainingError, printable, redacted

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


def command(function: Callable[..., object], **changed: Any) -> Callable[[Callable[..., None]], None]:
    """Register a command that has a flag for each keyword of an API `function`, and for each of its own.

    `changed` has the flags that are not those of `options.FLAGS`.
    """
    flags = options.FLAGS | changed

    def register(body: Callable[..., None]) -> None:
        @wraps(body)
        def run(**given: Any) -> None:
            body(**options.keywords(given))

        parameters = _keywords(function) | _keywords(body)
        parameters.pop("progress", None)
        run.__annotations__ = {name: flags[name] for name in parameters}
        run.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
            [
                each.replace(kind=each.KEYWORD_ONLY, annotation=flags[each.name])
                for each in parameters.values()
            ]
        )
        app.command()(run)

    return register


def _keywords(function: Callable[..., object]) -> dict[str, inspect.Parameter]:
    parameters = inspect.signature(function).parameters
    return {name: each for name, each in parameters.items() if each.kind != each.VAR_KEYWORD}


def _with_progress(function: Callable[..., T], *arguments: Any, **keywords: Any) -> T:
    """Call an API function. What libraries print goes to standard error, to keep --json clean."""
    with redirect_stdout(sys.stderr):
        return function(*arguments, **keywords, progress=True)


@command(gpan.data, data=argument(str, options.DATA_HELP))
def data(json: bool = False, **keywords: Any) -> None:
    """Show what was read, dropped and split."""
    show(gpan.data(**keywords), output.print_report, json)


@command(gpan.train)
def train(json: bool = False, **keywords: Any) -> None:
    """Train one model, test it, bring it up to the end of the log and save it."""
    show(_with_progress(gpan.train, **keywords), output.print_result, json)


@command(gpan.tune)
def tune(json: bool = False, **keywords: Any) -> None:
    """Search settings on validation, then refit the winner, test it once and save it."""
    show(_with_progress(gpan.tune, **keywords), output.print_result, json)


@command(gpan.space, model=argument(str, options.MODEL_HELP))
def space(model: str, task: str | None = None, json: bool = False) -> None:
    """Print a model's default search space, to edit and pass back as --space FILE."""
    from gpan.catalog.models import in_task, model_name
    from gpan.workflows.tune.default_space import default_space_text

    if json:
        output.print_json(gpan.space(model, task=task))
    else:
        print(default_space_text(in_task(model_name(model), task)), end="")


@command(gpan.study, **options.STUDY)
def study(json: bool = False, **keywords: Any) -> None:
    """Run one of the papers' experiments on your data, and write a report."""
    result = _with_progress(gpan.study, **keywords)
    if json:
        output.print_json({k: v for k, v in vars(result).items() if k != "design"})
    else:
        output.print_study(result)


@command(gpan.evaluate, items=NEW_ITEMS)
def evaluate(json: bool = False, **keywords: Any) -> None:
    """Test a saved model on the events that it has not learned, beside the baselines, and what rules cost."""
    show(_with_progress(gpan.evaluate, **keywords), output.print_scores, json)


@command(
    gpan.recommend_file,
    ids=argument(list[str], "A session's or a new user's items, oldest first; or one user."),
    input=flag(str, "A file of sessions or users."),
    output=flag(str, "Where to write the recommendations for --input."),
    workers=flag(int, "Score --input on Ray Data, with this many cores."),
    items=NEW_ITEMS,
)
def recommend(
    ref: str,
    ids: list[str] | None = None,
    input: str | None = None,
    output: str | None = None,
    items: str | None = None,
    json: bool = False,
    **keywords: Any,
) -> None:
    """The best items for one session or user, or for a file of them."""
    if bool(ids) == bool(input) or bool(input) != bool(output):
        raise InputError("Give either ids, or both --input FILE and --output FILE.")
    if output:
        rows = _with_progress(gpan.recommend_file, ref, input, output, items=items, **keywords)
        show_written(rows, output, json)
        return
    if "workers" in keywords:
        raise InputError("--workers is for --input FILE.")
    keywords.pop("columns", None)
    model = gpan.load(ref, items=items)
    query = model.model.task.parse_query(model.vocabularies, ids or ())
    show_rows(model.recommend([query], **keywords), model, json)


@command(gpan.similar, items=NEW_ITEMS)
def similar(ref: str, item: str, items: str | None = None, json: bool = False, **keywords: Any) -> None:
    """The items most like one item, for its product page."""
    model = gpan.load(ref, items=items)
    show_rows(model.similar(item, **keywords), model, json)


@command(
    gpan.together,
    carts=argument(list[str], "The items in the cart.", "ITEM..."),
    user=flag(str, "Whose cart it is.", "ID"),
    items=NEW_ITEMS,
)
def together(
    ref: str,
    carts: list[str],
    user: str | None = None,
    items: str | None = None,
    json: bool = False,
    **keywords: Any,
) -> None:
    """The items that best complete a cart."""
    model = gpan.load(ref, items=items)
    show_rows(model.together([{"user": user, "items": carts}], **keywords), model, json)


@command(
    gpan.audience,
    k=flag(int, "How many users.", name="-k"),
    exclude_seen=flag(bool, "Leave out the users who have had it.", name="--exclude-seen/--include-seen"),
    items=NEW_ITEMS,
)
def audience(ref: str, item: str, items: str | None = None, json: bool = False, **keywords: Any) -> None:
    """The users most likely to want one item, for a mailing."""
    model = gpan.load(ref, items=items)
    if model.unknown_items([item]):
        raise InputError(
            f"The model does not know the item {item!r}. Give a new one's row with --items FILE."
        )
    show_rows(model.audience(item, **keywords), model, json)


@command(gpan.export, output=flag(str, "The Parquet file to write.", "FILE"), items=NEW_ITEMS)
def export(json: bool = False, **keywords: Any) -> None:
    """Write each item's vector, for a vector database."""
    show_written(gpan.export(**keywords), keywords["output"], json)


@command(gpan.serve, **options.SERVE)
def serve(**keywords: Any) -> None:
    """Answer over HTTP. With models:/NAME@champion, follow every promotion and rollback."""
    with suppress(KeyboardInterrupt):  # a server's normal end
        gpan.serve(**keywords)


@command(gpan.retrain, **options.RETRAIN)
def retrain(name: str, json: bool = False, **keywords: Any) -> None:
    """Train on the latest data, and promote the result if it passes. Keeping the champion also exits 0."""
    decision = _with_progress(gpan.retrain, name, **keywords)
    show(decision, partial(output.print_decision, name), json)
    if decision.failed:
        raise TrainingError(decision.reason)


@command(gpan.rollback, name=REGISTERED)
def rollback(name: str, json: bool = False) -> None:
    """Give the champion alias back to the version that had it before, and hold it there."""
    change = gpan.rollback(name)
    if json:
        output.print_json(asdict(change))
    else:
        print(f"Version {change.version} of {name} is the champion again, in place of version {change.was}.")
        print(f"No retraining replaces it until you run: gpan promote {name} [VERSION]")


@command(gpan.promote, name=REGISTERED, version=argument(int, "Default: the newest that passed the gate."))
def promote(name: str, version: int | None = None, json: bool = False) -> None:
    """Make a version the champion by hand, and lift the hold that a rollback sets."""
    change = gpan.promote(name, version)
    if json:
        output.print_json(asdict(change))
    else:
        replaced = f", in place of version {change.was}" * (change.was not in (None, change.version))
        print(f"Version {change.version} of {name} is the champion{replaced}. Retrainings may replace it.")


@command(
    gpan.forget, name=REGISTERED, user=flag(list[str], "The user's id. Repeat the flag for several.", "ID")
)
def forget(name: str, json: bool = False, **keywords: Any) -> None:
    """Erase a user from the stored models, events, checkpoints and cache, and from later retrainings."""
    erasure = gpan.forget(name, **keywords)
    if json:
        output.print_json(asdict(erasure))
    else:
        print(f"Stored models rewritten: {erasure.models}, with {len(erasure.versions)} versions of {name}.")
        print(f"Live events and shown lists erased: {erasure.events:,}.")
        print(f"Runs whose checkpoints were deleted: {erasure.checkpoints}. The data cache was emptied.")
        print(f"Retrainings of {name} skip these rows from now on. Not reached:")
        for place in erasure.not_reached:
            print(f"- {printable(place)}")


@command(
    gpan.prune,
    name=REGISTERED,
    keep=flag(int, "How many versions before the champion to keep.", "N"),
    events_older_than=flag(str, "Also delete live events past this age, such as 90d.", "AGE"),
    dry_run=flag(bool, "Only say what would be deleted.", name="--dry-run"),
)
def prune(name: str, json: bool = False, **keywords: Any) -> None:
    """Delete old versions and their files. What an alias or a rollback needs always stays."""
    pruning = _with_progress(gpan.prune, name, **keywords)
    if json:
        output.print_json(asdict(pruning))
    else:
        verb = "Would delete" if keywords["dry_run"] else "Deleted"
        total = len(pruning.deleted) + len(pruning.kept)
        megabytes = pruning.freed_bytes / 1e6
        print(f"{verb} {len(pruning.deleted)} of {total} versions of {name}: {megabytes:,.1f} MB.")
        if "events_older_than" in keywords:
            print(f"{verb} {pruning.events:,} live events and shown lists.")


@app.command()
def ui(port: Annotated[int, Option(min=1, max=65535)] = 5000) -> None:
    """Serve MLflow's UI on the store that gpan writes to."""
    from gpan.tracking.connection import tracking_uri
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
