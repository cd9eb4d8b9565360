"""Each experiment as data: named overrides, and what its figure shows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from gpan.catalog.models import model_class, short_name
from gpan.catalog.names import MAIN_MODEL, MODELS, qualified
from gpan.core.config import Value
from gpan.core.errors import InputError


@dataclass(frozen=True)
class Variant:
    """One configuration in a study: a model and its overrides."""

    name: str
    model: str
    overrides: Mapping[str, Value] = field(default_factory=dict)
    level: int | None = None
    """Its place on the study's axis."""

    @property
    def model_name(self) -> str:
        """As a config spells it: `model` is the qualified name."""
        return self.model.rpartition("/")[2]

    @property
    def label(self) -> str:
        """Unique in its study."""
        return (
            self.name if self.level is None or self.name != self.model_name else f"{self.name}-{self.level}"
        )


@dataclass(frozen=True)
class Study:
    """An experiment: the variants that it trains, and how they are compared."""

    name: str
    task: str
    question: str
    variants: tuple[Variant, ...]
    """Cheapest first."""
    full: str
    """The variant that the others are compared with, at their own level if it has one there."""
    axis: str | None = None
    """What the variants' levels are."""
    by_epoch: bool = False
    """Whether the figure shows validation curves."""
    network_alone: bool = False
    """Whether it also tests each variant without its ranker, which would hide how networks differ."""

    @property
    def model(self) -> str:
        return MAIN_MODEL[self.task]

    def joined_by(self, models: Sequence[str]) -> Self:
        """This study with a variant for each of the user's own `models`, named after its class."""
        variants = list(self.variants)
        for model in dict.fromkeys(model for model in models if all(v.model != model for v in variants)):
            if self.name != "baselines" or model_class(model).task.name != self.task:
                raise InputError(
                    f"{model} can join only the baselines study of {model_class(model).task.name}."
                )
            name = short_name(model)
            taken = any(variant.name.lower() == name.lower() for variant in variants)
            variants.append(Variant(model.replace(":", ".") if taken else name, model))
        return replace(self, variants=tuple(variants))

    def place(self, variant: Variant) -> dict[str, Any]:
        """The columns that identify `variant` in a table and among its runs' parameters."""
        level = {self.axis: variant.level} if self.axis else {}
        return {"variant": variant.name, "model": variant.model_name, **level}

    @property
    def as_listed(self) -> list[Variant]:
        """The variants in a table's order: the main model last, and levels upwards."""
        models = [variant.model for variant in self.variants]
        return sorted(
            self.variants, key=lambda v: (v.model == self.model, models.index(v.model), v.level or 0)
        )


def _models(task: str) -> tuple[Variant, ...]:
    return tuple(Variant(name, qualified(name, task)) for name in MODELS[task])


def _gat_studies(task: str) -> tuple[Study, ...]:
    """The experiments of the GAT's paper, for a task that has a `gat`."""
    gat, strategies = qualified("gat", task), ("static", "attention", "layerwise")
    thinned = tuple(
        replace(variant, overrides={"data.sparsity": percent / 100}, level=percent)
        for variant in _models(task)
        for percent in range(90, 0, -10)
    )
    return (
        Study(
            "sparsity",
            task,
            "What does it cost to remove a percentage of the training data? Figure 2 of the GAT's paper.",
            thinned,
            full="gat",
            axis="sparsity",
            network_alone=task == "topn",  # no ranker changes a rating
        ),
        Study(
            "updates",
            task,
            "How should the GAT's layers pass their embeddings on? Figure 3 of its paper.",
            tuple(Variant(name, gat, {"model.update": name}) for name in strategies),
            full="layerwise",
            by_epoch=True,
        ),
        Study(
            "regularization",
            task,
            "What do L2 and dropout do for the GAT? Figures 4 and 5 of its paper.",
            (
                Variant("none", gat, {"train.l2": 0.0, "model.dropout": 0.0}),
                Variant("l2", gat, {"model.dropout": 0.0}),
                Variant("dropout", gat, {"train.l2": 0.0}),
                Variant("both", gat),
            ),
            full="both",
            by_epoch=True,
        ),
    )


STUDIES = (
    Study(
        "baselines",
        "sessions",
        "Is GPAN worth it, against simpler models? Table 2 of its paper.",
        _models("sessions"),
        full="gpan",
    ),
    Study(
        "ablation",
        "sessions",
        "What do the position layer (not in GPAN-N) and the undirected graph (not in GPAN-S) add? "
        "Figure 4 of GPAN's paper.",
        tuple(
            Variant(name, "gpan", {"model.position": name != "GPAN-N", "model.undirected": name != "GPAN-S"})
            for name in ("GPAN-N", "GPAN-S", "GPAN")
        ),
        full="GPAN",
        network_alone=True,
    ),
    Study(
        "depth",
        "sessions",
        "How many self-attention blocks does GPAN need? Table 3 of its paper, which chooses four.",
        tuple(Variant(f"K{k}", "gpan", {"model.layers": k}, k) for k in range(1, 6)),
        full="K4",
        axis="K",
        network_alone=True,
    ),
    Study(
        "baselines",
        "ratings",
        "Is the GAT worth it, against simpler models? Table 1 of its paper.",
        _models("ratings"),
        full="gat",
    ),
    *_gat_studies("ratings"),
    Study(
        "baselines", "topn", "Which model makes the best lists for these users?", _models("topn"), full="gat"
    ),
    *_gat_studies("topn"),
    Study(
        "ablation",
        "topn",
        "What do the GAT's attention and its reranker add, and for which users?",
        (
            Variant("neither", "topn/gat", {"model.attention": False, "model.rerank": False}),
            Variant("attention", "topn/gat", {"model.rerank": False}),
            Variant("reranker", "topn/gat", {"model.attention": False}),
            Variant("both", "topn/gat"),
        ),
        full="both",
        network_alone=True,
    ),
)
