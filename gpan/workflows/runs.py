"""Named runs: locking a name, and creating its run or resuming it."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import replace

import yaml
from filelock import FileLock, Timeout

from gpan.catalog.models import configure, in_task
from gpan.catalog.names import MODELS
from gpan.core.config import RunConfig, Value
from gpan.core.dataset import DataReport
from gpan.core.errors import InputError, TrainingError, redacted
from gpan.core.files import home, require_persistent
from gpan.core.migrations import FORMAT, without_implied
from gpan.tracking.models import local_artifact
from gpan.tracking.provenance import provenance
from gpan.tracking.registry import Registry
from gpan.tracking.store import PARENT, Run, TrackingStore
from gpan.workflows.request import Request, validate_name

IDENTITY = "gpan.identity"
FORMAT_TAG = "gpan.format"
"""The saved format of the gpan that began a run. Format 1 had no such tag."""
FIRST_WRITE_SECONDS = 60


@contextmanager
def run_lock(name: str, parent_run: Run | None) -> Iterator[TrackingStore]:
    """Open the tracking store and lock `name` against other processes. A child run uses its parent's lock."""
    if parent_run:
        yield parent_run.store
        return
    with closing(TrackingStore()) as store, name_lock(name):
        yield store


@contextmanager
def locked_registry(name: str) -> Iterator[Registry]:
    """The registered model `name`, which no other retraining, `forget` or `prune` may change meanwhile."""
    with run_lock(f"retrain-{validate_name(name)}", None) as store:
        yield Registry(store, name)


def resume_hint(name: str, parent_run: Run | None) -> str:
    return "" if parent_run else f" If it is cut short, resume with --name {name}."


def config_identity(config: RunConfig, *extra: object) -> str:
    """A digest of a config, and of anything `extra` that must match for a run to resume."""
    return identity(without_implied(config.flat()), *extra)


def format_of(run: Run) -> int:
    """The saved-format version of the gpan release that started `run`."""
    return int(run.snapshot.data.tags.get(FORMAT_TAG, 1))


def with_original_defaults(request: Request) -> Request:
    """`request` with the defaults of the release that began the run of its name, if there is such a run."""
    if request.name is None or request.base:
        return request
    name = request.run_name()
    with closing(TrackingStore()) as store:
        existing = runs_named(store, name, None)
    return replace(request, format=min(FORMAT, format_of(existing[-1]))) if existing else request


def runs_named(store: TrackingStore, name: str, parent: Run | None) -> list[Run]:
    """The runs of this name, oldest first; with a `parent`, only among its children."""
    return store.find(name=name, **({"parent": parent.id} if parent else {}))


def new_run(store: TrackingStore, name: str, role: str, tags: Mapping[str, str]) -> Run:
    """Create a run, tagged with its provenance and the saved-format version."""
    return store.start(name, role, {**tags, **provenance(), FORMAT_TAG: str(FORMAT)})


def resume_or_create_run(
    store: TrackingStore,
    name: str,
    role: str,
    fingerprint: str,
    digest: str,
    settings: Mapping[str, Value],
    parent: Run | None,
) -> Run:
    """The existing run of this name, or else a new one.

    Raises InputError if the existing one has another data `fingerprint` or another `digest` of its settings.
    """
    identity_tags = {"data.fingerprint": fingerprint, IDENTITY: digest}
    existing = runs_named(store, name, parent)
    if not existing:
        return new_run(store, name, role, identity_tags | ({PARENT: parent.id} if parent else {}))
    run, tags = existing[-1], existing[-1].snapshot.data.tags
    if tags.get(IDENTITY) != digest:
        changes = describe_changes(run, settings, format_of(run))
        mismatch = (
            f"other settings: {changes}" if changes else "other settings, or another search space or metric"
        )
    elif tags.get("data.fingerprint") != fingerprint:
        mismatch = "other data"
    else:
        return run
    raise InputError(f"The name {name!r} belongs to a run with {mismatch}. Choose another --name.")


def describe_changes(run: Run, settings: Mapping[str, Value], format: int) -> str:
    """Describe up to five `settings` that differ from those of `run`, which was started in `format`."""
    stored = run.snapshot.data.params
    if any(stored.get("model") in models for models in MODELS.values()):
        added = configure(in_task(stored["model"], stored.get("task")), format=format).flat()
        stored = {key: str(added[key]) for key in added.keys() - without_implied(added)} | stored
    changed = [key for key, value in settings.items() if stored.get(key, str(value)) != str(value)]
    return "; ".join(f"{key} was {stored[key] or 'empty'}, not {settings[key]}" for key in changed[:5])


@contextmanager
def active_run(
    run: Run, config: Mapping[str, Value], report: DataReport, params: Mapping[str, object]
) -> Iterator[None]:
    """Mark `run` as RUNNING for the block, and log its params, dataset and config.

    A top-level run waits for these writes, so that an unwritable artifact store fails before training.
    """
    with run.running():
        run.log(params=params)
        run.log_dataset(report)
        if folder := local_artifact(run, ""):
            require_persistent(folder, "The experiment's artifact folder")
        run.log_text("config.yaml", yaml.safe_dump(config, sort_keys=False))
        if PARENT not in run.snapshot.data.tags:
            try:
                run.store.flush(FIRST_WRITE_SECONDS)
            except (TrainingError, TimeoutError) as error:
                raise InputError(
                    f"Cannot store files in {redacted(run.snapshot.info.artifact_uri)}. {error}"
                ) from None
        yield


def name_lock(name: str) -> AbstractContextManager[object]:
    """Refuse to run under a name that a live process on this machine is using."""
    try:
        return FileLock(home() / "locks" / identity(name), blocking=False).acquire()
    except Timeout:
        raise InputError(
            f"Another process is running {name!r}. Wait for it, or choose another name."
        ) from None


def identity(*parts: object) -> str:
    """A digest of everything that must be the same for a name to resume."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]
