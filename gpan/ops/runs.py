"""Runs by name: opening one anew or where it stopped, and keeping its model."""

import secrets
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlparse
from urllib.request import url2pathname

import yaml

from gpan.catalog.models import MODELS, configure
from gpan.core.config import RunConfig, Value
from gpan.core.dataset import Report
from gpan.core.errors import InputError, TrainingError
from gpan.core.migrations import FORMAT, without_implied
from gpan.core.redaction import redacted
from gpan.ops.places import check_lasting
from gpan.ops.provenance import provenance
from gpan.ops.pyfunc import save_mlflow_model
from gpan.ops.references import ARTIFACT, MODEL
from gpan.ops.request import Request, identity, only_one
from gpan.ops.tracking import PARENT, Run, Store
from gpan.recommender import Recommender

IDENTITY = "gpan.identity"
FORMAT_TAG = "gpan.format"
"""The saved format of the gpan that began a run. Format 1 had no such tag."""
START_SECONDS = 60


@contextmanager
def claimed(name: str, within: Run | None) -> Iterator[Store]:
    """The store, with `name` kept from other processes. A child run is covered by its parent's claim."""
    if within:
        yield within.store
        return
    with closing(Store()) as store, only_one(name):
        yield store


def resume_hint(name: str, within: Run | None) -> str:
    return "" if within else f" If it is cut short, resume with --name {name}."


def config_identity(config: RunConfig, *more: object) -> str:
    return identity(without_implied(config.flat()), *more)


def format_of(run: Run) -> int:
    return int(run.found.data.tags.get(FORMAT_TAG, 1))


def as_begun(request: Request) -> Request:
    """`request` with the defaults of the release that began the run of its name, if there is such a run."""
    if request.name is None or request.base:
        return request
    name = request.run_name()
    with closing(Store()) as store:
        begun = _earlier(store, name, None)
    return replace(request, format=min(FORMAT, format_of(begun[-1]))) if begun else request


def _earlier(store: Store, name: str, parent: Run | None) -> list[Run]:
    return store.find(name=name, **({"parent": parent.id} if parent else {}))


def new_run(store: Store, name: str, role: str, tags: Mapping[str, str]) -> Run:
    return store.start(name, role, {**tags, **provenance(), FORMAT_TAG: str(FORMAT)})


def named_run(
    store: Store,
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
    if stored.get("model") in MODELS:
        added = configure(stored["model"], format=format).flat()
        stored = {key: str(added[key]) for key in added.keys() - without_implied(added)} | stored
    changed = [key for key, value in settings.items() if stored.get(key, str(value)) != str(value)]
    return "; ".join(f"{key} was {stored[key] or 'empty'}, not {settings[key]}" for key in changed[:5])


@contextmanager
def working_on(
    run: Run, config: Mapping[str, Value], report: Report, params: Mapping[str, object]
) -> Iterator[None]:
    """`run` is RUNNING for the block. A store that takes no files is found out now, not after training."""
    with run.running():
        run.log(params=params)
        run.log_dataset(report)
        if place := local_artifact(run, ""):
            check_lasting(place, "The experiment's artifact folder")
        run.log_text("config.yaml", yaml.safe_dump(config, sort_keys=False))
        if PARENT not in run.found.data.tags:
            try:
                run.store.flush(START_SECONDS)
            except (TrainingError, TimeoutError) as error:
                raise InputError(
                    f"Cannot store files in {redacted(run.found.info.artifact_uri)}. {error}"
                ) from None
        yield


def local_artifact(run: Run, name: str) -> Path | None:
    """An artifact's path, if the store keeps it on this machine's disk."""
    uri = urlparse(run.found.info.artifact_uri)
    return Path(url2pathname(uri.path), name) if uri.scheme in ("file", "") else None


def log_model(run: Run, recommender: Recommender) -> tuple[str, str]:
    """Returns the model's `runs:/` address, and the handiest REF for it.

    A stored model is never written over, since it may be a champion by now: whoever resumes a run
    cannot know that its first owner, on another machine, is dead.
    """
    name = f"{ARTIFACT}-{secrets.token_hex(4)}" if run.resumed else ARTIFACT
    with tempfile.TemporaryDirectory() as scratch:
        save_mlflow_model(recommender, saved := Path(scratch, ARTIFACT))
        run.log_folder(saved, name)
    address = f"runs:/{run.id}/{name}"
    run.log(tags={MODEL: address})
    return address, str(local_artifact(run, name) or address)
