"""A study's rows as text: tables for the terminal, Markdown and the report, and its one-sentence answer."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import pandas as pd

from gpan.catalog.models import model_class
from gpan.core.intervals import MIN_UNITS
from gpan.core.metrics import ACTIVITY, Metrics, metric_label
from gpan.experiments.designs import Study
from gpan.experiments.page import Section
from gpan.experiments.summary import Row

PAPER_LABELS = {"hit_at_10": "P@10", "hit_at_20": "P@20", "mrr_at_10": "MRR@10", "mrr_at_20": "MRR@20"}
"""How GPAN's paper spells the metrics that it prints in percent."""
DIGITS = 4
BETTER, WORSE, LEVEL = "clearly better than", "clearly worse than", "not clearly different from"


@dataclass(frozen=True)
class Style:
    """Which metrics a task's reports show."""

    main: tuple[str, ...]
    drawn: tuple[str, ...]
    breakdown_title: str
    breakdown: tuple[str, ...]
    units: str
    paper_note: str = ""
    curves: tuple[str, ...] = ()
    """What a study of epochs draws, beside the training loss."""
    lists: tuple[str, ...] = ()
    """For a task whose main metrics are not about lists."""


STYLES = {
    "sessions": Style(
        ("hit_at_10", "hit_at_20", "mrr_at_10", "mrr_at_20"),
        ("hit_at_20", "mrr_at_20"),
        "Targets that are in their session already, and new ones",
        ("repeated_hit_at_20", "repeated_mrr_at_20", "new_hit_at_20", "new_mrr_at_20"),
        "sessions",
        "Spelt as in the paper: in percent, with P@K for hit@K. The paper's GPAN is what --preset paper "
        "runs; "
        "the default is trained and scored differently.",
    ),
    "ratings": Style(
        ("rmse", "mae", "precision", "recall", "f1", "auc"),
        ("f1", "auc", "rmse"),
        "RMSE by the user's number of training ratings",
        tuple(f"rmse_users_{group}" for group in ACTIVITY),
        "users",
        "The paper names no Amazon category, split or threshold, so only the order of its figures compares.",
        curves=("val/f1", "val/rmse"),
        lists=("recall_at_20", "ndcg_at_20", "hit_at_20", "coverage_at_20"),
    ),
    "topn": Style(
        ("recall_at_10", "recall_at_20", "ndcg_at_10", "ndcg_at_20", "hit_at_20", "coverage_at_20"),
        ("recall_at_20", "ndcg_at_20"),
        "Recall@20 by the user's number of earlier events",
        tuple(f"recall_at_20_users_{group}" for group in ACTIVITY),
        "users",
        curves=("val/recall_at_20", "val/ndcg_at_20"),
    ),
}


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
            f"Each variant minus {study.reference}",
            f"With a 95% paired bootstrap interval over {style.units}. It covers the noise of the test part, "
            "not that of the seeds. One that holds 0 shows no difference.",
            table((*style.main, *style.lists), "gap", gap),
        ),
        Section(
            "The networks alone",
            "The same runs without the ranker, whose counts make up for much of what a network lacks.",
            table(alone, "test", mean),
        ),
        Section(f"Each network alone minus that of {study.reference}", "", table(alone, "gap", gap)),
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


def answer(study: Study, rows: Sequence[Row]) -> str:
    """How the study's reference variant compares with the others, on the task's default objective."""
    task = model_class(study.model).task
    name, sign = task.metric.removeprefix("val/"), task.objectives[task.metric]
    key, metric = f"test/{name}", f"test {metric_label(name)}"
    own, others = (
        [row for row in rows if (row["variant"] == study.reference) == is_own] for is_own in (1, 0)
    )
    if not own:
        best = max(rows, key=lambda row: sign * row[key])
        return (
            f"There is no answer until {study.reference} has run; so far {best['variant']} has the best "
            f"{metric}, {number(best[key])}."
        )
    seeds = ", on one seed" if min(row["seeds"] for row in rows) == 1 else ""
    if study.axis == "sparsity":
        levels = [f"{number(row[key])} with {row[study.axis]}% removed" for row in (own[0], own[-1])]
        ahead = [
            f"{row[study.axis]}%"
            for row in own
            if {_standing(row, r, name, sign) for r in others if r[study.axis] == row[study.axis]} == {BETTER}
        ]
        rivals = f", and it is {BETTER} every other model at {_listed(ahead) or 'no level'}" * bool(others)
        return f"The {metric} of {study.reference} is {_listed(list(dict.fromkeys(levels)))}{rivals}{seeds}."
    ranked = sorted(others, key=lambda row: -sign * row[key])
    clauses = [
        f"{standing} {_listed(names)}"
        for standing in (WORSE, LEVEL, BETTER)
        if (
            names := [
                f"{row['variant']} ({number(row[key])})"
                for row in ranked
                if _standing(own[0], row, name, sign) == standing
            ]
        )
    ]
    compared = "; and ".join(filter(None, ("; ".join(clauses[:-1]), *clauses[-1:]))) or "the only variant run"
    return f"With a {metric} of {number(own[0][key])}, {study.reference} is {compared}{seeds}."


def _standing(reference: Row, other: Row, name: str, sign: int) -> str:
    """A gap is clear if its interval leaves out 0, and it is over twice the standard error of the seeds."""
    gap, low, high = (other.get(f"{part}/{name}", 0) for part in ("gap", "gap_low", "gap_high"))
    seed_error = math.sqrt(sum(row.get(f"std/{name}", 0) ** 2 / row["seeds"] for row in (reference, other)))
    if low <= 0 <= high or abs(gap) <= 2 * seed_error:
        return LEVEL
    return WORSE if sign * gap > 0 else BETTER


def _listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(names[:-1]), *names[-1:])))
