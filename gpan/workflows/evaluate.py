"""`gpan evaluate`: test a saved model on the events that it has not learned."""

import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gpan.catalog.data import Data
from gpan.core.config import RunConfig
from gpan.core.dataset import Split
from gpan.core.errors import InputError
from gpan.core.metrics import Metrics
from gpan.core.model import Model
from gpan.core.progress import Progress
from gpan.core.redaction import redact_url
from gpan.distributed.parsing import load_log
from gpan.distributed.resources import free_cores
from gpan.events.holdout import hold_out_exactly
from gpan.events.log import Log
from gpan.recommender import Recommender
from gpan.recommender.record import TrainingRecord
from gpan.serving.loading import load_recommender
from gpan.workflows.baselines import evaluate_baselines, evaluate_splits
from gpan.workflows.result import Result

SAVED_MODEL_NOTE = "These are the saved model's own figures."


def evaluate(
    ref: str | Path,
    data: Data,
    test: Data | None,
    columns: str | None,
    items: Data | None,
    progress: Progress,
) -> Result:
    """Test a saved model on all of `data` that it has not learned, prepared with the model's own settings."""
    started, saved = time.perf_counter(), load_recommender(ref)
    saved = saved if items is None else saved.with_items(items)
    config, trained_on = saved.model.config, saved.trained_on
    read_config = (
        without_test_part(config).override(saved.model.task.evaluation_overrides(saved.model))
        if saved.record
        else config
    )
    log = load_log(data, read_config, test=test, columns=columns)
    same_data = log.fingerprint == trained_on["fingerprint"]
    torch.set_num_threads(free_cores())
    if "figures" in trained_on and (
        same_data or (test is None and log.events.digest == trained_on["events"])
    ):
        metrics, baseline_metrics = trained_on["metrics"], trained_on["baselines"]
        if not any(name.startswith("test/") for name in metrics):
            raise InputError("The model has learned all of this data, and had no test part. Give newer data.")
        note = "The model was trained on this data, so these are the test figures that its training recorded."
        note += f" {trained_on['figures']}"
    elif saved.record:
        metrics, baseline_metrics, note = _evaluate_on_unseen(saved, saved.record, log, read_config)
        if dropped := [f"{rows:,} ({reason})" for reason, rows in log.dropped.items() if rows]:
            note += f" Rows dropped first: {', '.join(dropped)}."
    else:
        metrics, baseline_metrics, note = _evaluate_on_default_split(saved, log, same_data, progress)
    seconds = time.perf_counter() - started
    return Result(
        trained_on["run_id"], config.flat(), metrics, baseline_metrics, seconds, redact_url(ref), figures=note
    )


def without_test_part(config: RunConfig) -> RunConfig:
    """`config` with no test split, for reading a log whose test examples are chosen later."""
    return config.override({key: 0 for key in ("data.test", "data.test_days") if key in config.flat()})


def _evaluate_on_unseen(
    saved: Recommender, record: TrainingRecord, log: Log, config: RunConfig
) -> tuple[Metrics, dict[str, Metrics], str]:
    """Test on the events that the model has not seen. Returns its metrics, the baselines', and a note."""
    model, learned, has_history = saved.model, record.learned, True
    if log.test_is_given:
        log = log.without_learned_test(learned)
    elif log.events.timed != learned.timed:
        raise InputError(
            f"Only one of {log.name} and the model's own data has times, so it cannot be told which events "
            "the model has learned. If it has learned none of them, give them with --test."
        )
    else:
        holdout = hold_out_exactly(log, np.flatnonzero(~learned.contains(log.events)))
        log, has_history = holdout.log, holdout.events.held_out.mean() < 0.5
    if not (examples := log.test_examples(config, saved.vocabularies)):
        hint = "" if log.test_is_given else ", or other visitors' events of the same period with --test"
        raise InputError(f"The model has learned every event of {log.name}. Give newer data{hint}.")
    stored = {name: record.baseline(name, model) for name in model.task.baselines}
    if "figures" not in saved.trained_on and has_history:  # format 2 stored no baselines
        baseline_metrics = evaluate_baselines(model.task, log.split(config))
    else:
        baseline_metrics = {
            name: _test_metrics(baseline, examples) for name, baseline in stored.items() if baseline
        }
    note = f"These figures are for the {len(examples):,} examples that the model has not learned."
    return _test_metrics(model, examples), baseline_metrics, note


def _evaluate_on_default_split(
    saved: Recommender, log: Log, same_data: bool, progress: Progress
) -> tuple[Metrics, dict[str, Metrics], str]:
    """Test on the config's own split, for a model with no training record (a benchmark's, or format <= 2)."""
    model, data = (
        saved.model,
        log.split(saved.model.config, saved.vocabularies["items"].ids if same_data else ()),
    )
    if not data.test:
        raise InputError(f"{log.name} has no test part. Give one with --test FILE.")
    progress.data(data.report)
    if same_data:
        return (
            evaluate_splits(model, data, ("val", "test")),
            evaluate_baselines(model.task, data),
            SAVED_MODEL_NOTE,
        )
    note = (
        f"The model was trained on other data ({saved.trained_on['source']}), and did not record which "
        "events. These figures are for the test part, and hold only if it has not seen it."
    )
    return (
        _test_metrics(model, log.test_examples(model.config, saved.vocabularies)),
        evaluate_baselines(model.task, data),
        note,
    )


def _test_metrics(model: Model[Any], examples: Split) -> Metrics:
    return {f"test/{name}": value for name, value in model.evaluate(examples).metrics.items()}
