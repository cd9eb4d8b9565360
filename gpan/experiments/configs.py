"""One set of the user's settings, shared out among a study's variants."""

from collections.abc import Collection, Mapping

from gpan.catalog.models import DEFAULT_PRESET, configure, in_task, model_class
from gpan.core.config import RunConfig
from gpan.core.errors import InputError, unknown
from gpan.core.migrations import FORMAT
from gpan.experiments.designs import Study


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
