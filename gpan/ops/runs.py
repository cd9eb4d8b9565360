"""Runs by name: opening one anew or where it stopped, and keeping its model."""

import secrets
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from urllib.parse import urlparse
from urllib.request import url2pathname

import yaml

from gpan.catalog.models import model_kind
from gpan.core.config import RunConfig, Value
from gpan.core.dataset import Report
from gpan.core.errors import InputError, TrainingError
from gpan.core.redaction import redacted
from gpan.ops.places import check_lasting
from gpan.ops.provenance import provenance
from gpan.ops.pyfunc import save_mlflow_model
from gpan.ops.references import ARTIFACT, MODEL
from gpan.ops.request import Request, identity, only_one
from gpan.ops.tracking import PARENT, Run, Store
from gpan.recommender import Recommender, folder

IDENTITY = "gpan.identity"
FORMAT = "gpan.format"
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
    """A key that only says what format 1 did anyway is left out, so the runs of that time keep theirs."""
    implied = model_kind(config.name).since_format_1.items()
    return identity(dict(entry for entry in config.flat().items() if entry not in implied), *more)


def as_begun(store: Store, name: str, parent: Run | None, request: Request, *more: object) -> RunConfig:
    """The request's config. A run that was begun without some new default goes on without it."""
    config, asked = request.run_config(), request.settings()
    then = config.override(
        {k: v for k, v in model_kind(config.name).since_format_1.items() if k not in asked}
    )
    begun = [run.found.data.tags for run in _earlier(store, name, parent)]
    old = begun and FORMAT not in begun[-1] and begun[-1].get(IDENTITY) == config_identity(then, *more)
    return then if old else config


def _earlier(store: Store, name: str, parent: Run | None) -> list[Run]:
    return store.find(name=name, **({"parent": parent.id} if parent else {}))


def named_run(store: Store, name: str, role: str, fingerprint: str, settings: str, parent: Run | None) -> Run:
    """The run of this name, if it has the same data and `settings`; else a new one."""
    same = {"data.fingerprint": fingerprint, IDENTITY: settings}
    earlier = _earlier(store, name, parent)
    if not earlier:
        tags = same | provenance() | {FORMAT: str(folder.FORMAT)}
        return store.start(name, role, tags | ({PARENT: parent.id} if parent else {}))
    for key, what in zip(same, ("other data", "other settings or another search space"), strict=True):
        if earlier[-1].found.data.tags.get(key) != same[key]:
            raise InputError(f"The name {name!r} belongs to a run with {what}. Choose another --name.")
    return earlier[-1]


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
