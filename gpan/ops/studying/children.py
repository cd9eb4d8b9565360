"""A study's runs as MLflow child runs. MLflow is also what a study resumes from."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from gpan.catalog.models import configure
from gpan.core.checkpoint import History
from gpan.core.config import RunConfig
from gpan.core.dataset import Report
from gpan.core.errors import InputError
from gpan.core.intervals import Outcomes
from gpan.ops.runs import IDENTITY, config_identity, differences, format_of
from gpan.ops.tracking import PARENT, Run
from gpan.studies.designs import Study, Variant
from gpan.studies.summary import Finished

RESULT = "result.json"
CHILD = "gpan.child"
"""The run's name as it was made: users may rename it."""


@dataclass(frozen=True)
class Child:
    variant: Variant
    config: RunConfig

    @property
    def name(self) -> str:
        return f"{self.variant.label}-seed{self.config.seed}"

    @property
    def folder(self) -> str:
        """For its checkpoint, which is of no use under other settings."""
        return f"{self.name}-{config_identity(self.config)}"


class Children:
    def __init__(self, parent: Run, study: Study, configs: Mapping[str, RunConfig]) -> None:
        """`configs` are those asked for now. Finished runs of the same models must have had the same."""
        self.parent, self.study = parent, study
        self.finished: dict[str, Finished] = {}
        self._runs: dict[str, Run] = {}
        self._open: set[str] = set()
        variants = {variant.label: variant for variant in study.variants}
        for run in parent.store.find(parent=parent.id):
            tags, params = run.found.data.tags, run.found.data.params
            label, _, seed = tags[CHILD].rpartition("-seed")
            same = label in configs and tags[IDENTITY] == config_identity(
                configs[label].override({"seed": seed})
            )
            if run.outcome == "finished":
                if label in configs and not same:
                    which = differences(run, configs[label].flat() | {"seed": seed}, format_of(parent))
                    raise InputError(
                        f"The name {parent.name!r} belongs to a study that ran {label} with other settings: "
                        f"{which}. Choose another --name."
                    )
                own = {k: v for k, v in params.items() if k not in ("variant", study.axis)}
                ran = configure(params["model"], own, format=format_of(parent))
                self.finished[tags[CHILD]] = _restored(Child(variants[label], ran), run.read_json(RESULT))
            elif run.outcome is None:
                run.end("interrupted")
            if same or run.outcome == "finished":
                self._runs[tags[CHILD]] = run

    def tags(self) -> list[Mapping[str, str]]:
        """Those of each finished run, as it began."""
        return [self._runs[name].found.data.tags for name in self.finished]

    def begin(self, child: Child, report: Report, tags: dict[str, str]) -> None:
        if run := self._runs.get(child.name):
            run.reopen()
        else:
            own = {PARENT: self.parent.id, "data.fingerprint": report.fingerprint}
            own |= {IDENTITY: config_identity(child.config), CHILD: child.name}
            run = self._runs[child.name] = self.parent.store.start(child.name, "variant", tags | own)
        self._open.add(child.name)
        run.log(params=child.config.flat() | self.study.place(child.variant))
        run.log_dataset(report)

    def record(self, child: Child, history: History) -> None:
        self._runs[child.name].log_epochs(history.epochs)

    def finish(self, child: Child, result: Finished) -> None:
        run, self.finished[child.name] = self._runs[child.name], result
        run.log({f"test/{k}": v for k, v in result.tested.items()}, step=child.variant.level or 0)
        run.log({"best_epoch": result.history.best.number})
        saved = {
            "history": asdict(result.history),
            "tested": result.tested,
            "outcomes": {metric: asdict(own) for metric, own in result.outcomes.items()},
        }
        run.log_text(RESULT, json.dumps(saved, default=np.ndarray.tolist, separators=(",", ":")))
        self.end(child.name, "finished")

    def end(self, name: str, outcome: str, error: str = "") -> None:
        self._open.remove(name)
        self._runs[name].end(outcome, error)

    def close(self) -> None:
        """End the runs that are under way. They go on when the study does."""
        for name in list(self._open):
            self.end(name, "interrupted")


def _restored(child: Child, saved: dict[str, Any]) -> Finished:
    outcomes = {}
    for metric, fields in saved["outcomes"].items():
        arrays: dict[str, Any] = {k: np.array(v) for k, v in fields.items() if isinstance(v, list)}
        outcomes[metric] = Outcomes(**fields | arrays)
    return Finished(child.variant, child.config, History.of(saved["history"]), saved["tested"], outcomes)
