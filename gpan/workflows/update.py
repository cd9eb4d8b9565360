"""Bringing a trained model up to the end of its log, at a fraction of a training's cost."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpan.core.dataset import UNKNOWN, Dataset, Vocabulary
from gpan.core.errors import TrainingError
from gpan.core.intervals import MIN_UNITS, PerExampleMetric, paired_gain
from gpan.core.log import UpdateData
from gpan.core.model import Model
from gpan.core.progress import Progress
from gpan.core.trainer import build_model
from gpan.core.warm_start import warm_start
from gpan.distributed.plan import TrainingPlan
from gpan.distributed.training import run_epochs

WEIGHTS, STATISTICS, NOTHING = "weights", "statistics", "nothing"
PASSES, REPLAY, RATE = 2, 0.25, 0.5
"""Passes over the new examples; old ones for each new one, so that it does not forget; the rate's factor."""
MIN_EXAMPLES_FOR_DDP = 100_000
"""Examples. Fewer are learned here in less time than Ray Train's workers take to start."""


@dataclass(frozen=True)
class UpdatedModel:
    model: Model[Any]
    vocabularies: Mapping[str, Vocabulary]
    summary: dict[str, Any]
    """`shipped` says what the model took from the update: its WEIGHTS too, only STATISTICS, or NOTHING."""


def update_model(
    trained: Model[Any], plan: TrainingPlan, update: UpdateData, progress: Progress
) -> UpdatedModel:
    """Recount everything on the whole log and train briefly on what is new, unless that does harm there."""
    started, task, known = time.perf_counter(), trained.task, update.vocabularies
    model, sign = build_model(type(trained), trained.config, update.sizes), task.objectives[task.metric]
    warm_start(model, known, trained, plan.data.vocabularies)
    new_items = plan.data.vocabularies["items"].encode(known["items"].ids) == UNKNOWN
    model.initialize_items(update.train, torch.from_numpy(new_items))
    inherited = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    stages = (
        [WEIGHTS, STATISTICS]
        if inherited and _trains(model, _examples(trained, plan, update), plan, update, progress)
        else [STATISTICS]
    )
    learned = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    if WEIGHTS not in stages:
        model.fit_statistics(update.train)
    weights, latest = {WEIGHTS: learned, STATISTICS: inherited}, update.latest(known)

    outcomes = {NOTHING: trained.evaluate_per_example(update.latest(plan.data.vocabularies))}
    for stage in stages:
        model.eval().load_state_dict(weights[stage] | trained.calibration(), strict=False)
        outcomes[stage] = model.evaluate_per_example(latest)
    # New counts alone flatter a model on these events, so new weights must also beat the old ones with them.
    shipped = max((*stages, NOTHING), key=lambda stage: sign * outcomes[stage].metric)
    if shipped == NOTHING and not _clearly_worse(outcomes[STATISTICS], outcomes[NOTHING], sign):
        shipped = STATISTICS  # on a few events, counts that are right can lose by chance
    summary = {
        "shipped": shipped,
        "weights_refused": bool(inherited) and shipped != WEIGHTS,
        "examples": len(update.new),
        "before": outcomes[NOTHING].metric,
        "after": outcomes[shipped].metric,
        "seconds": time.perf_counter() - started,
    }
    if shipped == NOTHING:
        return UpdatedModel(trained, plan.data.vocabularies, summary)
    model.load_state_dict(weights[shipped], strict=False)
    return UpdatedModel(model, known, summary)


def _examples(trained: Model[Any], plan: TrainingPlan, update: UpdateData) -> Tensor:
    """The new examples, those that training kept from the gradient, and a sample of the others."""
    old = np.setdiff1d(np.arange(len(update.train)), update.new.numpy(), assume_unique=True)
    seen = np.isin(np.arange(len(old)), trained.task.train_indices(trained, plan.data.train).numpy())
    seen[len(plan.data.train) :] = (
        True  # under data.min_item_count, the whole log keeps more of the old clicks
    )
    count = min(int(seen.sum()), round(REPLAY * len(update.new)))
    replayed = np.random.default_rng(plan.config.seed).choice(old[seen], count, replace=False)
    return torch.cat([update.new, torch.from_numpy(old[~seen]), torch.from_numpy(replayed)])


def _trains(
    model: Model[Any], examples: Tensor, plan: TrainingPlan, update: UpdateData, progress: Progress
) -> bool:
    """Give `model` the statistics and the weights that a short training ends with, if it ends."""
    config = plan.config
    short = {
        "train.epochs": min(PASSES, config.train.epochs),
        "train.lr": RATE * config.train.lr,
        "train.schedule": "linear",
        "train.lr_decay": 0.01,
    }
    data = Dataset(update.train, None, None, update.vocabularies, update.sizes, plan.data.report)
    on_workers = plan.on_workers and len(examples) > MIN_EXAMPLES_FOR_DDP
    resources = (
        plan.resources if on_workers == plan.on_workers else replace(plan.resources, workers=1, gpus=0)
    )
    brief = TrainingPlan(
        plan.model_class,
        config.override(short),
        data,
        plan.metric,
        resources,
        on_workers,
        model.state_dict(),
        examples,
    )
    try:
        for checkpoint in run_epochs(brief, None, partial(progress.advance, "Updating")):
            weights = checkpoint.best_weights
    except TrainingError as error:
        progress.say(f"The update's training failed: {error}")
        return False
    model.load_state_dict(weights)
    return True


def _clearly_worse(one: PerExampleMetric, other: PerExampleMetric, sign: int) -> bool:
    return bool(one.unit_count >= MIN_UNITS and paired_gain(one, other, sign).high < 0)
