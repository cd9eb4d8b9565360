"""`gpan forget`: erases users from what is stored for a registered model, and keeps them out of its data."""

import html
import json
import re
import shutil
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import reduce
from pathlib import Path

from gpan.core.errors import InputError, TrainingError, describe_error, redacted
from gpan.core.files import atomic_write, home
from gpan.events.events import listed
from gpan.locations import Location
from gpan.recommender import Recommender
from gpan.recommender.erasure import history_prefixes, without_user
from gpan.recommender.mlflow_layout import SAVED
from gpan.stream import OTHERS, PASSWORD_VARIABLE, default_folder, streams_of
from gpan.tracking.artifacts import Artifacts, RunRecord, all_runs, overwrite_tag, vacuum
from gpan.tracking.connection import tracking_uri
from gpan.tracking.models import ARTIFACT, MODEL
from gpan.tracking.registry import REASON, Registry
from gpan.tracking.store import DESCRIPTION, ERROR, PARENT, as_markdown, read_artifact
from gpan.training.checkpoint import Checkpoint
from gpan.workflows.runs import locked_registry

REPORTS = ("report.html", "decision.json")
"""The artifacts that may quote an id, as in a note on the first row that was dropped."""


@dataclass
class Erasure:
    """What `forget` returns, and prints with --json. It never holds an id."""

    versions: list[int] = field(default_factory=list)
    """Those of the registered model that were rewritten."""
    models: int = 0
    """All stored models that were rewritten: those versions, other runs' models and servers' copies."""
    checkpoints: int = 0
    """The unfinished runs whose checkpoints were deleted."""
    events: int = 0
    """The live events and shown lists that were erased."""
    not_reached: list[str] = field(default_factory=list)
    """Where the users may still be."""


def forget(name: str, users: Sequence[str], stream: Location | None = None) -> Erasure:
    """Run `gpan forget`. If anything fails, the rest is still erased, and a TrainingError lists it."""
    if not users or not all(users):
        raise InputError("Give the id of the user to forget.")
    with locked_registry(name) as registry:
        registry.require_versions()
        registry.forget(users)  # first, so that no retraining learns them again if the rest is cut short
        eraser = _Eraser(registry, users)
        eraser.erase_events(stream)  # before servers load the models again, and count the stream anew
        eraser.erase()
    if eraser.failures:
        raise TrainingError("\n".join(["Not all was erased. Mend this, and run it again:", *eraser.failures]))
    if eraser.unknown:
        warnings.warn(
            f"No stored model of {name} had {len(eraser.unknown)} of the {len(users)} ids given. Check their "
            "spelling, unless they were forgotten before or the model is for sessions, and so stores no ids.",
            stacklevel=2,
        )
    return eraser.result


