"""`gpan study`: a child run for each variant and seed, trained on Ray Tune, and then the report."""

import json
import shutil
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path

from gpan.catalog.data import Data, infer_task, task_for
from gpan.catalog.models import configure, model_class
from gpan.catalog.names import TASKS
from gpan.catalog.plugins import is_import_path
from gpan.core.config import RunConfig
from gpan.core.dataset import DataReport
from gpan.core.errors import InputError, TrainingError, unknown
from gpan.core.files import atomic_write, home
from gpan.core.intervals import PerExampleMetric
from gpan.core.metrics import Metrics, metric_label
from gpan.core.migrations import without_implied
from gpan.core.task import Evaluation
from gpan.distributed.checkpoint_store import CheckpointStore
from gpan.distributed.cluster import connect
from gpan.distributed.trials import EpochReport, TrialSpec, run_trials
from gpan.experiments.designs import STUDIES, Study, Variant, variant_configs
from gpan.experiments.page import PAGE, facts_of
from gpan.experiments.report import FILES, check_report_folder, write_report
from gpan.experiments.summary import Row, VariantResult, summarise
from gpan.experiments.tables import answer
from gpan.tracking.children import ChildRuns
from gpan.tracking.models import local_artifact
from gpan.tracking.provenance import provenance
from gpan.tracking.store import Run
from gpan.training.checkpoint import History
from gpan.training.progress import Progress
from gpan.training.trainer import steps_per_epoch
from gpan.workflows.baselines import evaluate_baseline, flatten_baseline_metrics
from gpan.workflows.outputs import Output
from gpan.workflows.request import DataSource, Request
from gpan.workflows.runs import (
    IDENTITY,
    active_run,
    config_identity,
    describe_changes,
    format_of,
    identity,
    resume_hint,
    resume_or_create_run,
    run_lock,
    with_original_defaults,
)

RESULT = "result.json"
CHILD = "gpan.child"
"""The tag that holds the run's original name, since users may rename the run."""
MAX_SEEDS = 100


@dataclass(frozen=True)
class VariantRun:
    """One variant with one seed."""

    variant: Variant
    config: RunConfig

    @property
    def name(self) -> str:
        return f"{self.variant.label}-seed{self.config.seed}"

    @property
    def checkpoint(self) -> str:
        """Its checkpoint's name, which differs under other settings."""
        return f"{self.name}-{config_identity(self.config)}"


