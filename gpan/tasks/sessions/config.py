"""The settings that session models share."""

from dataclasses import dataclass

from gpan.core.config import OPTIMIZERS, ConfigSection, TrainConfig, setting
from gpan.events.cleaning.config import CleaningConfig


@dataclass(frozen=True)
class SessionDataConfig(CleaningConfig):
    """The `data.*` settings. A benchmark comes prepared, and takes only those of validation."""

    test: float = setting(0.1, at_least=0, below=1)
    test_days: float = setting(0.0, at_least=0)
    idle_minutes: float = setting(30.0, above=0)
    min_item_count: int = setting(1, at_least=1)
    event_types: str = setting("")
    event_weights: str = setting("")
    goal: str = setting("")
    sample_validation: bool = True


@dataclass(frozen=True)
class SoftmaxTrainConfig(TrainConfig):
    """The `train.*` settings of a neural session model. With no `negatives`, the softmax is the full one."""

    epochs: int = setting(4, at_least=1, at_most=10_000)
    batch_size: int = setting(1024, at_least=1)
    min_steps: int = setting(100, at_least=0)
    lr: float = setting(0.01, above=0)
    optimizer: str = setting("rmsprop", choices=OPTIMIZERS)
    negatives: int = setting(1024, at_least=0)
    sampler: str = setting("popularity", choices=("popularity", "uniform"))
    sampler_power: float = setting(0.3, at_least=0, at_most=1)


BASELINE_TRAINING = SoftmaxTrainConfig(
    epochs=3, batch_size=512, min_steps=0, lr=4e-3, optimizer="adamw", negatives=2048, sampler="uniform"
)


@dataclass(frozen=True)
class NeuralConfig(ConfigSection):
    """The `model.*` settings that all neural session models have."""

    dim: int = setting(48, at_least=1, at_most=4096)
    window: int = setting(8, at_least=1, at_most=512)
    init_std: float = setting(0.05, above=0)
    input_dropout: bool = True
    dropout: float = setting(0.1, at_least=0, below=1)
    cosine: float = setting(11.0, at_least=0)
    blend: bool = True
    repeat_unknown: bool = True
    shortlist: bool = True


@dataclass(frozen=True)
class PlainConfig(NeuralConfig):
    """Defaults as in the baselines' papers: dot-product scores, no blend and no dropout."""

    dim: int = setting(100, at_least=1, at_most=4096)
    window: int = setting(30, at_least=1, at_most=512)
    dropout: float = setting(0.0, at_least=0, below=1)
    cosine: float = setting(0.0, at_least=0)
    blend: bool = False
