"""`gpan evaluate`: test a saved model on the events that it has not learned."""

import copy
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gpan.catalog.data import Data
from gpan.core.config import RunConfig
from gpan.core.dataset import Queries, Split
from gpan.core.errors import InputError, redact_url
from gpan.core.metrics import Metrics
from gpan.core.scores import NO_COLUMN, Entries, Scores, Shortlist
from gpan.distributed.parsing import load_log
from gpan.distributed.resources import free_cores
from gpan.events.holdout import hold_out_exactly
from gpan.events.log import Log
from gpan.items.rules import Rules
from gpan.recommender import Recommender
from gpan.recommender.recommender import warn_of
from gpan.recommender.record import TrainingRecord
from gpan.recommender.selection import Selection
from gpan.serving.loading import load_recommender
from gpan.tasks.list_metrics import CUTOFF
from gpan.training.progress import Progress
from gpan.workflows.baselines import evaluate_baselines, prefixed_metrics
from gpan.workflows.examples import list_figures
from gpan.workflows.live_figures import live_figures
from gpan.workflows.result import Result

SAVED_MODEL_NOTE = "These are the saved model's own figures."
RULED_QUERIES = 4096


def evaluate(
    ref: str | Path,
    data: Data,
    test: Data | None,
    columns: str | None,
    items: Data | None,
    progress: Progress,
    rules: Rules,
) -> Result:
    """Test a saved model on all of `data` that it has not learned, prepared with the model's own settings."""
    started, saved = time.perf_counter(), load_recommender(ref)
    saved = saved if items is None else saved.with_items(items)
    selection = saved.selection(rules)
    warn_of(selection.notes)
    config, trained_on = saved.model.config, saved.trained_on
    read_config = (
        without_test_part(config).override(saved.model.task.evaluation_overrides(saved.model))
        if saved.record
        else config
    )
    log = load_log(data, read_config, test=test, columns=columns)
    same_data = log.fingerprint == trained_on["fingerprint"]
    torch.set_num_threads(free_cores())
    examples, live = None, None
    if "figures" in trained_on and (
        same_data or (test is None and log.events.digest == trained_on["events"])
    ):
        metrics, baseline_metrics = trained_on["metrics"], trained_on["baselines"]
        if not any(name.startswith("test/") for name in metrics):
            raise InputError("The model has learned all of this data, and had no test part. Give newer data.")
        note = "The model was trained on this data, so these are the test figures that its training recorded."
        note += f" {trained_on['figures']}"
        live = trained_on.get("live")
    elif saved.record:
        unseen = _with_unseen_test(log, saved.record)
        metrics, baseline_metrics, note, examples = _evaluate_on_unseen(
            saved, saved.record, unseen, read_config
        )
        live = live_figures(saved, unseen, examples)
        if dropped := [f"{rows:,} ({reason})" for reason, rows in log.dropped.items() if rows]:
            note += f" Rows dropped first: {', '.join(dropped)}."
    else:
        metrics, baseline_metrics, note, examples = _evaluate_on_default_split(
            saved, log, same_data, progress
        )
    cost = None
    if any(rule is not None for rule in rules.values()):
        if examples:
            cost = _cost_in_accuracy(saved, examples, selection)
        else:
            cost = _cost_in_variety(saved, load_log(data, config, test=test, columns=columns), rules)
    return Result(
        trained_on["run_id"],
        config.flat(),
        metrics,
        baseline_metrics,
        time.perf_counter() - started,
        redact_url(ref),
        figures=note,
        live=live,
        rules=cost,
    )


def without_test_part(config: RunConfig) -> RunConfig:
    """`config` with no test split, for reading a log whose test examples are chosen later."""
    return config.override({key: 0 for key in ("data.test", "data.test_days") if key in config.flat()})


def _with_unseen_test(log: Log, record: TrainingRecord) -> Log:
    """The log whose test split is what the model has not learned."""
    if log.test_is_given:
        return log.without_learned_test(record.learned)
    if log.events.timed != record.learned.timed:
        raise InputError(
            f"Only one of {log.name} and the model's own data has times, so it cannot be told which events "
            "the model has learned. If it has learned none of them, give them with --test."
        )
    return hold_out_exactly(log, np.flatnonzero(~record.learned.contains(log.events))).log


