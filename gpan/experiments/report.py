"""A study's files: its table as CSV and Markdown, its figure, and one page that needs no other file."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from gpan.catalog.models import short_name
from gpan.core.errors import InputError
from gpan.core.files import make_writable
from gpan.core.metrics import Metrics, metric_label
from gpan.experiments.designs import Study
from gpan.experiments.page import PAGE, Section, as_png, render_page
from gpan.experiments.summary import Row, VariantResult
from gpan.experiments.tables import STYLES, answer, number, sections

CSV, MARKDOWN, FIGURE = "table.csv", "table.md", "figure.png"
FILES = PAGE, CSV, MARKDOWN, FIGURE
TITLE = "gpan study"
REFERENCE, OTHER, PAPER = "#2166ac", "#8c8c8c", "#b2182b"
LINES = ("#8c8c8c", "#e08214", "#1b7837", "#9970ab", "#35b0ab", "#c51b7d")
LOSS = "train/loss"


def check_report_folder(folder: Path) -> None:
    """Refuse a folder that is not writable, or where a report would overwrite unrelated files."""
    make_writable(folder, "a report")
    ours = (folder / PAGE).is_file() and f"<title>{TITLE}: ".encode() in (folder / PAGE).read_bytes()
    if not ours and (taken := [name for name in FILES if (folder / name).exists()]):
        raise InputError(f"{folder} has a {taken[0]} that is not a study's. Choose another --out.")


def write_report(
    folder: Path,
    study: Study,
    runs: Sequence[VariantResult],
    rows: Sequence[Row],
    baselines: Mapping[str, Metrics],
    facts: Mapping[str, str],
) -> None:
    """Write the CSV, Markdown, figure and HTML page. `facts` describe the data and the hardware."""
    tables, picture = sections(study, rows, baselines), draw(study, rows, runs)
    pd.DataFrame(rows).to_csv(folder / CSV, index=False)
    (folder / MARKDOWN).write_text("\n".join(table.markdown() for table in tables), "utf-8")
    (folder / FIGURE).write_bytes(picture)
    page = render_page(
        f"{TITLE}: {study.name}",
        study.question,
        answer(study, rows),
        {"The tables below, as a chart": picture},
        [*tables, Section("Settings", "", _settings(runs))],
        facts,
    )
    (folder / PAGE).write_text(page, "utf-8")


def _settings(runs: Sequence[VariantResult]) -> pd.DataFrame:
    """A column for each variant; a key that differs between its runs lists its values."""
    flat = pd.DataFrame([run.config.flat() for run in runs], [run.variant.name for run in runs], dtype=object)
    return flat.groupby(level=0, sort=False).agg(_listed).T.sort_index().reset_index(names="key")


def _listed(values: "pd.Series[Any]") -> str:
    return ", ".join(map(str, values.dropna().unique()))


def draw(study: Study, rows: Sequence[Row], runs: Sequence[VariantResult]) -> bytes:
    """The study's figure as PNG bytes: test figures with their intervals, and any validation curves."""
    style, table = STYLES[study.task], pd.DataFrame(rows)
    tested = [name for name in style.drawn if f"test/{name}" in table]
    curves = [*style.curves, LOSS] if study.by_epoch else []
    heights = [3.8 if study.axis else 1.3 + 0.32 * len(rows), *[3.4] * bool(curves)]
    figure = Figure(figsize=(11, sum(heights)), dpi=130, layout="constrained")
    grid = figure.add_gridspec(len(heights), 6, height_ratios=heights)
    for level, names in enumerate(filter(None, (tested, curves))):
        for place, name in enumerate(names):
            width = grid.ncols // len(names)
            axes = figure.add_subplot(grid[level, place * width : (place + 1) * width])
            axes.spines[["top", "right"]].set_visible(False)
            if names is curves:
                _curves(axes, study, runs, name)
            else:
                (_lines if study.axis else _points)(axes, study, _columns_of(table, name))
                axes.set_title(f"test/{metric_label(name)}")
    legend: dict[str, Artist] = {}
    for axes in figure.axes:
        legend |= {label: handle for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    if any(column.startswith("gap_low/") for column in table.columns):
        label = f"95% interval of the gap to {study.reference}"
        legend[label] = Line2D([], [], color="black", marker="|", linewidth=1)
    if legend:
        figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=5, frameon=False)
    return as_png(figure)


def _columns_of(table: pd.DataFrame, name: str) -> pd.DataFrame:
    """With one metric's `test` and `published` figures, and how far its interval reaches either way."""
    kinds = ("test", "published", "gap", "gap_low", "gap_high")
    own = table.assign(**{kind: table.get(f"{kind}/{name}", float("nan")) for kind in kinds})
    below, above = own["gap"] - own["gap_low"], own["gap_high"] - own["gap"]
    return own.assign(below=below.fillna(0).clip(lower=0), above=above.fillna(0).clip(lower=0))


def _points(axes: Axes, study: Study, shown: pd.DataFrame) -> None:
    """A variant differs clearly from the reference where its interval misses the reference's line."""
    is_reference = shown["variant"] == study.reference
    axes.errorbar(
        shown["test"],
        shown["variant"],
        xerr=shown[["below", "above"]].T,
        fmt="none",
        color="black",
        capsize=3,
    )
    axes.scatter(
        shown["test"], shown["variant"], c=is_reference.map({True: REFERENCE, False: OTHER}), zorder=3
    )
    for value in shown["test"][is_reference]:
        axes.axvline(value, color=REFERENCE, linewidth=1, alpha=0.5)
    for place, value in enumerate(shown["test"]):
        axes.annotate(number(value), (1.01, place), xycoords=axes.get_yaxis_transform(), va="center")
    if shown["published"].notna().any():
        axes.plot(shown["published"], shown["variant"], "D", color=PAPER, markersize=5, label="the paper")
    axes.set_ylim(len(shown) - 0.5, -0.5)
    axes.xaxis.set_major_locator(MaxNLocator(4))


def _lines(axes: Axes, study: Study, shown: pd.DataFrame) -> None:
    level, colours = str(study.axis), cycle(LINES)
    for model, own in shown.groupby("model", sort=False):
        line, colour = (
            own.sort_values(level),
            REFERENCE if model == short_name(study.model) else next(colours),
        )
        reach = line[["below", "above"]].T
        axes.errorbar(line[level], line["test"], reach, fmt="o-", color=colour, ms=4, capsize=2, label=model)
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
        line, colour = own.groupby("epoch")["value"], REFERENCE if name == study.reference else LINES[place]
        axes.plot(line.mean(), "o-", color=colour, markersize=3, label=name)
        axes.fill_between(line.mean().index, line.min(), line.max(), color=colour, alpha=0.15, linewidth=0)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.set(title=metric_label(metric) + ", with any L2 term" * (metric == LOSS), xlabel="epoch")
