"""`gpan evaluate`: test a saved model on the events that it has not learned."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpan.catalog.data import Data
from gpan.catalog.models import model_class
from gpan.core.config import RunConfig
from gpan.core.dataset import Split
from gpan.core.errors import InputError
from gpan.core.holdout import hold_out_exactly
from gpan.core.log import Log
from gpan.core.metrics import Metrics
from gpan.core.model import Model
from gpan.core.progress import Progress
from gpan.core.redaction import shown
from gpan.core.trainer import build_model
from gpan.distributed.parsing import load_log
from gpan.distributed.resources import free_cores
from gpan.recommender import Recommender
from gpan.recommender.record import TrainingRecord
from gpan.serving.loading import load_recommender
from gpan.workflows.baselines import baselines, measure
from gpan.workflows.result import Result

SAVED_IS_MEASURED = "These are the saved model's own figures."


def evaluate(
    ref: str | Path, data: Data, test: Data | None, columns: str | None, progress: Progress
) -> Result:
    """Test a saved model on all of `data` that it has not learned, prepared with the model's own settings."""
    started, saved = time.perf_counter(), load_recommender(ref)
    config, trained_on = saved.model.config, saved.trained_on
    reading = (
        without_test_part(config).override(saved.model.task.evaluation_overrides(saved.model))
        if saved.record
        else config
    )
    log = load_log(data, reading, test=test, columns=columns)
    same = log.fingerprint == trained_on["fingerprint"]
    torch.set_num_threads(free_cores())
    if "figures" in trained_on and (same or (test is None and log.events.digest == trained_on["events"])):
        metrics, rivals = trained_on["metrics"], trained_on["baselines"]
        if not any(name.startswith("test/") for name in metrics):
            raise InputError("The model has learned all of this data, and had no test part. Give newer data.")
        figures = (
            "The model was trained on this data, so these are the test figures that its training recorded."
        )
        figures += f" {trained_on['figures']}"
    elif saved.record:
        metrics, rivals, figures = _on_unlearned(saved, saved.record, log, reading)
        if dropped := [f"{rows:,} ({reason})" for reason, rows in log.dropped.items() if rows]:
            figures += f" Rows dropped first: {', '.join(dropped)}."
    else:
        metrics, rivals, figures = _on_the_usual_split(saved, log, same, progress)
    seconds = time.perf_counter() - started
    return Result(trained_on["run_id"], config.flat(), metrics, rivals, seconds, shown(ref), figures=figures)


def without_test_part(config: RunConfig) -> RunConfig:
    """For reading a log whose test part is chosen later."""
    return config.override({key: 0 for key in ("data.test", "data.test_days") if key in config.flat()})


def _on_unlearned(
    saved: Recommender, record: TrainingRecord, log: Log, config: RunConfig
) -> tuple[Metrics, dict[str, Metrics], str]:
    model, learned, has_past = saved.model, record.learned, True
    if log.test_is_given:
        log = log.without_learned_test(learned)
    elif log.events.timed != learned.timed:
        raise InputError(
            f"Only one of {log.name} and the model's own data has times, so it cannot be told which events "
            "the model has learned. If it has learned none of them, give them with --test."
        )
    else:
        held = hold_out_exactly(log, np.flatnonzero(~learned.holds(log.events)))
        log, has_past = held.log, held.events.held_out.mean() < 0.5
    if not (part := log.test_examples(config, saved.vocabularies)):
        other = "" if log.test_is_given else ", or other visitors' events of the same period with --test"
        raise InputError(f"The model has learned every event of {log.name}. Give newer data{other}.")
    stored = {
        name: _stored_baseline(name, model, record.baselines.get(name, {})) for name in model.task.baselines
    }
    if "figures" not in saved.trained_on and has_past:  # format 2 stored no baselines
        rivals = baselines(model.task, log.split(config))
    else:
        rivals = {name: _tested(rival, part) for name, rival in stored.items() if rival}
    figures = f"These figures are for the {len(part):,} examples that the model has not learned."
    return _tested(model, part), rivals, figures


def _on_the_usual_split(
    saved: Recommender, log: Log, same: bool, progress: Progress
) -> tuple[Metrics, dict[str, Metrics], str]:
    """For a model that has no record: one of a benchmark, or of format 2 or earlier."""
    model, data = saved.model, log.split(saved.model.config)
    if not data.test:
        raise InputError(f"{log.name} has no test part. Give one with --test FILE.")
    progress.data(data.report)
    if same:
        return measure(model, data, ("val", "test")), baselines(model.task, data), SAVED_IS_MEASURED
    figures = (
        f"The model was trained on other data ({saved.trained_on['source']}), and did not record which "
        "events. These figures are for the test part, and hold only if it has not seen it."
    )
    return (
        _tested(model, log.test_examples(model.config, saved.vocabularies)),
        baselines(model.task, data),
        figures,
    )


def _stored_baseline(name: str, model: Model[Any], own: Mapping[str, Tensor]) -> Model[Any] | None:
    rival = build_model(kind := model_class(name), kind.defaults, model.sizes)
    weights = model.state_dict() | dict(own)
    if not rival.state_dict().keys() <= weights.keys():
        return None
    rival.load_state_dict({key: weights[key] for key in rival.state_dict()})
    return rival.eval()


def _tested(model: Model[Any], part: Split) -> Metrics:
    return {f"test/{name}": value for name, value in model.evaluate(part).metrics.items()}
