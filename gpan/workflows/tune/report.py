"""A search's report: the verdict, the plots and the leaderboard on one page."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from gpan.catalog.models import task_of
from gpan.core.metrics import metric_label
from gpan.experiments.page import PAGE, Section, render_page
from gpan.experiments.tables import number
from gpan.workflows.result import Result
from gpan.workflows.tune.plots import history_plot, importance_plot
from gpan.workflows.tune.trials import Trial, Trials

MAX_ROWS = 200


def write_report(
    folder: Path, trials: Trials, winner: Trial, result: Result, answer: str, facts: Mapping[str, str]
) -> None:
    """Write the page, and its plots as files of their own."""
    history, importance = history_plot(trials), importance_plot(trials)
    (folder / "search_history.png").write_bytes(history)
    (folder / "parameter_importance.png").write_bytes(importance)
    start = trials.kinds[0].base.name
    page = render_page(
        f"gpan search: {result.name}",
        f"Does any setting of {', '.join(trials.searched)} beat the starting config of {start}?",
        answer,
        {"Every config in the order tried": history, "What each key explains": importance},
        [*_test_figures(result), *_members(result), _settings(trials, winner), _leaderboard(trials)],
        facts,
    )
    (folder / PAGE).write_text(page, "utf-8")


def _test_figures(result: Result) -> list[Section]:
    names = [key for name in task_of(result.config).headline if (key := f"test/{name}") in result.metrics]
    models = {**result.baselines, str(result.config["model"]): result.metrics}
    cells = pd.DataFrame(
        {"model": model} | {metric_label(name): number(own[name]) for name in names if name in own}
        for model, own in reversed(models.items())
    )
    note = f"Of the winner, refitted on training and validation together. {result.figures}"
    return [Section("Test figures", note, cells)] if names else []


def _members(result: Result) -> list[Section]:
    note = "Each row adds a network to those kept above it. A query's time is against the first alone."
    return [Section("Networks under one ranker", note, _cells(result.members))] if result.members else []


def _settings(trials: Trials, winner: Trial) -> Section:
    start, found = trials.row(trials.all[0]), trials.row(winner)
    cells = _cells({"key": key, "start": start[key], "winner": found[key]} for key in trials.searched)
    return Section("Settings", "winner.yaml, in the search's run, has every key.", cells)


def _leaderboard(trials: Trials) -> Section:
    ranked = trials.ranked()
    cells = _cells(map(trials.row, ranked[:MAX_ROWS]))
    note = "A pruned trial's figure is that of its network, without a ranker."
    note += f" These are the best {MAX_ROWS}; trials.csv has all." * (len(ranked) > MAX_ROWS)
    return Section(
        "Trials", note, cells if any(trial.error for trial in ranked) else cells.drop(columns="error")
    )


def _cells(rows: Iterable[Mapping[str, Any]]) -> pd.DataFrame:
    return pd.DataFrame(
        {metric_label(k): number(v) if v and k.startswith("val/") else _cell(v) for k, v in row.items()}
        for row in rows
    )


def _cell(value: object) -> str:
    return "" if value is None else f"{value:.3g}" if isinstance(value, float) else str(value)
