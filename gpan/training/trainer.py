"""The one training loop. Local runs, Tune trials and Ray Train workers all drive it."""

import math
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import replace
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from gpan.core.config import RunConfig, TrainConfig
from gpan.core.dataset import Dataset, Split, Tensors
from gpan.core.distributed_context import SINGLE_PROCESS, DistributedContext
from gpan.core.errors import InputError, TrainingError
from gpan.core.memory import reusing_heap, trim_heap
from gpan.core.metrics import Metrics
from gpan.core.model import Model
from gpan.core.sorting import stable_order
from gpan.core.task import BatchIndices
from gpan.training.checkpoint import Checkpoint, Epoch, History
from gpan.training.optimizer import EPS, Optimizer, learning_rate, update_eps
from gpan.training.steps import Step, Stepper

OnStep = Callable[[int, int], None]
"""Called with the steps done and the steps planned, over all epochs."""

MIN_BATCH = 256
CHECK_LOSS_EVERY = 100
"""Steps between checks for a non-finite loss. Each check makes the host wait for a GPU."""


def build_model(model_class: type[Model[Any]], config: RunConfig, sizes: Mapping[str, int]) -> Model[Any]:
    """A model whose initial weights depend on the seed alone."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(config.seed)
        model = model_class(config, sizes)
    for member in config.members:
        model.add_member(build_model(member.model_class, member.config, sizes))
    return model


def steps_per_epoch(examples: int, config: TrainConfig, workers: int = 1) -> int:
    """The number of batches in an epoch. They are of equal size, at most `batch_size`, so none is tiny.

    A small log gets smaller batches, down to MIN_BATCH, so that it has `min_steps` steps to learn in.
    """
    steps = max(math.ceil(examples / config.batch_size), min(config.min_steps, examples // MIN_BATCH))
    if examples // steps < workers:
        raise InputError(
            f"A batch of {examples // steps} examples cannot be shared by {workers} workers. "
            "Raise train.batch_size or lower --workers."
        )
    return steps


def fit(
    model: Model[Any],
    data: Dataset[Any],
    context: DistributedContext = SINGLE_PROCESS,
    *,
    metric: str | None = None,
    resume: Checkpoint | None = None,
    on_step: OnStep | None = None,
    only: Tensor | None = None,
) -> Generator[Checkpoint]:
    """Train, yielding a checkpoint after each epoch; at the end `model` holds the best epoch's weights.

    A checkpoint shares memory with the run: save or copy it before asking for the next.
    The best epoch is the best on validation by `metric`, or the last where there is no validation.
    Epochs are compared by the network alone, and a ranker is fitted once, after the last.
    With `only`, the gradient sees just those training examples. None are held out, so no ranker is fitted.
    """
    config, metric = model.config.train, metric or model.task.metric
    started = time.perf_counter()
    model.to(context.device)
    train, val = data.train.to(context.device), data.val.to(context.device) if data.val else None
    model.use_features(data.features)
    model.fit_statistics(train)
    if not list(model.parameters()):
        seconds = time.perf_counter() - started
        epoch = Epoch(1, _validate(model, val, context, metric), len(train), seconds)
        yield Checkpoint(History((epoch,), epoch, finished=True), _weights(model), {}, {})
        return

    if resume and resume.history.finished:
        model.eval().load_state_dict(resume.best_weights)
        return

    pretraining_seconds = 0.0
    if isinstance(model, Pretrains) and not resume:  # a checkpoint holds the result
        pretraining_seconds = model.pretrain(data.train, context, on_step, only)
    history, best_weights = None, {}
    train_indices = model.task.train_indices(model, train) if only is None else only
    collate = model.task.collator(model, data.train)
    passes = model.passes if only is None else math.ceil(model.passes / 2)
    examples = passes * len(train_indices)
    eps = EPS if only is None else update_eps(examples / steps_per_epoch(examples, config))
    optimizer = Optimizer(model, config, 0.0 if model.l2_in_loss else config.l2, eps)
    if resume:
        model.load_state_dict(resume.weights)
        optimizer.restore(resume.optimizer)
        history, best_weights = resume.history, _learned(model, resume.best_weights)
    stepper = Stepper(model, optimizer, context)

    while True:
        past = history.epochs if history else ()
        number, started = len(past) + 1, time.perf_counter() - (0 if past else pretraining_seconds)
        loss = _train_epoch(model, stepper, collate, train_indices, passes, number, context, on_step)
        seconds = time.perf_counter() - started
        metrics = _validate(model, val, context, metric) | {"train/loss": loss}
        epoch = Epoch(number, metrics, examples, seconds, time.perf_counter() - started - seconds)
        best = epoch
        if history and val:
            best = max(history.best, epoch, key=lambda e: model.task.objectives[metric] * e.metrics[metric])
        finished = number >= config.epochs or number - best.number >= config.patience
        history = History((*past, epoch), best, finished)
        if best is epoch:
            best_weights = {}
        if finished:
            break
        yield Checkpoint(history, _weights(model), _on_cpu(optimizer.state()), best_weights)
        if val and best is epoch:
            best_weights = _learned(model, _weights(model))

    model.load_state_dict(best_weights, strict=False)
    del stepper, optimizer, collate, best_weights  # the ranker's fit needs their memory
    if model.eval().has_ranker and not model.is_member:
        history = _finish(model, history, train, val, context, metric, keeps_ranker=only is not None)
    yield Checkpoint(history, _weights(model), {}, {})


def of_network(metric: str) -> str:
    """The name of a validation metric of the network alone, in an epoch that has it with the ranker too."""
    return metric.replace("val/", "val/network_")


@torch.no_grad()
def _finish(
    model: Model[Any],
    history: History,
    train: Split,
    val: Split | None,
    context: DistributedContext,
    metric: str,
    *,
    keeps_ranker: bool,
) -> History:
    """Put the ranker behind the best epoch's network. That epoch and the last get the metrics with it."""
    started = time.perf_counter()
    trim_heap()
    if not keeps_ranker:
        model.eval().fit_ranker(train)
    model.fit_counts(train)
    *earlier, last = history.epochs
    metrics = _validate(model, val, context, metric)
    seconds = last.validation_seconds + time.perf_counter() - started

    def ranked(epoch: Epoch) -> Epoch:
        alone = {of_network(metric): epoch.metrics[metric]} if val else {}
        return replace(epoch, metrics=epoch.metrics | metrics | alone)

    last = replace(ranked(last), validation_seconds=seconds)
    best = ranked(history.best)
    return History((*earlier, last), last if best.number == last.number else best, finished=True)


