"""A run between two epochs, and its file: safetensors, with the history as JSON in the header."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from gpan.core.errors import InputError
from gpan.core.files import atomic_write, make_private

FORMAT = 2
GROUPS = ("weights", "optimizer", "earlier_best")


@dataclass(frozen=True)
class Epoch:
    """The metrics and timings of one epoch."""

    number: int
    metrics: dict[str, float]
    examples: int
    seconds: float
    """Wall time of the training loop, batching included and validation not."""
    validation_seconds: float = 0.0


@dataclass(frozen=True)
class History:
    """A run's epochs so far, and the best of them."""

    epochs: tuple[Epoch, ...]
    best: Epoch
    finished: bool

    @classmethod
    def of(cls, saved: Mapping[str, Any]) -> Self:
        """The reverse of `dataclasses.asdict`."""
        return cls(
            tuple(Epoch(**epoch) for epoch in saved["epochs"]), Epoch(**saved["best"]), saved["finished"]
        )

    @property
    def examples_per_second(self) -> float:
        return sum(epoch.examples for epoch in self.epochs) / sum(epoch.seconds for epoch in self.epochs)


@dataclass(frozen=True)
class Checkpoint:
    """All that resuming needs. Data order and random draws follow from the seed and the epoch's number."""

    history: History
    weights: dict[str, Tensor]
    optimizer: dict[str, Tensor]
    """Nothing once the run is finished."""
    earlier_best: dict[str, Tensor]
    """Unless the latest epoch is the best: those of the best one's weights that may differ."""
    format: int = FORMAT
    """That of the file that it came from."""

    @property
    def best_weights(self) -> dict[str, Tensor]:
        return self.weights | self.earlier_best

    def tensors(self) -> dict[str, Tensor]:
        """All of them, as `group:name`."""
        return {f"{group}:{name}": t for group in GROUPS for name, t in getattr(self, group).items()}

    @classmethod
    def of(cls, history: History, tensors: Mapping[str, Tensor]) -> Self:
        """The reverse of `tensors`."""
        groups: dict[str, dict[str, Tensor]] = {group: {} for group in GROUPS}
        for key, tensor in tensors.items():
            group, _, name = key.partition(":")
            groups[group][name] = tensor
        return cls(history, groups["weights"], groups["optimizer"], groups["earlier_best"])

    def save(self, path: Path) -> None:
        header = {"format": str(self.format), "history": json.dumps(asdict(self.history))}
        save_tensors(self.tensors(), path, header)
        make_private(path)

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            with safe_open(path, "pt") as file:
                header = file.metadata()
                if int(header["format"]) > FORMAT:
                    raise InputError(f"{path} was written by a newer gpan. Upgrade gpan to resume it.")
                history = History.of(json.loads(header["history"]))
                tensors = {key: file.get_tensor(key) for key in file.offset_keys()}
                return replace(cls.of(history, tensors), format=int(header["format"]))
        except (SafetensorError, KeyError, TypeError, json.JSONDecodeError) as error:
            raise InputError(f"{path} is damaged ({error}). Delete it to start the run again.") from error


def save_tensors(tensors: Mapping[str, Tensor], path: Path, header: dict[str, str] | None = None) -> None:
    """Write a safetensors file atomically."""
    with atomic_write(path) as scratch:
        scratch.touch()
        mode = scratch.stat().st_mode
        try:
            save_file({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, scratch, header)
        except SafetensorError as error:
            raise OSError(f"Cannot write {path}: {error}") from error
        scratch.chmod(mode)  # safetensors ignores the umask