class _Eraser:
    """One pass over the store. Another registered model is left alone: its ids may be other people's."""

    def __init__(self, registry: Registry, users: Sequence[str]) -> None:
        self.store = registry.store
        self.registry = registry
        self.users = users
        self.unknown = set(users)
        self.result = Erasure()
        self.failures: list[str] = []

    def erase_events(self, given: Location | None) -> None:
        note = default_folder(self.registry.name) / OTHERS
        with self._noting_failure("--events"):
            for stream in streams_of(self.registry.name, given):
                with self._noting_failure(
                    f"A stream ({PASSWORD_VARIABLE} gives its password; {note} lists it)"
                ):
                    count, found = stream.erase(self.users)
                    self.result.events += count
                    self.unknown -= found

    def erase(self) -> None:
        versions = self.registry.versions()
        runs, other_names = self._runs()
        # A version outlives its run, so its own address counts too.
        uris = [str(own.source).rpartition("/")[0] for own in reversed(versions) if MODEL in own.tags]
        rewritten: set[str] = set()
        for uri in dict.fromkeys([*uris, *(run.info.artifact_uri for run in runs)]):
            with self._noting_failure(uri):
                rewritten.update(self._erase_artifacts(Artifacts(uri)))
        self.result.versions = [int(version.version) for version in versions if version.source in rewritten]
        self.result.models = len(rewritten)
        for copy in home().glob("serving/*"):
            with self._noting_failure(copy):
                self._erase_server_copy(copy)
        self.registry.mark_rewritten(versions)
        for run in runs:
            with self._noting_failure(f"Run {run.info.run_id}"):
                self._erase_run(run)
        with self._noting_failure(home() / "cache"), suppress(FileNotFoundError):
            shutil.rmtree(home() / "cache")
        with self._noting_failure(tracking_uri()):
            vacuum()
        self.result.not_reached = _out_of_reach(runs, other_names)

    def _runs(self) -> tuple[list[RunRecord], set[str]]:
        """The runs that are this model's or no registered model's; and the names that the others have."""
        names = self.registry.names_by_run()
        own = filter(None, map(self.registry.run_of, self.registry.versions()))
        runs = all_runs(self.store, {self.store.experiment_id, *(run.info.experiment_id for run in own)})
        by_id = {run.info.run_id: run for run in runs}

        def owners(run: RunRecord | None) -> set[str]:
            if run is None:
                return set()
            found = names.get(run.info.run_id, set()) | {run.data.params.get("registered_name", "")}
            return (found - {""}) | owners(by_id.get(run.data.tags.get(PARENT)))

        chosen = [run for run in runs if self.registry.name in owners(run) or not owners(run)]
        return chosen, {name for run in runs for name in owners(run)} - {self.registry.name}

    def _erase_artifacts(self, artifacts: Artifacts) -> Iterator[str]:
        """Yields the URI of each model that it has rewritten."""
        for name in artifacts.names():
            if name in REPORTS:
                text = read_artifact(artifacts.uri, name)
                if self._unquoted(text) != text:
                    artifacts.write(name, self._unquoted(text))
            elif name.partition("-")[0] == ARTIFACT:
                vocabularies = [path for path in artifacts.names(f"{name}/{SAVED}") if "/vocabulary-" in path]
                if any(self._has_users(read_artifact(artifacts.uri, path)) for path in vocabularies):
                    artifacts.replace_model(name, self._erased(artifacts.load(f"{name}/{SAVED}")))
                    yield f"{artifacts.uri}/{name}"

    def _erase_server_copy(self, folder: Path) -> None:
        if any(self._has_users(path.read_text()) for path in folder.glob("vocabulary-*.json")):
            saved = Recommender.load(folder)
            if saved.trained_on["registered"]["name"] == self.registry.name:
                self._erased(saved).save(folder)
                self.result.models += 1

    def _erase_run(self, run: RunRecord) -> None:
        """Its tags, its local copy of a report, and its checkpoints, which hold users by number alone."""
        for key in (REASON, ERROR, DESCRIPTION):
            text = run.data.tags.get(key, "")
            if self._unquoted(text) != text:
                overwrite_tag(self.store, run, key, self._unquoted(text))
        for page in home().glob(f"reports/{run.info.run_id}/*.html"):
            with atomic_write(page) as scratch:
                scratch.write_text(self._unquoted(page.read_text("utf-8")), "utf-8")
        checkpoints = home() / "checkpoints" / run.info.run_id
        if any(_may_hold_histories(file) for file in checkpoints.rglob("*.safetensors")):
            shutil.rmtree(checkpoints)
            self.result.checkpoints += 1

    def _has_users(self, vocabulary: str) -> bool:
        return not set(self.users).isdisjoint(json.loads(vocabulary).get("users", ()))

    def _erased(self, saved: Recommender) -> Recommender:
        self.unknown.difference_update(saved.vocabularies["users"].ids)
        return reduce(without_user, self.users, saved)

    def _unquoted(self, text: str) -> str:
        """Without the ids. A message quotes up to 60 characters of one, or of USER/SESSION."""
        for user in self.users:
            quoted = repr(user[:60])
            for start, end in zip(_spellings(quoted[:-1]), _spellings(quoted[-1]), strict=True):
                text = re.sub(f"{re.escape(start)}(/.{{0,60}}?)?{re.escape(end)}", "(forgotten)", text)
        return text

    @contextmanager
    def _noting_failure(self, place: object) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # each kind of store has its own errors, and a model may run a user's code
            self.failures.append(redacted(f"{place}: {describe_error(error)}"))


def _spellings(text: str) -> list[str]:
    """As it is, and as HTML, Markdown and JSON hold it."""
    return [text, html.escape(text, quote=False), as_markdown(text), json.dumps(text)[1:-1]]


def _may_hold_histories(checkpoint: Path) -> bool:
    try:
        return bool(history_prefixes(Checkpoint.load(checkpoint).weights))
    except InputError:  # half written
        return True


def _out_of_reach(runs: Sequence[RunRecord], other_names: set[str]) -> list[str]:
    datasets = [used.dataset for run in runs if run.inputs for used in run.inputs.dataset_inputs]
    sources = list(dict.fromkeys(json.loads(dataset.source).get("uri", "") for dataset in datasets))
    places = [
        f"The data itself{': ' * bool(sources)}{listed(sources, len(sources))}. "
        "Only this model's retrainings skip the user there.",
        "Models saved with --out or copied, servers started on a folder or a run, checkpoints under "
        "--storage, written answers, backups, and the GPAN_HOME of other machines.",
        "Streams of live events that its servers have not used on this machine. Give one with --events.",
    ]
    if not tracking_uri().startswith("sqlite"):
        places.append("The MLflow server's logs and backups, and earlier versions that a bucket keeps.")
    if other_names:
        places.append(
            f"Other registered models, for which to run this too: {', '.join(sorted(other_names))}."
        )
    if running := [run.info.run_name for run in runs if run.info.status == "RUNNING"]:
        places.append(
            f"What running runs will store: {listed(running, len(running))}. Repeat this after them."
        )
    return places
