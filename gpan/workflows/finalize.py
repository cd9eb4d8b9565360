"""From a trained model to the saved one: test it, update it on the rest of the log, and record both."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch

from gpan.core.dataset import Dataset, Split
from gpan.core.metrics import Metrics
from gpan.core.migrations import FORMAT
from gpan.core.model import Model
from gpan.core.task import Evaluation, Vocabularies
from gpan.distributed.plan import TrainingPlan
from gpan.events.learned import LearnedEvents
from gpan.recommender import Recommender
from gpan.recommender.record import TrainingRecord
from gpan.training.progress import Progress
from gpan.training.trainer import build_model
from gpan.workflows.baselines import fit_baseline, versus_best_baseline
from gpan.workflows.evaluate import SAVED_MODEL_NOTE
from gpan.workflows.live_figures import NextItems, live_figures
from gpan.workflows.request import DataSource
from gpan.workflows.update import NOTHING, update_model


@dataclass(frozen=True)
class FinalModel:
    """The model to save, with its test metrics, those of the baselines, and a summary of its update."""

    recommender: Recommender
    test: Evaluation
    test_metrics: Metrics
    baselines: dict[str, Metrics]
    note: str
    """Says which model the metrics belong to: the saved one, or the one before the update."""
    update: dict[str, Any] | None
    versus_baseline: dict[str, Any] | None
    live: dict[str, Any] | None = None


def finalize(
    trained: Model[Any],
    val_metrics: Metrics,
    plan: TrainingPlan,
    data: Dataset[Any],
    source: DataSource,
    run_id: str,
    progress: Progress,
) -> FinalModel:
    """Test the trained model, and update it on the rest of the log.

    Test metrics always come from a model that has not seen the test split. A split cut from the log is
    evaluated first and trained on afterwards. One given with --test is never trained on, so the update comes
    first and the saved model is the evaluated one. A benchmark's model is not updated.
    """
    log, holdout = source.log, source.holdout
    is_user_data = log.raw or holdout is not None
    update = source.update(plan.config) if is_user_data and plan.config.train.update else None
    evaluated, vocabularies, train, summary = trained, data.vocabularies, data.train, None
    saved, test = trained, data.test
    fitted = {name: fit_baseline(name, data) for name in trained.task.baselines}
    rivals = {name: baseline for name, (baseline, _) in fitted.items()}
    if update:
        progress.message(f"Bringing the model up to the end of the log: {len(update.new):,} more examples.")
        updated = update_model(trained, plan, update, progress)
        saved, vocabularies, summary = updated.model, updated.vocabularies, updated.summary
    if changed := update is not None and saved is not trained:
        train = update.train
    with torch.no_grad():
        refitted = (
            {name: _refit_baseline(baseline, saved.sizes, train) for name, baseline in rivals.items()}
            if is_user_data
            else {}
        )
        if changed and log.test_is_given:
            evaluated, test = saved, log.test_examples(plan.config, vocabularies)
            rivals = refitted
        evaluation = _evaluate(evaluated, test)
        rival_evaluations = {name: _evaluate(rival, test) for name, rival in rivals.items()}
    baseline_metrics = {
        name: metrics | _with_test_prefix(rival_evaluations[name].metrics)
        for name, (_, metrics) in fitted.items()
    }
    rival_evaluations.pop(plan.config.name, None)
    versus, metric = None, trained.task.metric.removeprefix("val/")
    if metric in evaluation.metrics:
        scores = {name: rival.per_example[metric] for name, rival in rival_evaluations.items()}
        sign = trained.task.objectives[trained.task.metric]
        versus = versus_best_baseline(metric, sign, evaluation.per_example[metric], scores)
    test_metrics, note = _with_test_prefix(evaluation.metrics), _metrics_note(summary, log.test_is_given)
    trained_on = {"run_id": run_id, "source": log.name, "fingerprint": log.fingerprint, "format": FORMAT}
    items = source.items and source.items.for_items(vocabularies["items"])
    if not is_user_data:
        recommender = Recommender(saved, vocabularies, trained_on, items=items)
        return FinalModel(recommender, evaluation, test_metrics, baseline_metrics, note, summary, versus)

    events = holdout.events if holdout else log.events
    learned = LearnedEvents.of(events, with_test=changed, and_all_earlier=bool(plan.initial))
    live = None
    if isinstance(test, NextItems):
        known, learned_from = (vocabularies, train) if evaluated is saved else (data.vocabularies, data.train)
        live = live_figures(_frozen(evaluated, known, learned_from, source), log, test)
    trained_on |= {
        "events": events.digest,
        "until": pd.Timestamp(learned.until, tz="UTC").isoformat() if events.timed else None,
        "rows": holdout.rows if holdout else len(events.keys),
        "read": {"rows": data.report.rows, "events": len(events.keys), "dropped": dict(log.dropped)},
        "window": holdout and holdout.window,
        "update": summary,
        "figures": note,
        "metrics": val_metrics | test_metrics,
        "baselines": baseline_metrics,
        "live": live,
    }
    weights = saved.state_dict()
    baseline_weights = {
        name: {k: t for k, t in baseline.state_dict().items() if k not in weights or not t.equal(weights[k])}
        for name, baseline in refitted.items()
    }
    record = TrainingRecord(
        learned,
        baseline_weights,
        (holdout.positions, trained.task.gate_scores(evaluation)) if holdout else None,
    )
    recommender = Recommender(saved, vocabularies, trained_on, record, items)
    return FinalModel(recommender, evaluation, test_metrics, baseline_metrics, note, summary, versus, live)


def _frozen(model: Model[Any], known: Vocabularies, train: NextItems, source: DataSource) -> Recommender:
    """The model that was tested, which has learned `train` and nothing later."""
    time = train.prefixes.time
    until = None if time is None else pd.Timestamp(int(time.max()), tz="UTC").isoformat()
    items = source.items and source.items.for_items(known["items"])
    return Recommender(model, known, {"until": until}, items=items)


def _evaluate(model: Model[Any], test: Split | None) -> Evaluation:
    return model.evaluate(test) if test else Evaluation({}, {})


def _refit_baseline(fitted: Model[Any], sizes: Mapping[str, int], train: Any) -> Model[Any]:
    """A copy of a baseline with its calibration kept and its statistics fitted on the saved model's data."""
    baseline = build_model(type(fitted), fitted.config, sizes)
    baseline.fit_statistics(train)
    baseline.load_state_dict(fitted.calibration(), strict=False)
    return baseline.eval()


def _with_test_prefix(metrics: Metrics) -> Metrics:
    return {f"test/{name}": value for name, value in metrics.items()}


def _metrics_note(update: dict[str, Any] | None, test_is_given: bool) -> str:
    """A sentence for the user on which model the test metrics belong to."""
    if not update:
        return SAVED_MODEL_NOTE
    rest = f"the rest of the log ({update['examples']:,} examples)"
    if update["shipped"] == NOTHING:
        return f"{SAVED_MODEL_NOTE} It has not learned {rest}, since that left it worse on them."
    caveat = ", in its items and counts only: new weights were no better there" * update["weights_refused"]
    if test_is_given:
        return f"The test figures are the saved model's own. It learned {rest} after validation{caveat}."
    return f"These figures are from before the update. The saved model has since learned {rest}{caveat}."
