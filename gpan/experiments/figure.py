"""The papers' figures, drawn from a study's runs."""

import io
from collections.abc import Sequence
from itertools import cycle

import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from gpan.catalog.models import short_name
from gpan.core.metrics import metric_label
from gpan.experiments.designs import Study
from gpan.experiments.styles import STYLES
from gpan.experiments.summary import Row, VariantResult
from gpan.experiments.tables import number

FULL, OTHER, PAPER = "#2166ac", "#a6bddb", "#b2182b"
LINES = ("#8c8c8c", "#e08214", "#1b7837", "#9970ab", "#35b0ab", "#c51b7d")
LOSS = "train/loss"


def draw(study: Study, rows: Sequence[Row], runs: Sequence[VariantResult]) -> bytes:
    """The study's figure as PNG bytes: bars, lines over its axis, or validation curves."""
    style, table = STYLES[study.task], pd.DataFrame(rows)
    names = (
        [*style.curves, LOSS] if study.by_epoch else [name for name in style.drawn if f"test/{name}" in table]
    )
    height = 3.8 if study.by_epoch or study.axis else 1.5 + 0.32 * len(rows)
    figure = Figure(figsize=(11, height), dpi=130, layout="constrained")
    legend: dict[str, Artist] = {}
    for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        axes.spines[["top", "right"]].set_visible(False)
        if study.by_epoch:
            _curves(axes, study, runs, name)
        else:
            columns = {
                kind: table.get(f"{kind}/{name}", float("nan")) for kind in ("test", "std", "published")
            }
            shown = table.assign(**columns)
            (_lines if study.axis else _bars)(axes, study, shown)
            axes.set_title(f"test/{metric_label(name)}")
        legend |= {label: handle for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    if legend:
        figure.legend(
            legend.values(), legend.keys(), loc="outside lower center", ncols=len(legend), frameon=False
        )
    figure.savefig(picture := io.BytesIO(), format="png")
    return picture.getvalue()


def _bars(axes: Axes, study: Study, shown: pd.DataFrame) -> None:
    colours = [FULL if name == study.full else OTHER for name in shown["variant"]]
    axes.barh(shown["variant"], shown["test"], xerr=shown["std"].fillna(0), color=colours)
    for place, value in enumerate(shown["test"]):
        text = number(value)
        axes.annotate(text, (1, place), xycoords=axes.get_yaxis_transform(), va="center")
    if shown["published"].notna().any():
        axes.plot(shown["published"], shown["variant"], "D", color=PAPER, markersize=5, label="the paper")
    axes.invert_yaxis()


def _lines(axes: Axes, study: Study, shown: pd.DataFrame) -> None:
    level, colours = str(study.axis), cycle(LINES)
    for model, own in shown.groupby("model", sort=False):
        line, colour = own.sort_values(level), FULL if model == short_name(study.model) else next(colours)
        std = line["std"].fillna(0)
        axes.errorbar(line[level], line["test"], std, fmt="o-", color=colour, ms=4, label=model)
        if line["published"].count() > 1:  # a lone point is no curve, and is in the table
            axes.plot(line[level], line["published"], "D--", color=PAPER, markersize=5, label="the paper")
    axes.set(xlabel=level + " (%)" * (level == "sparsity"), xticks=shown[level].unique())


def _curves(axes: Axes, study: Study, runs: Sequence[VariantResult], metric: str) -> None:
    """The mean over the seeds that got that far, in a band from the lowest to the highest."""
    points = pd.DataFrame(
        {"variant": run.variant.name, "epoch": epoch.number, "value": epoch.metrics.get(metric, float("nan"))}
        for run in runs
        for epoch in run.history.epochs
    )
    for place, (name, own) in enumerate(points.groupby("variant", sort=False)):
        line, colour = own.groupby("epoch")["value"], FULL if name == study.full else LINES[place]
        axes.plot(line.mean(), "o-", color=colour, markersize=3, label=name)
        axes.fill_between(line.mean().index, line.min(), line.max(), color=colour, alpha=0.15, linewidth=0)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set(title=metric_label(metric) + ", with any L2 term" * (metric == LOSS), xlabel="epoch")