def _evaluate_on_unseen(
    saved: Recommender, record: TrainingRecord, log: Log, config: RunConfig
) -> tuple[Metrics, dict[str, Metrics], str, Split]:
    """Test on the log's test split. Returns the model's metrics, the baselines', a note and the examples."""
    model = saved.model
    if not (examples := log.test_examples(config, saved.vocabularies)):
        hint = "" if log.test_is_given else ", or other visitors' events of the same period with --test"
        raise InputError(f"The model has learned every event of {log.name}. Give newer data{hint}.")
    stored = {name: record.baseline(name, model) for name in model.task.baselines}
    has_history = log.test_is_given or 2 * len(log.test) < len(log.rows)
    if "figures" not in saved.trained_on and has_history:  # format 2 stored no baselines
        baseline_metrics = evaluate_baselines(model.task, log.split(config))
    else:
        baseline_metrics = {
            name: prefixed_metrics(baseline, examples) for name, baseline in stored.items() if baseline
        }
    note = f"These figures are for the {len(examples):,} examples that the model has not learned."
    return prefixed_metrics(model, examples), baseline_metrics, note, examples


def _evaluate_on_default_split(
    saved: Recommender, log: Log, same_data: bool, progress: Progress
) -> tuple[Metrics, dict[str, Metrics], str, Split]:
    """Test on the config's own split, for a model with no training record (a benchmark's, or format <= 2)."""
    model = saved.model
    data = log.split(model.config, saved.vocabularies["items"].ids if same_data else ())
    if not data.test:
        raise InputError(f"{log.name} has no test part. Give one with --test FILE.")
    progress.data(data.report)
    baselines = evaluate_baselines(model.task, data)
    if same_data:
        return (
            prefixed_metrics(model, data.val, "val") | prefixed_metrics(model, data.test),
            baselines,
            SAVED_MODEL_NOTE,
            data.test,
        )
    note = (
        f"The model was trained on other data ({saved.trained_on['source']}), and did not record which "
        "events. These figures are for the test part, and hold only if it has not seen it."
    )
    examples = log.test_examples(model.config, saved.vocabularies)
    return prefixed_metrics(model, examples), baselines, note, examples


def _cost_in_accuracy(saved: Recommender, examples: Split, selection: Selection) -> dict[str, Any]:
    return {
        "without": _metrics_of_lists(saved, examples, saved.selection()),
        "with": _metrics_of_lists(saved, examples, selection),
        "text": "The log was made without these rules, so it shows what they cost and not what they earn.",
    }


def _cost_in_variety(saved: Recommender, log: Log, rules: Rules) -> dict[str, Any]:
    data = log.split(saved.model.config)
    return {
        "without": list_figures(saved, data, {}),
        "with": list_figures(saved, data, rules),
        "text": "For their cost in accuracy, give data that the model has not learned.",
    }


def _metrics_of_lists(saved: Recommender, examples: Split, selection: Selection) -> Metrics:
    """The task's headline metrics, for a copy of the model that scores only the items of its ruled lists."""
    none = torch.zeros(0, dtype=torch.long)
    no_shortlist = Shortlist(none.new_zeros(1), none, none.float(), torch.tensor([NO_COLUMN]))

    def scorer(queries: Queries) -> Iterator[Scores]:
        for first in range(0, len(queries), RULED_QUERIES):
            own = queries[first : first + RULED_QUERIES]
            unknown = np.full(max(0, own.host_entries()[1].max(initial=0) + 1 - len(selection.items)), "")
            lists = saved.lists(own, CUTOFF, selection, unknown)
            entries = Entries(
                *map(torch.from_numpy, (lists.query, lists.item, -lists.place.astype("float32")))
            )
            yield Scores(torch.full((len(own), 1), -torch.inf), no_shortlist, entries)

    ruled = copy.copy(saved.model)
    ruled.scorer = lambda: scorer  # type: ignore[method-assign]
    metrics = ruled.evaluate(examples).metrics
    return {
        f"test/{name}": metrics[name] for name in ruled.task.headline if "_at_" in name and name in metrics
    }
