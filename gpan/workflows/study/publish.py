"""Writes a study's summary and report to its parent run and to the output folder."""

import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from gpan.catalog.models import model_class
from gpan.core.dataset import DataReport
from gpan.core.files import atomic_write, home
from gpan.core.metrics import Metrics
from gpan.experiments.answer import answer
from gpan.experiments.designs import Study, Variant
from gpan.experiments.page import facts_of
from gpan.experiments.report import FILES, write_report
from gpan.experiments.summary import Row, VariantResult, summarise
from gpan.tracking.models import local_artifact
from gpan.tracking.store import Run
from gpan.workflows.baselines import evaluate_baseline, flatten_baseline_metrics
from gpan.workflows.data_source import DataSource
from gpan.workflows.outputs import Output
from gpan.workflows.study.variant_runs import VariantRuns


def publish(
    children: VariantRuns, source: DataSource, report: DataReport, out: Output | None
) -> tuple[list[Row], dict[str, Metrics], Output]:
    """Report on every finished run. Returns the summary rows, the baselines' metrics and the folder."""
    parent, design = children.parent, children.study
    order = design.as_listed
    runs = sorted(children.finished.values(), key=lambda run: (order.index(run.variant), run.config.seed))
    rows, baseline_metrics = (
        summarise(design, runs, report.fingerprint),
        _missing_baselines(design, runs, source),
    )
    parent.log(flatten_baseline_metrics(baseline_metrics))
    _log_means(parent, design, rows)
    parent.describe(f"{design.question}\n\n{answer(design, rows)}")
    facts = facts_of(f"{parent.name} ({parent.id})", report, children.finished_tags())
    out = out or Output(local_artifact(parent, "") or home() / "reports" / parent.id)
    with tempfile.TemporaryDirectory() as scratch, out.folder() as folder:
        write_report(Path(scratch), design, runs, rows, baseline_metrics, facts)
        parent.log_folder(Path(scratch))
        for name in FILES:  # the page first: it marks the folder as a report's
            with atomic_write(folder / name) as copy:
                shutil.copyfile(Path(scratch, name), copy)
    return rows, baseline_metrics, out


def _missing_baselines(
    design: Study, runs: Sequence[VariantResult], source: DataSource
) -> dict[str, Metrics]:
    """Evaluate the baselines that are not among the runs, so that every report shows them."""
    names, ran = model_class(design.model).task.baselines, {run.variant.label for run in runs}
    variants = [v for v in design.as_listed if v.model_name in names] or [
        Variant(name, name) for name in names
    ]
    return {
        variant.label: evaluate_baseline(
            variant.model_name, source.split(runs[0].config.override(variant.overrides))
        )
        for variant in variants
        if variant.label not in ran
    }


def _log_means(parent: Run, design: Study, rows: Sequence[Row]) -> None:
    """Log each row's mean test metrics, with the swept value as the step so that MLflow draws a curve."""
    names = model_class(design.model).task.headline
    for row in rows:
        line, step = (row["model"], row[design.axis]) if design.axis else (row["variant"], 0)
        parent.log({f"{line}/test/{n}": row[f"test/{n}"] for n in names if f"test/{n}" in row}, step=step)
