"""Follows an alias in MLflow's model registry, and keeps the last model for a restart without MLflow."""

import hashlib
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cache

from gpan.catalog.plugins import digest_on_disk, running_digest
from gpan.core.errors import InputError, describe_error, redact_url
from gpan.core.files import home
from gpan.recommender import Recommender
from gpan.recommender.folder import MANIFEST
from gpan.serving.loading import load_recommender
from gpan.serving.server.served_model import ServedModel, warmed
from gpan.tracking.connection import open_client, registry_uri
from gpan.tracking.models import REVISION, find_version
from gpan.tracking.registry import Version

LOOKUP_SECONDS = 10
LONGEST_RETRY_SECONDS = 60
_OTHER_CODE = "was trained with other code of its class than this server runs"


@dataclass(frozen=True)
class RegisteredVersion:
    """A version of a registered model. Its time tells it from a deleted model's version of that number."""

    name: str
    number: int
    registered_at: float
    """In Unix seconds."""
    revision: str = ""
    """It changes when the version's files do, as after `gpan forget`."""


class RegistryFollower:
    """Keeps `model` at the version that a `models:/` address names, and a copy of it on this machine."""

    def __init__(self, ref: str) -> None:
        digest = hashlib.sha256(f"{redact_url(registry_uri())} {ref}".encode()).hexdigest()[:16]
        self._ref = ref
        self._client = cache(open_client)
        self._copy = home() / "serving" / digest
        self._loaded: RegisteredVersion | None = None
        self._failed: RegisteredVersion | None = None
        self._failures, self._retry_at = 0, 0.0
        self._errors: dict[str, str | None] = {"registry": None, "model": None, "copy": None}
        self._has_model = (self._copy / MANIFEST).is_file()
        model = self._changed_model(LOOKUP_SECONDS if self._has_model else None)
        if not (model or self._has_model):
            raise InputError(self._errors["registry"] or self._errors["model"] or "")
        self.model = model or self._load_copy()
        self._has_model = True

    @property
    def errors(self) -> dict[str, str | None]:
        """By kind, what is wrong now."""
        recommender = self.model.recommender
        is_other = recommender.trained_on.get("code") not in (None, running_digest(type(recommender.model)))
        other_code = f"Version {self.model.version} {_OTHER_CODE}. Retrain it, or restart with that code."
        return self._errors | {"model": self._errors["model"] or (other_code if is_other else None)}

    def refresh(self) -> bool:
        """Load the version that the address names now, and say whether `model` has changed.

        On any failure the model stays, and `errors` says why.
        """
        model = self._changed_model(LOOKUP_SECONDS)
        self.model = model or self.model
        return model is not None

    def _changed_model(self, seconds: float | None) -> ServedModel | None:
        try:
            wanted, self._errors["registry"] = self._look_up(seconds), None
        except InputError as error:
            self._errors["registry"] = str(error)
            return None
        if wanted != self._failed:
            self._failed, self._failures, self._retry_at, self._errors["model"] = None, 0, 0.0, None
        if wanted == self._loaded or time.monotonic() < self._retry_at:
            return None
        try:
            recommender = load_recommender(f"models:/{wanted.name}/{wanted.number}")
            self._check_code(recommender, wanted)
            warmed(recommender)
        except Exception as error:  # a model may be damaged in any way, and may run a user's code
            self._errors["model"] = f"Version {wanted.number} does not load: {describe_error(error)}"
            self._failed, self._failures = wanted, self._failures + 1
            self._retry_at = time.monotonic() + min(2**self._failures, LONGEST_RETRY_SECONDS)
            return None
        self._loaded, self._failed, self._errors["model"] = wanted, None, None
        self._save_copy(recommender, wanted)
        return ServedModel(recommender, wanted.number, wanted.registered_at)

    def _look_up(self, seconds: float | None) -> RegisteredVersion:
        """The version that the address names now. Raises InputError if the store fails, or takes too long.

        The call has a thread of its own, since MLflow's clients and database drivers may wait for minutes.
        """
        answer: Future[Version] = Future()

        def ask() -> None:
            try:
                answer.set_result(find_version(self._client(), self._ref))
            except Exception as error:
                answer.set_exception(error)

        threading.Thread(target=ask, daemon=True).start()
        try:
            found = answer.result(seconds)
        except InputError:
            raise
        except Exception as error:  # MLflow passes on the errors of whichever driver it uses
            cause = str(error).partition("\n[SQL")[0] if answer.done() else f"no answer in {seconds} seconds"
            raise InputError(f"Cannot look up {self._ref} in {registry_uri()} ({cause})") from None
        revision = found.tags.get(REVISION, "")
        return RegisteredVersion(found.name, int(found.version), found.creation_timestamp / 1000, revision)

    def _check_code(self, recommender: Recommender, version: RegisteredVersion) -> None:
        """Refuse new weights for a user's class whose code has changed: a process imports it only once.

        A rollback goes ahead, as does a start with nothing else to serve. `errors` then says what is wrong.
        """
        own = type(recommender.model)
        accepted = [running_digest(own)]
        if self._loaded:
            if version.registered_at < self._loaded.registered_at:
                return
            accepted.append(self.model.recommender.trained_on.get("code", accepted[0]))
        code = recommender.trained_on.get("code") or digest_on_disk(own)  # up to format 3, none was recorded
        if self._has_model and code not in accepted:
            raise InputError(f"It {_OTHER_CODE}. Install that code, and restart the server.")

    def _save_copy(self, recommender: Recommender, version: RegisteredVersion) -> None:
        """Save the model with its version in one manifest, so that a crash cannot part the two."""
        trained_on = {**recommender.trained_on, "registered": asdict(version)}
        try:
            self._copy.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            copy = Recommender(
                recommender.model, recommender.vocabularies, trained_on, items=recommender.items
            )
            copy.save(self._copy)
            self._errors["copy"] = None
        except Exception as error:  # safetensors has an error of its own for a full disk
            self._errors["copy"] = f"Cannot keep a copy of the model for a restart: {describe_error(error)}"
            with suppress(OSError):  # an older copy may be a version that was rolled back
                (self._copy / MANIFEST).unlink()

    def _load_copy(self) -> ServedModel:
        try:
            recommender = warmed(Recommender.load(self._copy))
        except InputError as error:
            cause = self._errors["registry"] or self._errors["model"]
            raise InputError(f"{cause}\nThe copy of the last model does not load either: {error}") from None
        self._loaded = RegisteredVersion(**recommender.trained_on["registered"])
        if self._loaded == self._failed:
            self._failed, self._errors["model"] = None, None
        return ServedModel(recommender, self._loaded.number, self._loaded.registered_at)
