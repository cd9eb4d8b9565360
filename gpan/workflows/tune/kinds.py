"""What a search looks through: the start's model and space and, where no model was named, other networks."""

import json
from contextlib import closing, suppress
from dataclasses import replace

from optuna.distributions import distribution_to_json, json_to_distribution

from gpan.catalog.models import configure
from gpan.catalog.names import NETWORKS
from gpan.core.config import RunConfig
from gpan.core.errors import InputError
from gpan.tracking.store import Run, TrackingStore
from gpan.training.progress import Progress
from gpan.workflows.request import Request
from gpan.workflows.runs import runs_named
from gpan.workflows.tune.datasets import data_choices
from gpan.workflows.tune.options import SearchOptions
from gpan.workflows.tune.space import Space, read_space
from gpan.workflows.tune.trials import Kind

SPACE, SAMPLED = "gpan.space", "data.sample_validation"


def kinds_of(
    request: Request, search: SearchOptions, progress: Progress, parent_run: Run | None
) -> list[Kind]:
    """The start's comes first. Each space leaves out the keys that --set has fixed."""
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
    spaces = [(config, space)]
    fixed = {key: value for key, value in request.overrides.items() if key.startswith(("model.", "train."))}
    for name in NETWORKS.get(request.task.name, ()) if search.any_model and not search.space else ():
        if name != config.qualified_name:
            with suppress(InputError):  # it cannot take what the user has fixed
                other = replace(configure(name, fixed), data=config.data, seed=config.seed)
                spaces.append((other, read_space(None, other)))
    return [Kind(base, {k: v for k, v in own.items() if k not in request.overrides}) for base, own in spaces]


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
