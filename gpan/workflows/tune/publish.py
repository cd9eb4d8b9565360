"""Writes a search's findings to its run in MLflow, and to the output folder."""

import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

import pandas as pd
import yaml

from gpan.core.dataset import DataReport
from gpan.core.files import atomic_write, home
from gpan.experiments.page import PAGE, facts_of
from gpan.serving.loading import load_recommender
from gpan.tracking.models import MODEL, local_artifact
from gpan.tracking.store import Run
from gpan.tracking.ui import compare_page, ui_address
from gpan.workflows.baselines import flatten_baseline_metrics
from gpan.workflows.live_figures import flatten_live_figures
from gpan.workflows.outputs import Output
from gpan.workflows.result import Result
from gpan.workflows.tune.combination import Winner
from gpan.workflows.tune.report import write_report
from gpan.workflows.tune.trials import FAILED, Trials
from gpan.workflows.tune.verdict import SearchVerdict

WINNER = "winner.yaml"


def publish(
    parent: Run,
    trials: Trials,
    winner: Winner,
    verdict: SearchVerdict,
    result: Result,
    data: DataReport,
    resources: str,
    out: Output | None,
) -> Result:
    """Log the winner, the verdict, the leaderboard and the report. Returns `result` with their addresses."""
    first = winner.trials[0]
    about = {"trial": first.number, "trials": winner.label, "model": first.kind.base.name, **first.params}
    tags = {f"winner.{key}": value for key, value in about.items()}
    figures = {f"verdict/{key}": float(getattr(verdict, key)) for key in ("improved", "gain", "low", "high")}
    parent.log(
        result.metrics
        | figures
        | flatten_baseline_metrics(result.baselines)
        | flatten_live_figures(result.live),
        tags=tags | {MODEL: result.model_uri},
    )
    # Compare opens on a metric that all its runs have, and a failed trial has none.
    page = compare_page(
        parent.store.experiment_id, [row["run_id"] for row in result.trials if row["outcome"] != FAILED]
    )
    parent.describe(verdict.text, {"Compare the trials": page})
    facts = facts_of(
        f"{parent.name} ({parent.id})", data, [parent.snapshot.data.tags | {"gpan.resources": resources}]
    )
    local = local_artifact(parent, "")
    kept = local or home() / "reports" / parent.id
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / WINNER).write_text(yaml.safe_dump(result.config, sort_keys=False))
        pd.DataFrame(result.trials).to_csv(folder / "trials.csv", index=False)
        write_report(folder, trials, first, result, verdict.text, facts)
        parent.log_folder(folder)
        for name in () if local else (WINNER, PAGE):
            with atomic_write(kept / name) as copy:
                shutil.copyfile(folder / name, copy)
        if out:
            with out.folder() as target:
                load_recommender(result.model).save(target)
                shutil.copyfile(folder / WINNER, target / WINNER)
    return replace(
        result,
        model=str(out or result.model),
        winner=f"{out or kept}/{WINNER}",
        report=str(kept / PAGE),
        compare=ui_address() + page,
    )
