"""Prints results to standard output, as tables or JSON."""

import json
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table

from gpan.core.errors import printable, redact_url
from gpan.core.metrics import ITEM_GROUPS, PAGES, RARE_BELOW, Metrics, metric_label

if TYPE_CHECKING:
    import pandas as pd

    from gpan.core.dataset import DataReport
    from gpan.recommender import Recommender
    from gpan.workflows.result import Result
    from gpan.workflows.retrain.gate import Decision
    from gpan.workflows.study import StudyResult

LEADERBOARD_ROWS = 15
TEXT_COLUMNS = ("model", "variant", "outcome", "targets", "lists")


def show(result: Any, print_text: Callable[[Any], None], as_json: bool) -> None:
    """Print the dataclass that an API function has returned."""
    print_json(asdict(result)) if as_json else print_text(result)


def show_rows(rows: "pd.DataFrame", recommender: "Recommender", as_json: bool) -> None:
    if as_json:
        unknown = {"unknown": rows.attrs["unknown"]} if rows.attrs else {}
        print_json({"rows": rows.astype(object).where(rows.notna(), None).to_dict("records"), **unknown})
    else:
        print_recommendations(recommender.with_titles(rows))


def show_written(rows: int, target: str, as_json: bool) -> None:
    print_json({"rows": rows}) if as_json else print(f"Wrote {rows:,} rows to {redact_url(target)}.")


def print_json(content: dict[str, Any]) -> None:
    print(json.dumps(content, allow_nan=False))


def print_report(report: "DataReport") -> None:
    rows = [("data", report.source), ("task", report.task), ("fingerprint", report.fingerprint)]
    rows += [("rows", f"{report.rows:,}"), ("items", f"{report.items:,}")]
    rows += [("dropped", f"{count:,}: {reason}") for reason, count in report.dropped.items()]
    rows += [("examples", ", ".join(f"{count:,} {name}" for name, count in report.examples.items()))]
    _print_pairs(*rows, *report.notes.items())


def print_result(result: "Result") -> None:
    from gpan.tracking.ui import LOCAL_UI

    if result.verdict:
        print(printable(result.verdict["text"]))
    if result.trials:
        names = [name for name in result.trials[0] if name not in ("run_id", "error", "seconds")]
        shown = result.trials[:LEADERBOARD_ROWS]
        of_all = f" (the best {len(shown)} of {len(result.trials)})" * (len(shown) < len(result.trials))
        cells = [[_cell(row[n], ".4f" if "val/" in n else ".3g") for n in names] for row in shown]
        _print_table(f"Leaderboard{of_all}", list(map(metric_label, names)), cells)
    print_scores(result)
    needs_ui = not result.compare or result.compare.startswith(LOCAL_UI)
    print()
    _print_pairs(
        ("Run", f"{result.name} ({result.run_id}), {result.seconds:.0f} s"),
        ("Model", result.model),
        ("Config", result.winner),
        ("Report", result.report),
        ("Use it", f"gpan recommend {result.run_id} ID..."),
        ("Compare", ", then ".join(filter(None, ("gpan ui" * needs_ui, result.compare)))),
    )


def print_scores(result: "Result") -> None:
    from gpan.catalog.models import task_of

    model = str(result.config["model"])
    headline = task_of(result.config).headline
    rows = {model: result.metrics} | {name: m for name, m in result.baselines.items() if name != model}
    goal = f", for the goal {result.config['data.goal']}" if result.config.get("data.goal") else ""
    for split, title in (("val", "Validation"), ("test", "Test")):
        if keys := [key for name in headline if (key := f"{split}/{name}") in result.metrics]:
            _print_metrics(title + goal, rows, keys, f"{split}/")
    for page, title in PAGES.items():
        if keys := [key for key in result.metrics if key.startswith(f"test/{page}_")]:
            _print_metrics(f"Test, {title}", rows, keys, f"test/{page}_")
    _print_item_groups(result.metrics)
    if share := result.metrics.get("test/unknown_targets"):
        print(f"{share:.1%} of the test targets are unknown to the model, and count as misses.")
    if result.versus_baseline:
        print(result.versus_baseline["text"])
    if result.figures:
        print(result.figures)
    if result.live:
        _print_live(result.live)
    if result.rules:
        _print_rules_cost(result.rules)


def print_study(result: "StudyResult") -> None:
    from gpan.experiments.tables import sections

    print(printable(result.answer))
    for section in sections(result.design, result.rows, result.baselines):
        _print_table(section.title, list(section.cells.columns), section.cells.to_numpy().tolist())
    print()
    run = f"{result.name} ({result.run_id}), {result.seconds:.0f} s"
    _print_pairs(("Run", run), ("Report", result.report), ("Compare", "gpan ui"))


