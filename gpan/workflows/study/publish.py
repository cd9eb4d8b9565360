"""A study's summary, put in its parent run and where the user can open it."""

import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from gpan.catalog.models import model_class
from gpan.core.dataset import DataReport
from gpan.core.files import home, replacing
from gpan.core.metrics import Metrics
from gpan.core.redaction import redacted
from gpan.experiments.designs import Study, Variant
from gpan.experiments.report import FILES, write_report
from gpan.experiments.summary import Row, VariantResult, summarise
from gpan.tracking.models import local_artifact
from gpan.tracking.store import Run
from gpan.workflows.baselines import baseline, flat_baselines
from gpan.workflows.data_source import DataSource
from gpan.workflows.outputs import Output
from gpan.workflows.study.variant_runs import VariantRuns


def publish(
    children: VariantRuns, source: DataSource, report: DataReport, out: Output | None
) -> tuple[list[Row], dict[str, Metrics], Output]:
    """Sum up every run that has finished under this name. Returns where the files can be opened, too."""
    parent, design = children.parent, children.study
    order = design.as_listed
    runs = sorted(children.finished.values(), key=lambda run: (order.index(run.variant), run.config.seed))
    rows, rivals = summarise(design, runs, report.fingerprint), _rivals(design, runs, source)
    parent.log(flat_baselines(rivals))
    _log_means(parent, design, rows)
    facts = {
        "run": f"{parent.name} ({parent.id})",
        "data": f"{redacted(report.source)}, fingerprint {report.fingerprint}",
        "examples": ", ".join(f"{count:,} {part}" for part, count in report.examples.items()),
        **report.notes,
        **_made_with(children.finished_tags()),
    }
    out = out or Output(local_artifact(parent, "") or home() / "reports" / parent.id)
    with tempfile.TemporaryDirectory() as scratch, out.folder() as folder:
        write_report(Path(scratch), design, runs, rows, rivals, facts)
        parent.log_folder(Path(scratch))
        for name in FILES:  # the page first: it marks the folder as a report's
            with replacing(folder / name) as copy:
                shutil.copyfile(Path(scratch, name), copy)
    return rows, rivals, out


def _made_with(ran: Sequence[Mapping[str, str]]) -> dict[str, str]:
    """From the finished runs' own tags: a study may be resumed on other hardware, or with other code."""
    shown = ("gpan.resources", "hardware.", "version.", "mlflow.source.git")
    keys = sorted({key for tags in ran for key in tags if key.startswith(shown)})
    return {
        key.replace("gpan.resources", "each run on"): "; ".join(
            dict.fromkeys(t[key] for t in ran if key in t)
        )
        for key in keys
    }


def _rivals(design: Study, runs: Sequence[VariantResult], source: DataSource) -> dict[str, Metrics]:
    """The no-training models that are not among the runs, so that no figure stands without them."""
    names, ran = model_class(design.model).task.baselines, {run.variant.label for run in runs}
    rivals = [v for v in design.as_listed if v.model in names] or [Variant(name, name) for name in names]
    return {
        rival.label: baseline(rival.model, source.split(runs[0].config.override(rival.overrides)))
        for rival in rivals
        if rival.label not in ran
    }


def _log_means(parent: Run, design: Study, rows: Sequence[Row]) -> None:
    """With the level as the step, so that MLflow draws the curve."""
    names = model_class(design.model).task.headline
    for row in rows:
        line, step = (row["model"], row[design.axis]) if design.axis else (row["variant"], 0)
        parent.log({f"{line}/test/{n}": row[f"test/{n}"] for n in names if f"test/{n}" in row}, step=step)
