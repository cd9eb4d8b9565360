"""Feeds a study's variants to Ray Tune, and keeps each as a child run in MLflow."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from gpan.catalog.models import configure, model_class
from gpan.core.config import RunConfig
from gpan.core.dataset import Dataset
from gpan.core.errors import InputError
from gpan.core.intervals import PerExampleMetric
from gpan.core.metrics import metric_label
from gpan.core.task import Evaluation
from gpan.distributed.checkpoint_store import CheckpointStore
from gpan.distributed.trial_actor import EpochReport, TrialSpec
from gpan.experiments.designs import Study, Variant
from gpan.experiments.summary import VariantResult
from gpan.tracking.children import ChildRuns
from gpan.tracking.store import Run
from gpan.training.checkpoint import History
from gpan.training.progress import Progress
from gpan.workflows.data_source import DataSource
from gpan.workflows.runs import IDENTITY, config_identity, describe_changes, format_of

RESULT = "result.json"
CHILD = "gpan.child"
"""The tag that holds the run's original name, since users may rename the run."""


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
    """The TrialSource of a study."""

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
        self._source, self.storage, self._progress = source, storage, progress
        self._requested = {run.checkpoint: run for run in requested}
        self.finished: dict[str, VariantResult] = {}
        self.failures: list[str] = []
        self.tags: dict[str, str] = {}
        """Tags for the runs that begin from now on."""
        for run in self.children.existing:
            self._restore(run, configs)
        self.waiting = [run for run in requested if run.name not in self.finished]
        self._data_configs = {run.config.data: run.config for run in self.waiting}

    def datasets(self) -> list[Dataset[Any]]:
        """One for each set of data settings among the waiting runs."""
        return [self._source.split(config) for config in self._data_configs.values()]

    def training_memory(self) -> int:
        """That of the largest waiting run."""
        return max(
            model_class(run.variant.model).training_memory(run.config, self._source.split(run.config))
            for run in self.waiting
        )

    def finished_tags(self) -> list[Mapping[str, str]]:
        """The tags of each finished run, as it began."""
        return [self.children[name].snapshot.data.tags for name in self.finished]

    def next_trial(self) -> TrialSpec | None:
        if not self.waiting:
            return None
        run = self.waiting.pop(0)
        config, tags = run.config, {IDENTITY: config_identity(run.config), CHILD: run.name}
        params = config.flat() | self.study.place(run.variant)
        self.children.begin(run.name, self.tags | tags, params, self._source.split(config).report)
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
        self.children.end(run.name, "finished", on_stored=self.storage.child(run.checkpoint).try_clear)
        objective = model_class(run.config.qualified_name).task.metric.removeprefix("val/")
        self._progress.message(f"{run.name}: test/{metric_label(objective)} {metrics[objective]:.4f}")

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
            self.finished[tags[CHILD]] = _stored_result(variant, config, run.read_json(RESULT))
        if same_config or run.outcome == "finished":
            self.children.attach(tags[CHILD], run)


def _stored_result(variant: Variant, config: RunConfig, saved: dict[str, Any]) -> VariantResult:
    outcomes = {metric: PerExampleMetric.of(stored) for metric, stored in saved["outcomes"].items()}
    return VariantResult(variant, config, History.of(saved["history"]), saved["tested"], outcomes)
