"""A search's plots, each as PNG bytes: the gains over the start, the history, and parameter importance."""

from collections.abc import Sequence

import optuna
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from optuna.importance import get_param_importances
from optuna.trial import TrialState

from gpan.core.intervals import CONFIDENCE
from gpan.core.metrics import metric_label
from gpan.experiments.page import as_png
from gpan.workflows.tune.sampling import study_of
from gpan.workflows.tune.trials import FAILED, FINISHED, PRUNED, Trials
from gpan.workflows.tune.verdict import Interval

BLUE, GREY, RED = "#2166ac", "#8c8c8c", "#b2182b"
MAX_GAINS, MIN_TRIALS = 12, 8


def gains_plot(trials: Trials, intervals: Sequence[Interval]) -> bytes:
    shown = sorted(intervals, key=lambda interval: interval.gain)[-MAX_GAINS:]
    figure, axes = _new_plot(1.3 + 0.3 * len(shown))
    for place, interval in enumerate(shown):
        colour = BLUE if interval.gain > interval.reach else GREY
        axes.errorbar(interval.gain, place, xerr=interval.reach, fmt="o", color=colour, capsize=3)
    axes.axvline(0, color="black", linewidth=1)
    axes.set_yticks(range(len(shown)), [f"trial {interval.trial.number}" for interval in shown])
    axes.set(
        title="Full runs against the start",
        xlabel=f"gain in {metric_label(trials.metric)}, with {CONFIDENCE:.0%} intervals that allow for "
        "seeds, and for the choice among many",
        ylim=(-0.6, len(shown) - 0.4),
    )
    return as_png(figure)


def history_plot(trials: Trials) -> bytes:
    figure, axes = _new_plot(3.6)
    pruned = "screened only" if trials.screens else "pruned (fewer epochs)"
    is_screening = trials.screens and len(trials.all) > 1
    value_of = trials.first_round_value if is_screening else trials.value
    for outcome, label, face in ((FINISHED, "trained in full", BLUE), (PRUNED, pruned, "none")):
        values = {t.number: value_of(t) for t in trials.all if t.outcome == outcome}
        if known := {number: value for number, value in values.items() if value is not None}:
            edge = BLUE if outcome == FINISHED else GREY
            axes.scatter(
                list(known), list(known.values()), facecolors=face, edgecolors=edge, label=label, zorder=3
            )
    if len(seeds := [seed.value for seed in trials.seeds.values()]) > 1:
        axes.axhspan(
            min(seeds), max(seeds), color=BLUE, alpha=0.15, label=f"the start, over {len(seeds)} seeds"
        )
    if failed := [trial.number for trial in trials.all if trial.outcome == FAILED]:
        bottom_edge = axes.get_xaxis_transform()
        axes.plot(failed, [0.03] * len(failed), "x", color=RED, transform=bottom_edge, label="failed")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set(
        title="Screening" if is_screening else "Search history",
        xlabel="trial (0 is the starting config)",
        ylabel=metric_label(trials.metric),
    )
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    return as_png(figure)


def importance_plot(trials: Trials, differ_beyond_seeds: bool) -> bytes:
    """Each key's importance, or else a line on why there is none to show."""
    tried = study_of(trials).get_trials(states=[TrialState.COMPLETE])
    complete = [trial for trial in tried if len(trial.params) == len(trials.space)]
    if len(complete) < MIN_TRIALS or not differ_beyond_seeds:
        cause = (
            f"it takes {MIN_TRIALS} complete trials"
            if len(complete) < MIN_TRIALS
            else "the trials differ by no more than seeds do"
        )
        figure = Figure(figsize=(9, 0.4), dpi=110)
        figure.text(0.5, 0.5, f"No key is ranked by importance: {cause}.", ha="center", va="center")
        return as_png(figure)
    study = optuna.create_study(direction="maximize")
    study.add_trials(complete)
    importances = get_param_importances(study, params=list(trials.space))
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
