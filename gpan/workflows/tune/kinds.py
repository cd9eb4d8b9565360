"""What a search looks through: the start's model and space and, where no model was named, other networks."""

import json
from contextlib import closing, suppress
from dataclasses import replace

from optuna.distributions import distribution_to_json, json_to_distribution

from gpan.catalog.data import other_networks
from gpan.catalog.models import configure
from gpan.core.config import RunConfig
from gpan.core.errors import InputError
from gpan.events.log import Log
from gpan.tracking.store import Run, TrackingStore
from gpan.training.progress import Progress
from gpan.workflows.request import Request
from gpan.workflows.runs import runs_named
from gpan.workflows.tune.datasets import data_choices
from gpan.workflows.tune.options import SearchOptions
from gpan.workflows.tune.space import Space, read_space
from gpan.workflows.tune.trials import Kind

SPACE, SAMPLED = "gpan.space", "data.sample_validation"


def first_kind(request: Request, search: SearchOptions, progress: Progress, parent_run: Run | None) -> Kind:
    """The start and its space."""
    config = replace(request.run_config(), members=())
    if not config.data.validation:
        raise InputError("A search compares trials on validation, so data.validation must be above 0.")
    stored = None if search.space else _stored_space(request, config, parent_run)
    space = stored or read_space(search.space, config)
    if pinned := [key for key in space if key in request.overrides]:
        if len(pinned) == len(space):
            raise InputError("--set fixes every key of the search space. Use `gpan train`, or free a key.")
        progress.message(f"Fixed by --set, and so not searched: {', '.join(pinned)}.")
    if data_choices(space) and SAMPLED in config.flat():  # the sample's size follows the training part's
        config = config.override({SAMPLED: False})
    return _kind(request, config, space)


def other_kinds(request: Request, start: RunConfig, log: Log) -> list[Kind]:
    """The networks to try beside the `start`, with their default spaces."""
    fixed = {key: value for key, value in request.overrides.items() if key.startswith(("model.", "train."))}
    kinds = []
    for name in other_networks(start.qualified_name, log):
        with suppress(InputError):  # it cannot take what the user has fixed
            config = replace(configure(name, fixed), data=start.data, seed=start.seed)
            kinds.append(_kind(request, config, read_space(None, config)))
    return kinds


def _kind(request: Request, config: RunConfig, space: Space) -> Kind:
    """Without the keys that --set has fixed."""
    return Kind(config, {key: values for key, values in space.items() if key not in request.overrides})


def as_json(space: Space) -> dict[str, object]:
    """As the tag SPACE holds it."""
    return {key: json.loads(distribution_to_json(values)) for key, values in space.items()}


def _stored_space(request: Request, config: RunConfig, parent_run: Run | None) -> Space | None:
    """The space of the search that is being resumed, since the default may have changed since it began."""
    if request.name is None:
        return None
    with closing(TrackingStore()) as store:
        runs = runs_named(store, request.run_name(), parent_run)
    if not runs or runs[-1].snapshot.data.params.get("model") != config.name:
        return None
    stored = json.loads(runs[-1].snapshot.data.tags.get(SPACE, "{}"))
    return {key: json_to_distribution(json.dumps(values)) for key, values in stored.items()}
