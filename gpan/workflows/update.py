"""Incremental update: fine-tunes a trained model on the rest of its log, far cheaper than retraining."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpan.core.config import RunConfig
from gpan.core.dataset import UNKNOWN, Dataset, Vocabulary
from gpan.core.errors import TrainingError
from gpan.core.intervals import MIN_UNITS, PerExampleMetric, paired_gain
from gpan.core.model import Model
from gpan.distributed.plan import TrainingPlan, run_epochs
from gpan.events.log import UpdateData
from gpan.training.progress import Progress
from gpan.training.trainer import build_model
from gpan.training.warm_start import trained_ids, warm_start

WEIGHTS, STATISTICS, NOTHING = "weights", "statistics", "nothing"
UPDATE_EPOCHS = 2
REPLAY_RATIO = 0.25
"""Old examples replayed for each new one and each of a model's passes, against catastrophic forgetting."""
LR_FACTOR = 0.5
"""The update's learning rate, as a share of the training's."""
MIN_GRAPH_SHARE = 0.01
"""With a smaller share of new examples, a model that `reads_graph` just takes them into its graph."""
MIN_EXAMPLES_FOR_DDP = 100_000
"""A smaller update runs in this process, in less time than Ray Train's workers take to start."""


@dataclass(frozen=True)
class UpdatedModel:
    """The model after an update, its vocabularies, and a summary of the update."""

    model: Model[Any]
    vocabularies: Mapping[str, Vocabulary]
    summary: dict[str, Any]
    """`shipped` says what the model took from the update: its WEIGHTS too, only STATISTICS, or NOTHING."""


def update_model(
    trained: Model[Any], plan: TrainingPlan, update: UpdateData, progress: Progress
) -> UpdatedModel:
    """Refit statistics on the whole log and fine-tune on the new examples.

    Each step is kept only if it does not make the model worse on the latest events.
    """
    started, task, vocabularies = time.perf_counter(), trained.task, update.vocabularies
    model, sign = build_model(type(trained), trained.config, update.sizes), task.objectives[task.metric]
    warm_start(model, vocabularies, trained, plan.data.vocabularies)
    model.use_features(update.features)
    before, now = trained_ids(trained, plan.data.vocabularies), trained_ids(model, vocabularies)
    new_items = before["items"].encode(now["items"].ids) == UNKNOWN
    networks = model, *getattr(model, "members", ())
    for own in networks:
        own.initialize_items(update.train, torch.from_numpy(new_items))
    inherited = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    are_few = len(update.new) < MIN_GRAPH_SHARE * len(update.train) and all(
        own.reads_graph for own in networks
    )
    if are_few:
        progress.message("So few events need no training: they join the graph and the counts.")
    tries_weights, candidates = bool(inherited) and not are_few, [STATISTICS]
    if tries_weights and _fine_tune(model, _update_indices(trained, plan, update), plan, update, progress):
        candidates.insert(0, WEIGHTS)
    fine_tuned = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    if WEIGHTS not in candidates:
        model.fit_statistics(update.train)
        model.fit_counts(update.train)
    weights, latest = {WEIGHTS: fine_tuned, STATISTICS: inherited}, update.latest(vocabularies)

    scores = {NOTHING: trained.evaluate_per_example(update.latest(plan.data.vocabularies))}
    for candidate in candidates:
        model.eval().load_state_dict(weights[candidate] | trained.calibration(), strict=False)
        scores[candidate] = model.evaluate_per_example(latest)
    # New statistics alone raise the score on these events, so new weights must also beat STATISTICS.
    selected = max((*candidates, NOTHING), key=lambda candidate: sign * scores[candidate].metric)
    if selected == NOTHING and not _clearly_worse(scores[STATISTICS], scores[NOTHING], sign):
        selected = STATISTICS  # on few events, up-to-date statistics can lose by chance
    summary = {
        "shipped": selected,
        "weights_refused": tries_weights and selected != WEIGHTS,
        "examples": len(update.new),
        "before": scores[NOTHING].metric,
        "after": scores[selected].metric,
        "seconds": time.perf_counter() - started,
    }
    if selected == NOTHING:
        return UpdatedModel(trained, plan.data.vocabularies, summary)
    model.load_state_dict(weights[selected], strict=False)
    return UpdatedModel(model, vocabularies, summary)


def _update_indices(trained: Model[Any], plan: TrainingPlan, update: UpdateData) -> Tensor:
    """The examples to fine-tune on: the new ones, old ones held out from training, and a replay sample."""
    old = np.setdiff1d(np.arange(len(update.train)), update.new.numpy(), assume_unique=True)
    seen = np.isin(np.arange(len(old)), trained.task.train_indices(trained, plan.data.train).numpy())
    # With data.min_item_count, the whole log keeps more of the old clicks than the training split did.
    seen[len(plan.data.train) :] = True
    count = min(int(seen.sum()), round(min(1, REPLAY_RATIO * trained.passes) * len(update.new)))
    replayed = np.random.default_rng(plan.config.seed).choice(old[seen], count, replace=False)
    proposed = torch.cat([update.new, torch.from_numpy(old[~seen]), torch.from_numpy(replayed)])
    return trained.task.update_indices(trained, update.train, proposed)


def _fine_tune(
    model: Model[Any], examples: Tensor, plan: TrainingPlan, update: UpdateData, progress: Progress
) -> bool:
    """Fit `model`'s statistics and fine-tune it on `examples`, in place. Returns False if training failed."""
    data = Dataset(
        update.train, None, None, update.vocabularies, update.sizes, plan.data.report, update.features
    )
    # CPU workers would each hold a graph's model, beside the two of this process.
    is_shared = plan.resources.gpus or not model.reads_graph
    on_workers = bool(plan.on_workers and is_shared and len(examples) > MIN_EXAMPLES_FOR_DDP)
    resources = (
        plan.resources if on_workers == plan.on_workers else replace(plan.resources, workers=1, gpus=0)
    )
    update_plan = TrainingPlan(
        plan.model_class,
        _for_update(plan.config),
        data,
        plan.metric,
        resources,
        on_workers,
        model.state_dict(),
        examples,
    )
    try:
        for checkpoint in run_epochs(update_plan, None, partial(progress.advance, "Updating")):
            weights = checkpoint.best_weights
    except TrainingError as error:
        progress.message(f"The update's training failed: {error}")
        return False
    model.load_state_dict(weights)
    return True


def _for_update(config: RunConfig) -> RunConfig:
    overrides = {
        "train.epochs": min(UPDATE_EPOCHS, config.train.epochs),
        "train.lr": LR_FACTOR * config.train.lr,
        "train.schedule": "linear",
        "train.lr_decay": 0.01,
    }
    members = tuple(replace(member, config=_for_update(member.config)) for member in config.members)
    return replace(config.override(overrides), members=members)


def _clearly_worse(candidate_scores: PerExampleMetric, reference_scores: PerExampleMetric, sign: int) -> bool:
    """Whether the 95% interval of the candidate's paired gain lies entirely below zero."""
    return bool(
        candidate_scores.unit_count >= MIN_UNITS
        and paired_gain(candidate_scores, reference_scores, sign).high < 0
    )
