"""Each experiment as data: its variants, and how the user's settings are shared out among them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from gpan.catalog.models import DEFAULT_PRESET, configure, in_task, model_class, short_name
from gpan.catalog.names import MAIN_MODEL, MODELS, qualified
from gpan.core.config import RunConfig, Value
from gpan.core.errors import InputError, unknown
from gpan.core.migrations import FORMAT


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
    reference: str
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
            reference="gat",
            axis="sparsity",
            network_alone=task == "topn",  # no ranker changes a rating
        ),
        Study(
            "updates",
            task,
            "How should the GAT's layers pass their embeddings on? Figure 3 of its paper.",
            tuple(Variant(name, gat, {"model.update": name}) for name in strategies),
            reference="layerwise",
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
            reference="both",
            by_epoch=True,
        ),
    )


STUDIES = (
    Study(
        "baselines",
        "sessions",
        "Is GPAN worth it, against simpler models? Table 2 of its paper.",
        _models("sessions"),
        reference="gpan",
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
        reference="GPAN",
        network_alone=True,
    ),
    Study(
        "depth",
        "sessions",
        "How many self-attention blocks does GPAN need? Table 3 of its paper, which chooses four.",
        tuple(Variant(f"K{k}", "gpan", {"model.layers": k}, k) for k in range(1, 6)),
        reference="K4",
        axis="K",
        network_alone=True,
    ),
    Study(
        "baselines",
        "ratings",
        "Is the GAT worth it, against simpler models? Table 1 of its paper.",
        _models("ratings"),
        reference="gat",
    ),
    *_gat_studies("ratings"),
    Study(
        "baselines",
        "topn",
        "Which model makes the best lists for these users?",
        _models("topn"),
        reference="gat",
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
        reference="both",
        network_alone=True,
    ),
)


def variant_configs(
    study: Study,
    models: Collection[str],
    preset: str | None,
    from_file: Mapping[str, object],
    given: Mapping[str, object],
    format: int = FORMAT,
) -> dict[str, RunConfig]:
    """By label, for the variants of `models`.

    A preset or a key goes to the models that have it, and a variant's own keys come last.
    A file that names a model is for that model alone, but for its seed and data keys: all are tested alike.
    """
    classes = {variant.model: model_class(variant.model) for variant in study.variants}
    presets = {DEFAULT_PRESET, *(name for cls in classes.values() for name in cls.presets)}
    if preset and preset not in presets:
        raise unknown("preset", preset, presets)
    from_file, owner = dict(from_file), from_file.get("model")
    if task := from_file.pop("task", None):
        owner = owner and in_task(str(owner), task)
    from_file.pop("model", None)
    if owner is not None and owner not in classes:
        raise InputError(f"These settings are for the model {owner!r}, which {study.name} does not run.")
    keys = dict.fromkeys(key for cls in classes.values() for key in cls.defaults.flat())
    for key in [*from_file, *given]:
        if key not in keys:
            raise unknown(f"{study.name} key", key, keys)
    for key in given:
        if key in ("model", "task") or all(key in variant.overrides for variant in study.variants):
            raise InputError(f"{study.name} sets {key} itself. Leave it out, or choose variants with --only.")

    configs = {}
    for variant in (variant for variant in study.variants if variant.model in models):
        cls, its_file = classes[variant.model], owner in (None, variant.model)
        file_keys = {k: v for k, v in from_file.items() if its_file or k == "seed" or k.startswith("data.")}
        own = {k: v for k, v in {**file_keys, **given}.items() if k in cls.defaults.flat()}
        try:
            configs[variant.label] = configure(
                variant.model,
                {**own, **variant.overrides},
                preset if preset in cls.presets else None,
                format,
            )
        except InputError as error:
            raise InputError(f"For {variant.model_name}: {error}") from error
    if study.by_epoch and not all(config.data.validation for config in configs.values()):
        raise InputError(f"{study.name} draws its curves on validation, so data.validation must be above 0.")
    return configs
