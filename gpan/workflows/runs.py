"""Runs by name: locking a name, and opening its run anew or where it stopped."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace

import yaml
from filelock import FileLock, Timeout

from gpan.catalog.models import configure
from gpan.catalog.names import MODELS
from gpan.core.config import RunConfig, Value
from gpan.core.dataset import DataReport
from gpan.core.errors import InputError, TrainingError
from gpan.core.files import home
from gpan.core.migrations import FORMAT, without_implied
from gpan.core.persistence import require_persistent
from gpan.core.redaction import redacted
from gpan.tracking.models import local_artifact
from gpan.tracking.provenance import provenance
from gpan.tracking.store import PARENT, Run, TrackingStore
from gpan.workflows.request import Request

IDENTITY = "gpan.identity"
FORMAT_TAG = "gpan.format"
"""The saved format of the gpan that began a run. Format 1 had no such tag."""
START_SECONDS = 60


@contextmanager
def run_lock(name: str, parent_run: Run | None) -> Iterator[TrackingStore]:
    """The store, with `name` kept from other processes. A child run is covered by its parent's claim."""
    if parent_run:
        yield parent_run.store
        return
    with closing(TrackingStore()) as store, name_lock(name):
        yield store


def resume_hint(name: str, parent_run: Run | None) -> str:
    return "" if parent_run else f" If it is cut short, resume with --name {name}."


def config_identity(config: RunConfig, *more: object) -> str:
    return identity(without_implied(config.flat()), *more)


def format_of(run: Run) -> int:
    return int(run.found.data.tags.get(FORMAT_TAG, 1))


def with_original_defaults(request: Request) -> Request:
    """`request` with the defaults of the release that began the run of its name, if there is such a run."""
    if request.name is None or request.base:
        return request
    name = request.run_name()
    with closing(TrackingStore()) as store:
        begun = _earlier(store, name, None)
    return replace(request, format=min(FORMAT, format_of(begun[-1]))) if begun else request


def _earlier(store: TrackingStore, name: str, parent: Run | None) -> list[Run]:
    return store.find(name=name, **({"parent": parent.id} if parent else {}))


def new_run(store: TrackingStore, name: str, role: str, tags: Mapping[str, str]) -> Run:
    return store.start(name, role, {**tags, **provenance(), FORMAT_TAG: str(FORMAT)})


def named_run(
    store: TrackingStore,
    name: str,
    role: str,
    fingerprint: str,
    digest: str,
    settings: Mapping[str, Value],
    parent: Run | None,
) -> Run:
    """The run of this name, if it has the same data and the same `digest` of its settings; else a new one."""
    same = {"data.fingerprint": fingerprint, IDENTITY: digest}
    earlier = _earlier(store, name, parent)
    if not earlier:
        return new_run(store, name, role, same | ({PARENT: parent.id} if parent else {}))
    run, tags = earlier[-1], earlier[-1].found.data.tags
    if tags.get(IDENTITY) != digest:
        which = differences(run, settings, format_of(run))
        what = f"other settings: {which}" if which else "other settings, or another search space or metric"
    elif tags.get("data.fingerprint") != fingerprint:
        what = "other data"
    else:
        return run
    raise InputError(f"The name {name!r} belongs to a run with {what}. Choose another --name.")


def differences(run: Run, settings: Mapping[str, Value], format: int) -> str:
    """The `settings` that `run`, begun in `format`, had other values for; in words."""
    stored = run.found.data.params
    if any(stored.get("model") in models for models in MODELS.values()):
        added = configure(stored["model"], format=format).flat()
        stored = {key: str(added[key]) for key in added.keys() - without_implied(added)} | stored
    changed = [key for key, value in settings.items() if stored.get(key, str(value)) != str(value)]
    return "; ".join(f"{key} was {stored[key] or 'empty'}, not {settings[key]}" for key in changed[:5])


@contextmanager
def active_run(
    run: Run, config: Mapping[str, Value], report: DataReport, params: Mapping[str, object]
) -> Iterator[None]:
    """`run` is RUNNING for the block. A store that takes no files is found out now, not after training."""
    with run.running():
        run.log(params=params)
        run.log_dataset(report)
        if place := local_artifact(run, ""):
            require_persistent(place, "The experiment's artifact folder")
        run.log_text("config.yaml", yaml.safe_dump(config, sort_keys=False))
        if PARENT not in run.found.data.tags:
            try:
                run.store.flush(START_SECONDS)
            except (TrainingError, TimeoutError) as error:
                raise InputError(
                    f"Cannot store files in {redacted(run.found.info.artifact_uri)}. {error}"
                ) from None
        yield


@contextmanager
def name_lock(name: str) -> Iterator[None]:
    """Refuse to run under a name that a live process on this machine is using."""
    lock = FileLock(home() / "locks" / identity(name), blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(
            f"Another process is running {name!r}. Wait for it, or choose another name."
        ) from None
    try:
        yield
    finally:
        lock.release()


def identity(*parts: object) -> str:
    """A digest of everything that must be the same for a name to resume."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]
