"""A search's data: one split for each combination of the `data.*` values in its space."""

from collections.abc import Mapping
from itertools import product
from typing import Any

from optuna.distributions import CategoricalDistribution

from gpan.core.config import DataConfig, RunConfig, Value
from gpan.core.dataset import Dataset
from gpan.core.errors import InputError
from gpan.workflows.request import Request
from gpan.workflows.tune.space import Space

MAX_DATASETS = 12


def data_choices(space: Space) -> dict[str, tuple[Any, ...]]:
    return {
        key: tuple(values.choices)
        for key, values in space.items()
        if key.startswith("data.") and isinstance(values, CategoricalDistribution)
    }


def search_datasets(
    request: Request, base: RunConfig, space: Space, data: Dataset[Any]
) -> dict[DataConfig, Dataset[Any]]:
    """The splits without their test parts, by their settings. `data` is that of the `base` config.

    Raises InputError for settings that change the validation examples, since trials would not compare.
    """
    choices, datasets = data_choices(space), {base.data: data.without_test()}
    if choices and request.prepared:
        raise InputError(
            "A retraining cannot search data.* keys. Search them with `gpan tune`, then use --set."
        )
    combinations = [dict(zip(choices, values, strict=True)) for values in product(*choices.values())]
    if len(combinations) > MAX_DATASETS:
        raise InputError(
            f"The data.* keys of the search space have {len(combinations)} combinations, each with its own "
            f"copy of the data. The limit is {MAX_DATASETS}."
        )
    for settings in combinations:
        if (config := base.override(settings)).data not in datasets:
            own = request.source(config).split(config).without_test()
            if not own.val or not data.val or own.val.digest() != data.val.digest():
                raise InputError(
                    f"{_spelt(settings)} changes the validation examples, so its trials would not compare "
                    "with the others. Take it out of the search space."
                )
            datasets[config.data] = own
    return datasets


def _spelt(settings: Mapping[str, Value]) -> str:
    return " with ".join(f"{key}={value}" for key, value in settings.items())