def print_decision(name: str, decision: "Decision") -> None:
    age = decision.data_age_seconds
    promoted = f"version {decision.version}" if decision.promoted else f"nothing ({decision.decision})"
    champion = f"version {decision.champion}: models:/{name}@champion" if decision.champion else "none"
    _print_pairs(
        ("Decision", f"promoted {promoted}"),
        ("Reason", decision.reason),
        ("Champion", champion),
        ("Lag", decision.lag and f"the champion is {decision.lag} behind the log"),
        ("Data age", None if age is None else f"its last event was {age / 3600:,.1f} hours ago"),
        ("Run", decision.run_id),
    )


def print_recommendations(recommendations: "pd.DataFrame") -> None:
    for argument, ids in recommendations.attrs.get("unknown", {}).items():
        if argument not in ("where", "pin"):  # those have had a warning of their own
            place = f" in --{argument}" if argument in ("allow", "exclude") else ""
            names = ", ".join(repr(text[:60]) for text in ids[:5]) + " and more" * (len(ids) > 5)
            print(f"The model does not know {names}{place}.")
    if recommendations.empty:
        print(f"The filters leave no {'item' if 'item' in recommendations else 'user'}.")
        return
    shown = recommendations.drop(columns=["query", "fallback"], errors="ignore")
    formats = [".4f" if name in ("score", "rating") else ".10g" for name in shown]
    rows = [list(map(_cell, row, formats)) for row in shown.itertuples(index=False)]
    _print_table("Recommendations", list(shown.columns), rows, list(shown.select_dtypes("str")))
    if "fallback" in recommendations and recommendations["fallback"].any():
        print("Fallback: the model knows none of the ids given, so this list is the same for everyone.")


def _print_live(live: dict[str, Any]) -> None:
    rows = {name: live[name] for name in ("frozen", "live", "trending")}
    _print_metrics("With live events", rows, list(live["live"]))
    print(
        f"Events are counted every {live['delay_seconds'] // 60:,} minutes. These figures are for "
        f"{live['examples']:,} of the {live['of_examples']:,} test examples."
    )
    print(live["text"])


def _print_rules_cost(cost: dict[str, Any]) -> None:
    names = [name.removeprefix("test/") for name in cost["with"]]
    before, after = cost["without"].values(), cost["with"].values()
    changes = [f"{new / old - 1:+.1%}" if old else "-" for old, new in zip(before, after, strict=True)]
    cells = [
        ["without rules", *(f"{value:.4f}" for value in before)],
        ["with rules", *(f"{value:.4f}" for value in after)],
        ["change", *changes],
    ]
    _print_table("What the rules cost", ["lists", *map(metric_label, names)], cells)
    print(cost["text"])


def _print_item_groups(metrics: Metrics) -> None:
    """The test figures by how often training had the target."""
    groups = [group for group in ITEM_GROUPS if f"test/{group}_targets" in metrics]
    if len(groups) > 1:
        prefix = f"test/{groups[0]}_"
        names = [key.removeprefix(prefix) for key in metrics if key.startswith(prefix) and "_at_" in key]
        cells = [[g, *(f"{metrics[f'test/{g}_{name}']:.4f}" for name in ("targets", *names))] for g in groups]
        title = f"Test, by the target's events in training (rare: under {RARE_BELOW})"
        _print_table(title, ["targets", "share", *map(metric_label, names)], cells)


def _cell(value: object, float_format: str) -> str:
    is_empty = value is None or value != value
    return "-" if is_empty else format(value, float_format if isinstance(value, float) else "")


def _print_pairs(*pairs: tuple[str, str | None]) -> None:
    """Those that have a value."""
    shown = [(name, value) for name, value in pairs if value]
    width = max(len(name) for name, _ in shown)
    for name, value in shown:
        print(f"{name:<{width}}  {printable(value)}")


def _print_metrics(title: str, models: Mapping[str, Metrics], keys: Sequence[str], prefix: str = "") -> None:
    labels = [metric_label(key.removeprefix(prefix)) for key in keys]
    cells = [[name, *(_cell(metrics.get(key), ".4f") for key in keys)] for name, metrics in models.items()]
    _print_table(title, ["model", *labels], cells)


def _print_table(
    title: str, names: Sequence[str], rows: Iterable[Sequence[str]], texts: Collection[object] = TEXT_COLUMNS
) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for name in names:
        table.add_column(name, justify="left" if name in texts else "right")
    for row in rows:
        table.add_row(*map(printable, row))
    # Wide enough never to cut a figure or an id short; ids are not markup.
    console = Console(width=10_000, markup=False, highlight=False, emoji=False)
    console.print(f"\n{title}", style="bold")
    console.print(table)
