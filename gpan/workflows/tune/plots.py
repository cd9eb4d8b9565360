"""A search's plots, each as PNG bytes: its history, and the importance of its keys."""

import optuna
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from optuna.importance import get_param_importances
from optuna.trial import TrialState

from gpan.core.metrics import metric_label
from gpan.experiments.page import as_png
from gpan.workflows.tune.sampling import study_of
from gpan.workflows.tune.trials import FAILED, FINISHED, PRUNED, Trials

BLUE, GREY, RED = "#2166ac", "#8c8c8c", "#b2182b"
MIN_TRIALS = 8


def history_plot(trials: Trials) -> bytes:
    figure, axes = _new_plot(3.6)
    for outcome, label, face, edge in (
        (FINISHED, "finished", BLUE, BLUE),
        (PRUNED, "pruned (the network alone)", "none", GREY),
    ):
        values = {t.number: trials.value(t) for t in trials.all if t.outcome == outcome}
        if known := {number: value for number, value in values.items() if value is not None}:
            axes.scatter(list(known), list(known.values()), facecolors=face, edgecolors=edge, label=label)
    if failed := [trial.number for trial in trials.all if trial.outcome == FAILED]:
        bottom_edge = axes.get_xaxis_transform()
        axes.plot(failed, [0.03] * len(failed), "x", color=RED, transform=bottom_edge, label="failed")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set(
        title="Search history",
        xlabel="trial (0 is the starting config)",
        ylabel=metric_label(trials.metric),
    )
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    return as_png(figure)


def importance_plot(trials: Trials) -> bytes:
    """Each key's importance for the best kind of model, or else a line on why there is none to show."""
    kind = trials.contenders()[0].kind
    tried = study_of(trials, kind).get_trials(states=[TrialState.COMPLETE])
    complete = [trial for trial in tried if len(trial.params) == len(kind.space)]
    values = [trial.values[0] for trial in complete]
    if len(complete) < MIN_TRIALS or max(values) - min(values) <= trials.task.margin * abs(max(values)):
        cause = (
            f"it takes {MIN_TRIALS} complete trials"
            if len(complete) < MIN_TRIALS
            else "the trials differ by no more than good models do by luck"
        )
        figure = Figure(figsize=(9, 0.4), dpi=110)
        figure.text(0.5, 0.5, f"No key is ranked by importance: {cause}.", ha="center", va="center")
        return as_png(figure)
    study = optuna.create_study(direction="maximize")
    study.add_trials(complete)
    importances = get_param_importances(study, params=list(kind.space))
    figure, axes = _new_plot(1.2 + 0.3 * len(importances))
    bars = axes.barh(list(importances)[::-1], list(importances.values())[::-1], color=BLUE)
    axes.bar_label(bars, fmt="{:.0%}", padding=3)
    axes.set(
        title=f"Parameter importance, from {len(complete)} trials",
        xlabel="how much the best trials stand out by each key (PED-ANOVA)",
        xlim=(0, 1.08),
    )
    return as_png(figure)


def _new_plot(height: float) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(9, height), dpi=110, layout="constrained")
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes
