"""A search's report: the verdict, the plots and the leaderboard on one page."""

from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from gpan.catalog.models import task_of
from gpan.core.metrics import metric_label
from gpan.experiments.page import PAGE, Section, render_page
from gpan.experiments.tables import number
from gpan.workflows.result import Result, readable
from gpan.workflows.tune.noise import Noise
from gpan.workflows.tune.plots import gains_plot, history_plot, importance_plot
from gpan.workflows.tune.trials import Trial, Trials
from gpan.workflows.tune.verdict import intervals

MAX_ROWS = 200


def write_report(
    folder: Path,
    trials: Trials,
    noise: Noise | None,
    winner: Trial,
    result: Result,
    answer: str,
    facts: Mapping[str, str],
) -> None:
    """Write the page, and two of its plots as files of their own."""
    gains = intervals(trials, noise) if noise else []
    shows_importance = not (noise and noise.explains_first_round())
    history, importance = history_plot(trials), importance_plot(trials, shows_importance)
    (folder / "search_history.png").write_bytes(history)
    (folder / "parameter_importance.png").write_bytes(importance)
    pictures = {"The gain of each full run over the start": gains_plot(trials, gains)} if gains else {}
    pictures |= {"Every config in the order tried": history, "What each key explains": importance}
    page = render_page(
        f"gpan search: {result.name}",
        f"Does any setting of {', '.join(trials.space)} beat the starting config of {trials.base.name}?",
        answer,
        pictures,
        [*_test_figures(result), _settings(trials, winner), _leaderboard(trials)],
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


def _settings(trials: Trials, winner: Trial) -> Section:
    cells = pd.DataFrame(
        {"key": key, "start": _cell(value), "winner": _cell(winner.params[key])}
        for key, value in trials.start.items()
    )
    return Section("Settings", "winner.yaml, in the search's run, has every key.", cells)


def _leaderboard(trials: Trials) -> Section:
    ranked, rows = trials.ranked(), []
    for trial in ranked[:MAX_ROWS]:
        row = readable(trials.row(trial))
        rows.append(
            {
                metric_label(k): number(v) if v and k.endswith(trials.metric) else _cell(v)
                for k, v in row.items()
            }
        )
    cells = pd.DataFrame(rows)
    note = "Screened figures compare with one another, and not with those of full runs. " * trials.screens
    note += f"These are the best {MAX_ROWS}; trials.csv has all." * (len(ranked) > MAX_ROWS)
    return Section(
        "Trials", note, cells if any(trial.error for trial in ranked) else cells.drop(columns="error")
    )


def _cell(value: object) -> str:
    return "" if value is None else f"{value:.3g}" if isinstance(value, float) else str(value)
