"""A study's rows as tables of text, for the terminal, Markdown and the report alike."""

from collections.abc import Callable, Mapping, Sequence

import pandas as pd

from gpan.core.intervals import MIN_UNITS
from gpan.core.metrics import Metrics, metric_label
from gpan.experiments.designs import Study
from gpan.experiments.page import Section
from gpan.experiments.styles import STYLES
from gpan.experiments.summary import Row

PAPER_LABELS = {"hit_at_10": "P@10", "hit_at_20": "P@20", "mrr_at_10": "MRR@10", "mrr_at_20": "MRR@20"}
"""How GPAN's paper spells the metrics that it prints in percent."""
DIGITS = 4


def number(value: float, sign: str = "") -> str:
    return f"{value:{sign}.{DIGITS}f}"


def sections(study: Study, rows: Sequence[Row], baselines: Mapping[str, Metrics]) -> list[Section]:
    """The report's tables. `baselines` are the no-training models that the study itself does not run."""
    style = STYLES[study.task]
    places = {v.label: study.place(v) for v in study.variants}
    every = [
        *rows,
        *(places.get(label, {"variant": label}) | metrics for label, metrics in baselines.items()),
    ]

    def mean(row: Row, name: str) -> str:
        std = f" ± {number(row[f'std/{name}'])}" if f"std/{name}" in row else ""
        return number(row[f"test/{name}"]) + std

    def gap(row: Row, name: str) -> str:
        if f"gap_low/{name}" not in row:
            return f"{number(row[f'gap/{name}'], '+')} (under {MIN_UNITS} {style.units}: no interval)"
        value, low, high = (number(row[f"{part}/{name}"], "+") for part in ("gap", "gap_low", "gap_high"))
        return f"{value} ({low} to {high})"

    def ours_and_published(row: Row, name: str) -> str:
        scale, digits = (100, 2) if name in PAPER_LABELS else (1, DIGITS)
        ours = f"{row[f'test/{name}'] * scale:.{digits}f}" if f"test/{name}" in row else "-"
        return f"{ours} / {row[f'published/{name}'] * scale:.2f}"

    def table(names: Sequence[str], kind: str, cell: Callable[[Row, str], str]) -> pd.DataFrame:
        names = [name for name in names if any(f"{kind}/{name}" in row for row in every)]
        return pd.DataFrame(
            {"variant": row["variant"]}
            | ({study.axis: str(row.get(study.axis, "-"))} if study.axis else {})
            | {metric_label(name): cell(row, name) if f"{kind}/{name}" in row else "-" for name in names}
            for row in every
            if any(f"{kind}/{name}" in row for name in names)
        )

    alone = [f"network_{name}" for name in style.drawn]
    results = table(style.main, "test", mean)
    for title, key in (("seeds", "seeds"), ("epochs", "epochs"), ("training s", "train_seconds")):
        results[title] = [f"{round(row[key], 1):,g}" if key in row else "-" for row in every]
    found = [
        Section(
            "Test figures",
            "Means over the seeds, ± their standard deviation where there are several. A run is tested at "
            "its best epoch on validation, or without validation at its last.",
            results,
        ),
        Section(
            f"Each variant minus {study.full}",
            f"With a 95% paired bootstrap interval over {style.units}. It covers the luck of the test part, "
            "not that of the seeds. One that holds 0 shows no difference.",
            table((*style.main, *style.lists), "gap", gap),
        ),
        Section(
            "The networks alone",
            "The same runs without the ranker, whose counts make up for much of what a network lacks.",
            table(alone, "test", mean),
        ),
        Section(f"Each network alone minus that of {study.full}", "", table(alone, "gap", gap)),
        Section(
            "Lists",
            "Each user's top 20, against the test items that they liked.",
            table(style.lists, "test", mean),
        ),
        Section(style.breakdown_title, "", table(style.breakdown, "test", mean)),
        Section(
            "Ours / the paper's",
            style.paper_note,
            table(style.main, "published", ours_and_published).rename(
                columns={metric_label(k): v for k, v in PAPER_LABELS.items()}
            ),
        ),
    ]
    return [section for section in found if not section.cells.empty]
