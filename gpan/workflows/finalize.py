"""From a trained model to the one that is saved: its test, its update, and the record of both."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch

from gpan.core.dataset import Dataset
from gpan.core.learned import LearnedEvents
from gpan.core.metrics import Metrics
from gpan.core.migrations import FORMAT
from gpan.core.model import Model
from gpan.core.progress import Progress
from gpan.core.task import Evaluation
from gpan.core.trainer import build_model
from gpan.distributed.plan import TrainingPlan
from gpan.recommender import Recommender
from gpan.recommender.record import TrainingRecord
from gpan.workflows.baselines import fit_baseline, measure
from gpan.workflows.data_source import DataSource
from gpan.workflows.evaluate import SAVED_IS_MEASURED
from gpan.workflows.update import NOTHING, update_model


@dataclass(frozen=True)
class FinalModel:
    recommender: Recommender
    tested: Metrics
    baselines: dict[str, Metrics]
    figures: str
    update: dict[str, Any] | None


def finalize(
    trained: Model[Any],
    validated: Metrics,
    plan: TrainingPlan,
    data: Dataset[Any],
    source: DataSource,
    run_id: str,
    progress: Progress,
) -> FinalModel:
    """The test figures come from a model that knows nothing of the test part.

    A test part that was cut from the log is learned afterwards. One that was given never is, so there the
    update comes first, and the saved model is the measured one. A benchmark's model is left as it is.
    """
    log, holdout = source.log, source.holdout
    own = log.raw or holdout is not None
    update = log.update(plan.config) if own and plan.config.train.update else None
    measured, known, train, summary = trained, data.vocabularies, data.train, None
    saved, test = trained, data.test
    fitted = {name: fit_baseline(name, data) for name in trained.task.baselines}
    rivals = {name: found | measure(rival, data) for name, (rival, found) in fitted.items()}
    if update:
        progress.say(f"Bringing the model up to the end of the log: {len(update.new):,} more examples.")
        updated = update_model(trained, plan, update, progress)
        saved, known, summary = updated.model, updated.vocabularies, updated.summary
    if changed := update is not None and saved is not trained:
        train = update.train
    with torch.no_grad():
        beside = (
            {name: _observed(rival, saved.sizes, train) for name, (rival, _) in fitted.items()} if own else {}
        )
        if changed and log.test_is_given:
            measured, test = saved, log.test_examples(plan.config, known)
            for name, rival in beside.items():
                rivals[name] |= _as_test(rival.evaluate(test).metrics)
        evaluation = measured.evaluate(test) if test else Evaluation({}, {})
    tested, figures = _as_test(evaluation.metrics), _figures(summary, log.test_is_given)
    trained_on = {"run_id": run_id, "source": log.name, "fingerprint": log.fingerprint, "format": FORMAT}
    if not own:
        return FinalModel(Recommender(saved, known, trained_on), tested, rivals, figures, summary)

    events = holdout.events if holdout else log.events
    learned = LearnedEvents.of(events, with_test=changed, and_all_earlier=bool(plan.initial))
    trained_on |= {
        "events": events.digest,
        "until": pd.Timestamp(learned.until, tz="UTC").isoformat() if events.timed else None,
        "rows": holdout.rows if holdout else len(events.keys),
        "window": holdout and holdout.window,
        "update": summary,
        "figures": figures,
        "metrics": validated | tested,
        "baselines": rivals,
    }
    objective, weights = trained.task.metric.removeprefix("val/"), saved.state_dict()
    apart = {
        name: {k: t for k, t in rival.state_dict().items() if k not in weights or not t.equal(weights[k])}
        for name, rival in beside.items()
    }
    record = TrainingRecord(
        learned, apart, (holdout.positions, evaluation.per_example[objective]) if holdout else None
    )
    return FinalModel(Recommender(saved, known, trained_on, record), tested, rivals, figures, summary)


def _observed(fitted: Model[Any], sizes: Mapping[str, int], train: Any) -> Model[Any]:
    """A baseline that knows what the saved model knows."""
    rival = build_model(type(fitted), fitted.config, sizes)
    rival.fit_statistics(train)
    rival.load_state_dict(fitted.calibration(), strict=False)
    return rival.eval()


def _as_test(metrics: Metrics) -> Metrics:
    return {f"test/{name}": value for name, value in metrics.items()}


def _figures(update: dict[str, Any] | None, test_is_given: bool) -> str:
    if not update:
        return SAVED_IS_MEASURED
    rest = f"the rest of the log ({update['examples']:,} examples)"
    if update["shipped"] == NOTHING:
        return f"{SAVED_IS_MEASURED} It has not learned {rest}, since that left it worse on them."
    how = ", in its items and counts only: new weights were no better there" * update["weights_refused"]
    if test_is_given:
        return f"The test figures are the saved model's own. It learned {rest} after validation{how}."
    return f"These figures are from before the update. The saved model has since learned {rest}{how}."