def shuffled(indices: Tensor, run_length: int, rng: np.random.Generator) -> Tensor:
    """In a random order, but for runs of `run_length` consecutive numbers, which are cut anew each time."""
    if run_length == 1:
        return indices[torch.from_numpy(rng.permutation(len(indices)))]
    ascending = np.sort(indices.numpy())
    run = (ascending + rng.integers(run_length)) // run_length
    return torch.from_numpy(ascending[stable_order(rng.permutation(run[-1] + 1)[run])])


def _train_epoch(
    model: Model[Any],
    stepper: Stepper,
    collate: Callable[[BatchIndices], Tensors],
    train_indices: Tensor,
    passes: int,
    number: int,
    context: DistributedContext,
    on_step: OnStep | None,
) -> float:
    """Go through the `train_indices` `passes` times; returns the mean loss."""
    config, device = model.config.train, context.device
    rng = np.random.default_rng([model.config.seed, number])
    total = passes * len(train_indices)
    steps = steps_per_epoch(total, config, context.size)
    first = (number - 1) * steps

    def on_host(waiting: Tensor) -> Iterator[Step]:
        for step in range(first, first + steps):
            count = total // steps + (step - first < total % steps)
            while len(waiting) < count:
                waiting = torch.cat([waiting, shuffled(train_indices, model.run_length, rng)])
            examples, waiting = waiting[:count], waiting[count:]
            batch = collate(BatchIndices(examples, context.share(len(examples)), rng, context))
            scale = torch.tensor(context.size / len(examples), dtype=torch.float64)
            yield Step(batch, torch.tensor(learning_rate(config, step, steps)), scale)

    model.train()
    batches = on_host(shuffled(train_indices, model.run_length, rng))
    stepper.total.zero_()
    with reusing_heap(), torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
        torch.manual_seed(int(rng.integers(2**62)) + context.rank)  # dropout differs by worker
        for done, _ in enumerate(stepper.run(batches), first + 1):
            if done % CHECK_LOSS_EVERY == 0:
                _require_finite(context.sum_(stepper.total.clone()), number)
            if on_step:
                on_step(done, config.epochs * steps)
    return _require_finite(context.sum_(stepper.total), number) / total


def _require_finite(loss: Tensor, epoch: int) -> float:
    if not math.isfinite(value := loss.item()):
        raise TrainingError(f"The loss became {value} in epoch {epoch}. Lower train.lr or train.l2.")
    return value


@torch.no_grad()
def _validate(model: Model[Any], val: Split | None, context: DistributedContext, metric: str) -> Metrics:
    model.eval()
    found = (
        {f"val/{name}": value for name, value in model.task.validate(model, val, context).items()}
        if val
        else {}
    )
    if val and metric not in found:
        raise InputError(
            f"{metric} is undefined on this validation part, whose examples are all of one kind. "
            "Choose another --metric, or raise data.validation."
        )
    return {metric: found[metric]} | found if val else {}  # MLflow's Compare view opens on the first


def _weights(model: Model[Any]) -> dict[str, Tensor]:
    return _on_cpu(model.state_dict())


def _on_cpu(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.cpu() for name, tensor in tensors.items()}


def _learned(model: Model[Any], weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A copy of those `weights` that training changes."""
    return {name: tensor.clone() for name, tensor in weights.items() if name not in model.constant_buffers}


@runtime_checkable
class Pretrains(Protocol):
    """`fit` calls `pretrain` after `fit_statistics` and before the first epoch, and not when it resumes."""

    def pretrain(
        self,
        train: Any,
        context: DistributedContext,
        on_step: Callable[[int, int], None] | None,
        only: Tensor | None,
    ) -> float:
        """Train that part on the training split, which is on the CPU. Returns the seconds that it took.

        An update passes the examples that it fine-tunes on as `only`.
        """
