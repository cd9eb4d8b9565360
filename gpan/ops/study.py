"""A study from start to end: a run for each variant and seed, then the tables, the figure and the report."""

import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from gpan.catalog.data import Data, infer_task
from gpan.core.checkpoint import History
from gpan.core.config import DataConfig, RunConfig
from gpan.core.contracts import Log, Metrics
from gpan.core.dataset import Dataset
from gpan.core.errors import InputError, TrainingError, unknown
from gpan.core.migrations import without_implied
from gpan.core.trainer import steps_per_epoch
from gpan.ops.cluster import connect
from gpan.ops.outputs import Output
from gpan.ops.progress import Progress
from gpan.ops.provenance import provenance
from gpan.ops.request import Request, identity
from gpan.ops.runs import as_begun, claimed, named_run, resume_hint, working_on
from gpan.ops.storage import Storage
from gpan.ops.studying.children import Child, Children
from gpan.ops.studying.publish import publish
from gpan.ops.studying.runner import Split, run_children
from gpan.studies.configs import variant_configs
from gpan.studies.designs import STUDIES, Study, Variant
from gpan.studies.report import FILES, PAGE, check_report_folder
from gpan.studies.summary import Finished, Row

MAX_SEEDS = 100


@dataclass(frozen=True)
class Scope:
    """How much of a study to run now. The same name takes another scope, and keeps what has finished."""

    seeds: int = 1
    only: Sequence[str] | None = None
    parallel: int | None = None

    def __post_init__(self) -> None:
        if not 1 <= self.seeds <= MAX_SEEDS:
            raise InputError(f"--seeds must be from 1 to {MAX_SEEDS}, not {self.seeds}.")
        if self.parallel is not None and self.parallel < 1:
            raise InputError(f"--parallel must be at least 1, not {self.parallel}.")

    def variants(self, study: Study) -> list[Variant]:
        names = {variant.name.lower(): variant.name for variant in study.variants}
        asked = names if self.only is None else self.only
        wanted = [name.strip().lower() for name in asked if name.strip()]
        if not wanted:
            raise InputError(f"--only names no variant. Choose from {', '.join(names.values())}.")
        for name in wanted:
            if name not in names:
                raise unknown(f"{study.name} variant", name, names.values())
        return [variant for variant in study.variants if variant.name.lower() in wanted]


@dataclass(frozen=True)
class StudyResult:
    """What `study` returns, and prints with --json."""

    run_id: str
    name: str
    rows: list[Row]
    baselines: dict[str, Metrics]
    """The no-training models on the same split, unless they are among the rows."""
    report: str
    seconds: float


def choose(name: str, task: str | None, data: Data, columns: str | None) -> Study:
    """The study of this name. The data tells the task only where both tasks have such a study."""
    named = {study.task: study for study in STUDIES if study.name == name.lower()}
    if not named:
        raise unknown("study", name, dict.fromkeys(study.name for study in STUDIES))
    task = infer_task(data, columns, task) if task or len(named) > 1 else next(iter(named))
    if task not in named:
        others = ", ".join(study.name for study in STUDIES if study.task == task)
        raise InputError(f"{name} is no study of {task}. Those are: {others}.")
    return named[task]


def study(design: Study, request: Request, scope: Scope, progress: Progress) -> StudyResult:
    started, request = time.monotonic(), as_begun(request)
    variants, metric = scope.variants(design), request.goal()
    models = {variant.model for variant in variants}
    configs = variant_configs(
        design, models, request.preset, request.from_file(), request.given(), request.format
    )
    wanted = [  # every variant's first seed, then their second: a study cut short has a whole table
        Child(variant, configs[variant.label].override({"seed": configs[variant.label].seed + more}))
        for more in range(scope.seeds)
        for variant in variants
    ]
    name, storage = request.run_name(design.name), Storage.open(request.storage)
    out = Output.of(request.out, check_report_folder, FILES)
    config = wanted[-1].config
    split = _splits(request.source(config))
    for child in wanted:
        steps_per_epoch(
            len(split(child.config).train), child.config.train.batch_size, request.resources.workers
        )
    data = split(config)
    if not data.test:
        raise InputError(f"{data.report.source} has no test part. Raise data.test, or give --test FILE.")
    progress.data(data.report)
    varied = design.variants[0].overrides
    shared = {k: v for k, v in config.flat().items() if k.startswith("data.") and k not in varied}
    with claimed(name, None) as store:
        digest = identity(design.name, without_implied(shared), metric)
        parent = named_run(store, name, "study", data.report.fingerprint, digest, shared, None)
        children, storage = Children(parent, design, configs), storage.child(parent.id)
        with working_on(parent, shared, data.report, shared | {"model": design.model, "study": design.name}):
            failures = _run(children, wanted, split, request, scope, storage, progress)
            if children.finished:
                rows, rivals, folder = publish(children, split, data.report, out)
            if failures:
                page = f" The others are in {folder}/{PAGE}." if children.finished else ""
                raise TrainingError(f"{len(failures)} of {len(wanted)} runs failed. {failures[0]}{page}")
    return StudyResult(parent.id, name, rows, rivals, f"{folder}/{PAGE}", time.monotonic() - started)


def _splits(source: Log) -> Split:
    """Variants with the same data settings share one split."""
    made: dict[DataConfig, Dataset[Any]] = {}

    def split(config: RunConfig) -> Dataset[Any]:
        if config.data not in made:
            made[config.data] = source.split(config)
        return made[config.data]

    return split


def _run(
    children: Children,
    wanted: Sequence[Child],
    split: Split,
    request: Request,
    scope: Scope,
    storage: Storage,
    progress: Progress,
) -> list[str]:
    """Run what has not finished. Returns why runs failed."""
    parent, metric, failures = children.parent, request.goal(), []
    if not (left := [child for child in wanted if child.name not in children.finished]):
        progress.say(f"Every run asked of {parent.name} has already finished.")
        return []
    with connect() as cluster:
        resources = cluster.provide(request.resources, progress, side_by_side=True)
        at_once = scope.parallel or cluster.workers_that_fit(resources) // resources.workers
        progress.say(
            f"{len(left)} of {len(wanted)} runs to do: {at_once} at a time, each on {resources}."
            + resume_hint(parent.name, None)
        )
        tags, goal = provenance() | {"gpan.resources": str(resources)}, metric.removeprefix("val/")
        parent.log(tags={"gpan.resources": resources})
        stream = run_children(left, split, metric, storage, cluster, resources, at_once)
        with closing(stream), closing(children):
            for child, news in stream:
                if news is None:
                    children.begin(child, split(child.config).report, tags)
                elif isinstance(news, History):
                    children.record(child, news)
                elif isinstance(news, Finished):
                    children.finish(child, news)
                    parent.store.if_whole(storage.child(child.folder).forget)
                    progress.say(f"{child.name}: test/{goal} {news.tested.get(goal, float('nan')):.4f}")
                else:
                    children.end(child.name, "failed", news)
                    failures.append(f"{child.name}: {news}")
                    progress.say(f"{child.name} failed: {news}")
                done = sum(child.name in children.finished for child in wanted) + len(failures)
                progress.advance("Runs", done, len(wanted))
    return failures
