"""A search's two plots: optimisation history and parameter importance."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from optuna.importance import FanovaImportanceEvaluator, get_param_importances

from gpan.core.metrics import metric_label
from gpan.workflows.tune.trials import Trials

BLUE, GREY, RED = "#2166ac", "#8c8c8c", "#b2182b"


def save_plots(trials: Trials, folder: Path) -> None:
    for name, draw in (("search_history", _plot_history), ("parameter_importance", _plot_importance)):
        figure = Figure(figsize=(7, 4), dpi=120, layout="constrained")
        axes = figure.subplots()
        axes.spines[["top", "right"]].set_visible(False)
        draw(trials, axes)
        figure.savefig(folder / f"{name}.png")


def _plot_history(trials: Trials, axes: Axes) -> None:
    def points(outcome: str) -> tuple[list[int], list[float]]:
        chosen = sorted((t.number, trials.value(t) or 0) for t in trials.all if t.outcome == outcome)
        return [number for number, _ in chosen], [value for _, value in chosen]

    numbers, values = points("finished")
    best = trials.sign * np.maximum.accumulate(trials.sign * np.array(values))
    last = max(trial.number for trial in trials.all)
    axes.step([*numbers, last], [*best, best[-1]], where="post", color=BLUE, alpha=0.4, label="best so far")
    axes.scatter(numbers, values, color=BLUE, label="finished", zorder=3)
    if points("pruned")[0]:
        axes.scatter(*points("pruned"), facecolors="none", edgecolors=GREY, label="pruned (fewer epochs)")
    if failed := points("failed")[0]:
        bottom_edge = axes.get_xaxis_transform()
        axes.plot(failed, [0.03] * len(failed), "x", color=RED, transform=bottom_edge, label="failed")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set(
        title="Search history", xlabel="trial (0 is the starting config)", ylabel=metric_label(trials.metric)
    )
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.15), ncols=4, frameon=False)


def _plot_importance(trials: Trials, axes: Axes) -> None:
    study = trials.study()
    complete = [t for t in study.trials if t.state.name == "COMPLETE" and len(t.params) == len(trials.space)]
    axes.set_title(f"Parameter importance, from {len(complete)} finished trials")
    if len({trial.value for trial in complete}) < 2:
        axes.set_axis_off()
        axes.text(0.5, 0.5, "It takes two finished trials that differ.", ha="center", color=GREY)
        return
    importances = get_param_importances(
        study, evaluator=FanovaImportanceEvaluator(seed=0), params=list(trials.space)
    )
    axes.bar_label(
        axes.barh(list(importances)[::-1], list(importances.values())[::-1], color=BLUE),
        fmt="{:.0%}",
        padding=3,
    )
    axes.set(xlabel=f"share of the variance in {metric_label(trials.metric)} (fANOVA)", xlim=(0, 1.08))
