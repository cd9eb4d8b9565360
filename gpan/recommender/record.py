"""What a saved model keeps so that it can be measured later. Serving never reads it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpan.catalog.models import in_task, model_class
from gpan.core.intervals import PerExampleMetric
from gpan.core.model import Model
from gpan.core.task import GateScores
from gpan.events.learned import LearnedEvents
from gpan.training.trainer import build_model

LISTS = "lists."


@dataclass(frozen=True)
class TrainingRecord:
    """The events that a model was trained on, its baselines' weights, and its holdout results."""

    learned: LearnedEvents
    baselines: Mapping[str, Mapping[str, Tensor]] = field(default_factory=dict)
    """By name, the weights of baselines that know what the model knows; less those that it has itself."""
    holdout: tuple[NDArray[np.int64], GateScores] | None = None
    """For a retrained model: its holdout's events, and how it did on them before it learned them."""

    def baseline(self, name: str, model: Model[Any]) -> Model[Any] | None:
        """Rebuild one from its own weights and those that it shares with `model`; None if any is missing."""
        baseline_class = model_class(in_task(name, model.task.name))
        baseline = build_model(baseline_class, baseline_class.defaults, model.sizes)
        weights = model.state_dict() | dict(self.baselines.get(name, {}))
        if not baseline.state_dict().keys() <= weights.keys():
            return None
        baseline.load_state_dict({key: weights[key] for key in baseline.state_dict()})
        return baseline.eval()

    def tensors(self) -> dict[str, Tensor]:
        own = self.learned
        arrays = {"keys": own.keys.view(np.int64), "extent": np.array([own.until, own.timed, own.horizon])}
        if self.holdout:
            events, scores = self.holdout
            arrays |= {"events": events, **_as_arrays(scores.objective, "")}
            arrays |= _as_arrays(scores.lists, LISTS) if scores.lists else {}
        baselines = {f"{name}:{key}": t for name, state in self.baselines.items() for key, t in state.items()}
        return {name: torch.tensor(array) for name, array in arrays.items()} | baselines

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor]) -> Self:
        """The reverse of `tensors`."""
        until, timed, horizon = tensors["extent"].tolist()
        learned = LearnedEvents(until, bool(timed), tensors["keys"].numpy().view(np.uint64), horizon)
        baselines: dict[str, dict[str, Tensor]] = {}
        for name, _, key in (entry.partition(":") for entry in tensors if ":" in entry):
            baselines.setdefault(name, {})[key] = tensors[f"{name}:{key}"]
        if "events" not in tensors:
            return cls(learned, baselines)
        lists = _from_arrays(tensors, LISTS) if f"{LISTS}values" in tensors else None
        return cls(
            learned, baselines, (tensors["events"].numpy(), GateScores(_from_arrays(tensors, ""), lists))
        )


def _as_arrays(metric: PerExampleMetric, prefix: str) -> dict[str, NDArray[Any]]:
    scalars = np.array([metric.unknown_items, metric.power])
    arrays = {"values": metric.values, "units": metric.units, "scalars": scalars, "counts": metric.counts}
    return {prefix + name: array for name, array in arrays.items() if array is not None}


def _from_arrays(tensors: Mapping[str, Tensor], prefix: str) -> PerExampleMetric:
    values, units, scalars = (tensors[prefix + name].numpy() for name in ("values", "units", "scalars"))
    counts = tensors[f"{prefix}counts"].numpy() if f"{prefix}counts" in tensors else None
    return PerExampleMetric(values, units, float(scalars[0]), float(scalars[1]), counts)