class VariantRuns:
    """A study's child runs: those that have finished, and the TrialSource of the others."""

    def __init__(
        self,
        parent: Run,
        study: Study,
        configs: Mapping[str, RunConfig],
        requested: Sequence[VariantRun],
        source: DataSource,
        storage: CheckpointStore,
        progress: Progress,
    ) -> None:
        """`configs` are those asked for now. Finished runs of the same models must have had the same."""
        self.parent, self.study, self.children = parent, study, ChildRuns(parent, "variant")
        self._source, self._storage, self._progress = source, storage, progress
        self._requested = {run.checkpoint: run for run in requested}
        self.finished: dict[str, VariantResult] = {}
        self.failures: list[str] = []
        self._tags: dict[str, str] = {}
        for run in self.children.existing:
            self._restore(run, configs)
        self._waiting = [run for run in requested if run.name not in self.finished]
        self._data_configs = {run.config.data: run.config for run in self._waiting}

    def train(self, request: Request, parallel: int | None) -> None:
        """Run the variants that have not finished."""
        if not self._waiting:
            self._progress.message(f"Every run asked of {self.parent.name} has already finished.")
            return
        split = self._source.split
        memory = max(
            model_class(run.variant.model).training_memory(run.config, split(run.config))
            for run in self._waiting
        )
        with connect() as cluster, closing(self.children):
            resources = cluster.resolve_resources(request.resources, self._progress, concurrent_runs=True)
            at_a_time = parallel or cluster.runs_that_fit(resources, memory)
            self._progress.message(
                f"Runs to do: {len(self._waiting)}, {at_a_time} at a time, each on {resources}."
                + resume_hint(self.parent.name, None)
            )
            self._tags = provenance() | {"gpan.resources": str(resources)}
            self.parent.log(tags={"gpan.resources": resources})
            run_trials(
                self,
                list(map(split, self._data_configs.values())),
                max_concurrent=at_a_time,
                metric=request.objective(),
                checkpoints=self._storage,
                cluster=cluster,
                resources=resources,
            )

    def publish(self, report: DataReport, out: Output) -> tuple[list[Row], dict[str, Metrics]]:
        """Report on every finished run, to the parent and in `out`. Returns the rows and the baselines."""
        parent, design, order = self.parent, self.study, self.study.as_listed
        runs = sorted(self.finished.values(), key=lambda run: (order.index(run.variant), run.config.seed))
        rows = summarise(design, runs, report.fingerprint)
        baselines = self._missing_baselines(runs)
        parent.log(flatten_baseline_metrics(baselines))
        names = model_class(design.model).task.headline
        for row in rows:  # with the swept value as the step, so that MLflow draws a curve
            line, step = (row["model"], row[design.axis]) if design.axis else (row["variant"], 0)
            parent.log({f"{line}/test/{n}": row[f"test/{n}"] for n in names if f"test/{n}" in row}, step=step)
        parent.describe(f"{design.question}\n\n{answer(design, rows)}")
        tags = [self.children[name].snapshot.data.tags for name in self.finished]
        facts = facts_of(f"{parent.name} ({parent.id})", report, tags)
        with tempfile.TemporaryDirectory() as scratch, out.folder() as folder:
            write_report(Path(scratch), design, runs, rows, baselines, facts)
            parent.log_folder(Path(scratch))
            for name in FILES:  # the page first: it marks the folder as a report's
                with atomic_write(folder / name) as copy:
                    shutil.copyfile(Path(scratch, name), copy)
        return rows, baselines

    def next_trial(self) -> TrialSpec | None:
        if not self._waiting:
            return None
        run = self._waiting.pop(0)
        config, tags = run.config, {IDENTITY: config_identity(run.config), CHILD: run.name}
        params = config.flat() | self.study.place(run.variant)
        self.children.begin(run.name, self._tags | tags, params, self._source.split(config).report)
        self._show_progress()
        return TrialSpec(
            run.checkpoint,
            model_class(config.qualified_name),
            config,
            list(self._data_configs).index(config.data),
            is_tested=True,
            network_alone=self.study.network_alone,
        )

    def on_epoch(self, spec: TrialSpec, report: EpochReport) -> bool:
        run = self._requested[spec.name]
        self.children.record(run.name, report.history)
        if report.evaluation:
            self._finish(run, report.history, report.evaluation)
        self._show_progress()
        return True

    def on_failure(self, spec: TrialSpec, error: str) -> None:
        name = self._requested[spec.name].name
        self.children.end(name, "failed", error)
        self.failures.append(f"{name}: {error}")
        self._progress.message(f"{name} failed: {error}")
        self._show_progress()

    def _finish(self, run: VariantRun, history: History, evaluation: Evaluation) -> None:
        child, metrics = self.children[run.name], evaluation.metrics
        self.finished[run.name] = VariantResult(
            run.variant, run.config, history, metrics, evaluation.per_example
        )
        child.log({f"test/{k}": v for k, v in metrics.items()}, step=run.variant.level or 0)
        child.log({"best_epoch": history.best.number})
        outcomes = {metric: scores.as_dict() for metric, scores in evaluation.per_example.items()}
        saved = {"history": asdict(history), "tested": metrics, "outcomes": outcomes}
        child.log_text(RESULT, json.dumps(saved, separators=(",", ":")))
        self.children.end(run.name, "finished", on_stored=self._storage.child(run.checkpoint).try_clear)
        objective = model_class(run.config.qualified_name).task.metric.removeprefix("val/")
        self._progress.message(f"{run.name}: test/{metric_label(objective)} {metrics[objective]:.4f}")

    def _missing_baselines(self, runs: Sequence[VariantResult]) -> dict[str, Metrics]:
        """Evaluate the baselines that are not among the runs, so that every report shows them."""
        names = model_class(self.study.model).task.baselines
        variants = [variant for variant in self.study.as_listed if variant.model_name in names]
        ran = {run.variant.label for run in runs}
        return {
            variant.label: evaluate_baseline(
                variant.model_name, self._source.split(runs[0].config.override(variant.overrides))
            )
            for variant in variants or [Variant(name, name) for name in names]
            if variant.label not in ran
        }

    def _show_progress(self) -> None:
        done = sum(run.name in self.finished for run in self._requested.values()) + len(self.failures)
        self._progress.advance("Runs", done, len(self._requested))

    def _restore(self, run: Run, configs: Mapping[str, RunConfig]) -> None:
        """Take over a child run of an earlier attempt: load its result, or let it be resumed."""
        tags, params, parent = run.snapshot.data.tags, run.snapshot.data.params, self.parent
        label, _, seed = tags[CHILD].rpartition("-seed")
        variant = next((variant for variant in self.study.variants if variant.label == label), None)
        if not variant:  # a user's own model that is not asked for this time
            return
        same_config = label in configs and tags[IDENTITY] == config_identity(
            configs[label].override({"seed": seed})
        )
        if run.outcome == "finished":
            if label in configs and not same_config:
                changes = describe_changes(run, configs[label].flat() | {"seed": seed}, format_of(parent))
                raise InputError(
                    f"The name {parent.name!r} belongs to a study that ran {label} with other settings: "
                    f"{changes}. Choose another --name."
                )
            settings = {k: v for k, v in params.items() if k not in ("variant", self.study.axis)}
            config = configure(variant.model, settings, format=format_of(parent))
            saved = run.read_json(RESULT)
            history = History.of(saved["history"])
            outcomes = {metric: PerExampleMetric.of(stored) for metric, stored in saved["outcomes"].items()}
            self.finished[tags[CHILD]] = VariantResult(variant, config, history, saved["tested"], outcomes)
        if same_config or run.outcome == "finished":
            self.children.attach(tags[CHILD], run)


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
            runs.train(request, scope.parallel)
            folder = out or Output(local_artifact(parent, "") or home() / "reports" / parent.id)
            if runs.finished:
                rows, baseline_metrics = runs.publish(data.report, folder)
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
