"""A search from start to end: trials on validation, then the winner refitted, tested once and saved."""

import json
import shutil
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import pandas as pd
import yaml
from optuna.distributions import distribution_to_json

from gpan.catalog.models import model_kind
from gpan.core.config import RunConfig
from gpan.core.contracts import Log
from gpan.core.errors import InputError, TrainingError
from gpan.core.files import home, replacing
from gpan.core.holdout import Holdout
from gpan.core.trainer import steps_per_epoch
from gpan.ops.cluster import connect
from gpan.ops.evaluate import Result, baselines, flat_baselines
from gpan.ops.outputs import Output
from gpan.ops.plan import Plan
from gpan.ops.progress import Progress
from gpan.ops.references import MODEL, load_recommender
from gpan.ops.request import Request, Search
from gpan.ops.resources import Resources
from gpan.ops.runs import (
    as_begun,
    claimed,
    config_identity,
    format_of,
    local_artifact,
    named_run,
    resume_hint,
    working_on,
)
from gpan.ops.search.journal import Journal
from gpan.ops.search.plots import save_plots
from gpan.ops.search.runner import run_trials
from gpan.ops.search.space import default_file, read_space
from gpan.ops.search.trials import Trial, Trials
from gpan.ops.storage import Storage
from gpan.ops.tracking import Run
from gpan.ops.train import complete, placed

WINNER = "winner.yaml"


def tune(request: Request, search: Search, progress: Progress, within: Run | None = None) -> Result:
    started, request = time.monotonic(), as_begun(request)
    config, asked, deadline = request.run_config(), request.resources, started + search.seconds()
    trials = _no_trials_yet(request, search, config, progress)
    name, out, storage = request.run_name(), Output.of(request.out), Storage.open(request.storage)
    source = request.source(config)
    data = source.split(config)
    steps_per_epoch(len(data.train), config.train.batch_size, asked.workers)
    progress.data(data.report)
    with claimed(name, within) as store, connect() as cluster:
        resources = cluster.provide(asked, progress, side_by_side=True)
        at_once = search.parallel or cluster.workers_that_fit(resources) // resources.workers
        space = {key: json.loads(distribution_to_json(values)) for key, values in trials.space.items()}
        fixed = {key: value for key, value in config.flat().items() if key not in space}
        digest, params = config_identity(config, trials.metric, space), fixed | {"metric": trials.metric}
        parent = named_run(store, name, "search", data.report.fingerprint, digest, params, within)
        with working_on(parent, config.flat(), data.report, params):
            parent.log(tags={"gpan.resources": resources, "gpan.space": json.dumps(space)})
            journal = Journal(parent, trials, data.report, storage.child(parent.id), progress)
            progress.say(
                f"Searching {', '.join(space)}: {at_once} at a time, a trial on {resources}."
                + resume_hint(name, within)
            )
            plan = Plan(config, data.without_test(), trials.metric, resources, resources.workers > 1)
            run_trials(journal, plan, cluster, search.count, at_once, deadline, progress)
            winner = trials.ranked()[0]
            if winner.outcome != "finished" or not winner.history:
                raise TrainingError(
                    f"All {len(trials.all)} trials failed. Trial {winner.number}: {winner.error}"
                )
            refit = _refit(
                journal, winner, request.prepared or source, replace(asked, gpus=resources.gpus), progress
            )
            validated = baselines(request.task, data.without_test())
            result = replace(
                refit,
                run_id=parent.id,
                name=name,
                config=config.override(winner.params).flat(),
                metrics=winner.history.best.metrics | refit.metrics,
                baselines={rival: validated[rival] | tested for rival, tested in refit.baselines.items()},
                seconds=time.monotonic() - started,
                trials=[trials.row(t) | {"run_id": journal.run_id(t)} for t in trials.ranked()],
                winner=str(local_artifact(parent, WINNER) or home() / "winners" / f"{parent.id}.yaml"),
            )
            _summarise(journal, winner, result)
        journal.storage.clear()
    if out:
        with out.folder() as folder:
            load_recommender(result.model).save(folder)
            (folder / WINNER).write_text(yaml.safe_dump(result.config, sort_keys=False))
        return replace(result, model=str(out), winner=f"{out}/{WINNER}")
    return result


def _no_trials_yet(request: Request, search: Search, config: RunConfig, progress: Progress) -> Trials:
    if not config.data.validation:
        raise InputError("A search compares trials on validation, so data.validation must be above 0.")
    space = read_space(search.space or default_file(config.name), config)
    if pinned := [key for key in space if key in request.overrides]:
        if len(pinned) == len(space):
            raise InputError("--set fixes every key of the search space. Use `gpan train`, or free a key.")
        progress.say(f"Fixed by --set, and so not searched: {', '.join(pinned)}.")
    metric = request.goal()
    return Trials(
        config, {k: v for k, v in space.items() if k not in pinned}, metric, request.task.goals[metric]
    )


def _refit(
    journal: Journal, winner: Trial, source: Log | Holdout, asked: Resources, progress: Progress
) -> Result:
    """Train the winner on training and validation together."""
    assert winner.history
    best, trials, parent = winner.history.best, journal.trials, journal.parent
    kind = model_kind(trials.base.name)
    settled, tolerance = kind.settled(best.metrics), kind.task.margin / 2
    epochs = trials.epochs_to_refit(winner, tolerance) if format_of(parent) > 2 else best.number
    config = trials.base.override({**winner.params, **settled, "train.epochs": epochs, "data.validation": 0})
    data = (source.log if isinstance(source, Holdout) else source).split(config)
    with placed(asked, progress) as (resources, on_workers):
        progress.say(f"Refitting trial {winner.number} on training and validation, on {resources}.")
        name, digest = f"refit-{winner.number}", config_identity(config)
        run = named_run(parent.store, name, "refit", data.report.fingerprint, digest, config.flat(), parent)
        plan = Plan(config, data.without_test(), trials.metric, resources, on_workers)
        return complete(run, plan, data, source, journal.storage.child(name), progress)


def _summarise(journal: Journal, winner: Trial, result: Result) -> None:
    tags = {f"winner.{key}": value for key, value in {"trial": winner.number, **winner.params}.items()}
    journal.parent.log(
        result.metrics | flat_baselines(result.baselines), tags=tags | {MODEL: result.model_uri}
    )
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / WINNER).write_text(yaml.safe_dump(result.config, sort_keys=False))
        pd.DataFrame(result.trials).to_csv(folder / "trials.csv", index=False)
        save_plots(journal.trials, folder)
        journal.parent.log_folder(folder)
        if not local_artifact(journal.parent, WINNER):
            with replacing(Path(str(result.winner))) as copy:
                shutil.copy(folder / WINNER, copy)
