"""Asks the model registry, again and again, which version an address stands for."""

import threading
from concurrent.futures import Future
from dataclasses import dataclass

from mlflow import MlflowClient

from gpan.core.errors import InputError
from gpan.tracking.models import REVISION, find_version
from gpan.tracking.settings import registry_uri
from gpan.tracking.store import open_client


@dataclass(frozen=True)
class RegisteredVersion:
    """A version of a registered model. Its time tells it from a deleted model's version of that number."""

    name: str
    number: int
    registered_at: float
    """In Unix seconds."""
    revision: str = ""
    """It changes when the version's files do, as after `gpan forget`."""

    @property
    def ref(self) -> str:
        return f"models:/{self.name}/{self.number}"


class VersionLookup:
    """Resolves one `models:/` address, through one client of the store."""

    def __init__(self, ref: str) -> None:
        self.ref = ref
        self._client: MlflowClient | None = None

    def resolve(self, seconds: float | None) -> RegisteredVersion:
        """The version that it names now. Raises InputError if the store fails, or takes over `seconds`.

        The call has a thread of its own, since MLflow's clients and database drivers may wait for minutes.
        """
        answer: Future[RegisteredVersion] = Future()
        threading.Thread(target=self._ask, args=(answer,), daemon=True).start()
        try:
            return answer.result(seconds)
        except InputError:
            raise
        except Exception as error:  # MLflow passes on the errors of whichever driver it uses
            cause = str(error).partition("\n[SQL")[0] if answer.done() else f"no answer in {seconds} seconds"
            raise InputError(f"Cannot look up {self.ref} in {registry_uri()} ({cause})") from None

    def _ask(self, answer: Future[RegisteredVersion]) -> None:
        try:
            self._client = self._client or open_client()
            found = find_version(self._client, self.ref)
            answer.set_result(
                RegisteredVersion(
                    found.name,
                    int(found.version),
                    found.creation_timestamp / 1000,
                    found.tags.get(REVISION, ""),
                )
            )
        except Exception as error:
            answer.set_exception(error)
