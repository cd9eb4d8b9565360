"""A study from start to end: a run for each variant and seed, then the tables, the figure and the report."""

import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass

from gpan.catalog.data import Data, infer_task, task_for
from gpan.catalog.models import model_class
from gpan.catalog.names import TASKS
from gpan.catalog.plugins import is_import_path
from gpan.core.errors import InputError, TrainingError, unknown
from gpan.core.metrics import Metrics
from gpan.core.migrations import without_implied
from gpan.distributed.checkpoint_store import CheckpointStore
from gpan.distributed.cluster import connect
from gpan.distributed.trials import run_trials
from gpan.experiments.answer import answer
from gpan.experiments.configs import variant_configs
from gpan.experiments.designs import STUDIES, Study, Variant
from gpan.experiments.page import PAGE
from gpan.experiments.report import FILES, check_report_folder
from gpan.experiments.summary import Row
from gpan.tracking.provenance import provenance
from gpan.training.progress import Progress
from gpan.training.trainer import steps_per_epoch
from gpan.workflows.data_source import DataSource
from gpan.workflows.outputs import Output
from gpan.workflows.request import Request
from gpan.workflows.runs import (
    active_run,
    identity,
    resume_hint,
    resume_or_create_run,
    run_lock,
    with_original_defaults,
)
from gpan.workflows.study.publish import publish
from gpan.workflows.study.variant_runs import VariantRun, VariantRuns

MAX_SEEDS = 100


@dataclass(frozen=True)
class StudyScope:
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
        """The study's variants that --only selects; by default all."""
        names = {variant.name.lower(): variant.name for variant in study.variants}
        names |= {
            variant.model.lower(): variant.name for variant in study.variants if is_import_path(variant.model)
        }
        requested = names if self.only is None else self.only
        selected = [name.strip().lower() for name in requested if name.strip()]
        if not selected:
            raise InputError(f"--only names no variant. Choose from {', '.join(names.values())}.")
        for name in selected:
            if name not in names:
                raise unknown(f"{study.name} variant", name, names.values())
        return [variant for variant in study.variants if variant.name in [names[name] for name in selected]]


@dataclass(frozen=True, repr=False)
class StudyResult:
    """What `study` returns, and prints with --json."""

    run_id: str
    name: str
    rows: list[Row]
    baselines: dict[str, Metrics]
    """The no-training models on the same split, unless they are among the rows."""
    report: str
    seconds: float
    answer: str
    """What the study found, in one sentence."""
    design: Study
    """The study that was run. --json leaves it out."""

    def __repr__(self) -> str:
        return f"<StudyResult {self.name}: {len(self.rows)} rows, in {self.report}>"


def select_study(
    name: str, task: str | None, data: Data, columns: str | None, models: Sequence[str] = ()
) -> Study:
    """The study of this name, joined by the user's own `models`.

    The data tells the task only where several tasks have such a study.
    """
    named = {study.task: study for study in STUDIES if study.name == name.lower()}
    if not named:
        raise unknown("study", name, dict.fromkeys(study.name for study in STUDIES))
    task = task or (model_class(models[0]).task.name if models else None)
    task = (
        infer_task(data, columns, task)
        if task or len(named) == len(TASKS)
        else task_for([*named], data, columns)
    )
    if task not in named:
        others = ", ".join(study.name for study in STUDIES if study.task == task)
        raise InputError(f"{name} is not a study of {task}. Those are: {others}.")
    return named[task].joined_by(models)


def study(design: Study, request: Request, scope: StudyScope, progress: Progress) -> StudyResult:
    """Run `gpan study`: train each variant and seed that has not finished, then publish the report."""
    started, request = time.monotonic(), with_original_defaults(request)
    variants, metric = scope.variants(design), request.objective()
    models = {variant.model for variant in variants}
    configs = variant_configs(
        design, models, request.preset, request.file_settings(), request.explicit_settings(), request.format
    )
    selected = [  # every variant's first seed, then their second: an interrupted study has a full table
        VariantRun(variant, configs[variant.label].override({"seed": configs[variant.label].seed + offset}))
        for offset in range(scope.seeds)
        for variant in variants
    ]
    name, storage = request.run_name(design.name), CheckpointStore.open(request.storage)
    out = Output.of(request.out, check_report_folder, FILES)
    config = selected[-1].config
    source = request.source(config)
    for child in selected:
        steps_per_epoch(len(source.split(child.config).train), child.config.train, request.resources.workers)
    data = source.split(config)
    if scope.only is None:
        selected = _without_refusals(selected, source, progress)
    if not data.test:
        raise InputError(f"{data.report.source} has no test part. Raise data.test, or give --test FILE.")
    progress.data(data.report)
    varied = design.variants[0].overrides
    shared = {k: v for k, v in config.flat().items() if k.startswith("data.") and k not in varied}
    with run_lock(name, None) as store:
        digest = identity(design.name, without_implied(shared), metric)
        parent = resume_or_create_run(store, name, "study", data.report.fingerprint, digest, shared, None)
        with active_run(parent, shared, data.report, shared | {"model": design.model, "study": design.name}):
            runs = VariantRuns(parent, design, configs, selected, source, storage.child(parent.id), progress)
            _run_variants(runs, request, scope, progress)
            if runs.finished:
                rows, baseline_metrics, folder = publish(runs, source, data.report, out)
            if failures := runs.failures:
                page = f" The others are in {folder}/{PAGE}." if runs.finished else ""
                raise TrainingError(f"{len(failures)} of {len(selected)} runs failed. {failures[0]}{page}")
    report, seconds = f"{folder}/{PAGE}", time.monotonic() - started
    return StudyResult(parent.id, name, rows, baseline_metrics, report, seconds, answer(design, rows), design)


def _without_refusals(runs: list[VariantRun], source: DataSource, progress: Progress) -> list[VariantRun]:
    """Without the runs of models that cannot hold this data, each of which gets a message."""
    kept, reasons = [], {}
    for run in runs:
        try:
            model_class(run.variant.model).check_sizes(source.split(run.config).sizes)
            kept.append(run)
        except InputError as error:
            reasons[run.variant.name] = error
    for name, reason in reasons.items():
        progress.message(f"Leaving out {name}: {reason}")
    return kept


def _run_variants(runs: VariantRuns, request: Request, scope: StudyScope, progress: Progress) -> None:
    """Run the variants that have not finished."""
    if not (remaining := len(runs.waiting)):
        progress.message(f"Every run asked of {runs.parent.name} has already finished.")
        return
    with connect() as cluster, closing(runs.children):
        resources = cluster.resolve_resources(request.resources, progress, concurrent_runs=True)
        max_concurrent = scope.parallel or cluster.runs_that_fit(resources, runs.training_memory())
        progress.message(
            f"Runs to do: {remaining}, {max_concurrent} at a time, each on {resources}."
            + resume_hint(runs.parent.name, None)
        )
        runs.tags = provenance() | {"gpan.resources": str(resources)}
        runs.parent.log(tags={"gpan.resources": resources})
        run_trials(
            runs,
            runs.datasets(),
            max_concurrent=max_concurrent,
            metric=request.objective(),
            checkpoints=runs.storage,
            cluster=cluster,
            resources=resources,
        )
