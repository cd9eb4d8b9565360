"""The settings that session models share."""

from dataclasses import dataclass

from gpan.cleaning.config import CleaningConfig
from gpan.core.config import ConfigSection, TrainConfig, setting


@dataclass(frozen=True)
class SessionDataConfig(CleaningConfig):
    """The `data.*` settings. All but `validation` apply to a raw log only: a benchmark comes prepared."""

    test: float = setting(0.1, at_least=0, below=1)
    test_days: float = setting(0.0, at_least=0)
    idle_minutes: float = setting(30.0, above=0)
    min_item_count: int = setting(1, at_least=1)
    event_types: str = setting("")

    @property
    def types(self) -> list[str]:
        """`view,cart`, or a config file's list, which arrives as its text."""
        return [kind for part in self.event_types.split(",") if (kind := part.strip(" []'\""))]


@dataclass(frozen=True)
class SoftmaxTrainConfig(TrainConfig):
    """Adds the number of sampled negatives; 0 is the full softmax."""

    negatives: int = setting(2048, at_least=0)


@dataclass(frozen=True)
class NeuralConfig(ConfigSection):
    """The `model.*` settings that all neural session models have."""

    dim: int = setting(100, at_least=1, at_most=4096)
    window: int = setting(30, at_least=1, at_most=512)
    init_std: float = setting(0.05, above=0)
    input_dropout: bool = True
    dropout: float = setting(0.2, at_least=0, below=1)
    cosine: float = setting(12.0, at_least=0)
    blend: bool = True
    repeat_unknown: bool = True
    shortlist: bool = True


@dataclass(frozen=True)
class PlainConfig(NeuralConfig):
    """Defaults as in the baselines' papers: dot-product scores, no blend and no dropout."""

    dropout: float = setting(0.0, at_least=0, below=1)
    cosine: float = setting(0.0, at_least=0)
    blend: bool = False
