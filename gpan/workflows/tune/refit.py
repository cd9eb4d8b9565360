"""Trains a search's winner on training and validation together, and the start likewise, to compare them."""

import json
from dataclasses import replace
from typing import Any

import torch

from gpan.core.task import Evaluation
from gpan.tracking.store import Run
from gpan.workflows.request import DataSource
from gpan.workflows.result import Result
from gpan.workflows.train import run_training
from gpan.workflows.tune.combination import Winner
from gpan.workflows.tune.final_runs import FinalRuns
from gpan.workflows.tune.trials import Trial, Trials
from gpan.workflows.tune.verdict import Measurement, measured

TEST = "test.json"


def refit(
    trials: Trials, winner: Winner, source: DataSource, runs: FinalRuns
) -> tuple[Result, Measurement | None]:
    """Train, test, update and save the winner."""
    config = winner.refit_config(trials)
    data = source.split(config)
    runs.progress.message(f"Refitting trial {winner.label} on training and validation, on {runs.resources}.")
    run = runs.child("refit", winner.label, config, data)

    def keep(evaluation: Evaluation) -> None:
        run.log_text(TEST, json.dumps(measured(evaluation, trials)))

    storage = runs.storage.child(run.name)
    result = run_training(run, runs.plan(config, data), data, source, storage, runs.progress, keep)
    return result, Measurement.of(run.read_json(TEST))


def refit_start(
    trials: Trials, source: DataSource, runs: FinalRuns, start: Trial, seed_offset: int
) -> Measurement | None:
    """Train and test what a search of one trial would have saved."""
    config = Winner.of(start).refit_config(trials)
    data = source.split(config)
    config = replace(config, model=start.config.model, seed=(config.seed + seed_offset) % 2**32)

    def test(run: Run) -> dict[str, Any] | None:
        runs.progress.message(f"Refitting the start with seed {config.seed}, to compare.")
        plan = replace(runs.plan(config, data), initial=runs.weights(run.name, config, data))
        with torch.no_grad():
            evaluation = plan.model().eval().evaluate(data.test)
        run.log({f"test/{name}": value for name, value in evaluation.metrics.items()})
        return measured(evaluation, trials)

    return Measurement.of(runs.once("start", str(seed_offset), config, data, test))
