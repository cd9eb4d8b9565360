"""One name in MLflow's model registry: its versions, and the `champion` alias."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import TypeVar

from mlflow.entities import Run
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException

from gpan.core.errors import InputError
from gpan.tracking.models import MODEL
from gpan.tracking.store import TrackingStore

T = TypeVar("T")
Version = ModelVersion

CHAMPION = "champion"
HOLD = "gpan.hold"
"""The registered model's tag while a rollback holds."""
PASSED, REASON, DECIDED_BY = "gpan.passed", "gpan.reason", "gpan.decision_run"
INPUT, CHOICES = "gpan.input", "gpan.choices"
REPLACES = "gpan.replaces"
"""The champion that a version replaced; with commas, one for each time that it was promoted, latest first."""


class Registry:
    def __init__(self, store: TrackingStore, name: str) -> None:
        self.store, self.name, self._client = store, name, store.client

    def versions(self) -> list[ModelVersion]:
        """Oldest first."""
        search = partial(self._client.search_model_versions, f"name = '{self.name}'")
        return sorted(self._ask(search) or (), key=lambda version: int(version.version))

    def champion(self) -> ModelVersion | None:
        model = self._ask(partial(self._client.get_registered_model, self.name))
        number = model.aliases.get(CHAMPION) if model else None
        return self._ask(partial(self._client.get_model_version, self.name, str(number))) if number else None

    def register(self, address: str, tags: Mapping[str, object]) -> ModelVersion:
        """The version of the model at a `runs:/` address. Asking twice, as a resumed run does, makes one."""
        _, run_id, path = address.split("/", 2)

        def create() -> ModelVersion:
            for found in self._client.search_model_versions(f"name = '{self.name}' and run_id = '{run_id}'"):
                if found.tags.get(MODEL) == address:
                    return found
            source = f"{self._client.get_run(run_id).info.artifact_uri}/{path}"
            texts = {key: str(value) for key, value in {**tags, MODEL: address}.items()}
            return self._client.create_model_version(self.name, source, run_id, texts)

        self._ask(partial(self._client.create_registered_model, self.name), "RESOURCE_ALREADY_EXISTS")
        return self.store.submit(create).result()

    def promote(self, version: ModelVersion, champion: ModelVersion | None, newest_at_start: int) -> bool:
        """Move the alias, unless another run has overlapped this one.

        MLflow has no compare-and-set, but it numbers versions in order. Of overlapping runs that pass,
        only the one with the lowest number promotes, and every later one can see that it exists.
        """
        between = range(newest_at_start + 1, int(version.version))
        if any(int(v.version) in between and v.tags.get(PASSED) == "True" for v in self.versions()):
            return False
        now = self.champion()
        if (now and now.version) != (champion and champion.version) or self.hold():
            return False
        self._set_alias(str(version.version))
        return True

    def promote_by_hand(self, version: ModelVersion) -> int | None:
        """Move the alias and lift any hold. Returns the number of the champion before."""
        champion = self.champion()
        if champion and champion.version != version.version:
            self._set_predecessors(version, [str(champion.version), *_predecessors(version)])
        self._set_alias(str(version.version))
        if self.hold():
            self._ask(partial(self._client.delete_registered_model_tag, self.name, HOLD))
        return int(champion.version) if champion else None

    def hold(self) -> str | None:
        """Why no challenger may be promoted for now, if none may."""
        model = self._ask(partial(self._client.get_registered_model, self.name))
        return model.tags.get(HOLD) if model else None

    def champion_and_predecessor(self) -> tuple[ModelVersion, int]:
        champion = self.champion()
        if not champion:
            raise InputError(f"No model named {self.name!r} has a champion. Check the name and the store.")
        if not (earlier := _predecessors(champion)):
            raise InputError(
                f"Version {champion.version} of {self.name} replaced no champion, so none returns."
            )
        if not self._ask(partial(self._client.get_model_version, self.name, earlier[0])):
            raise InputError(f"Version {earlier[0]} of {self.name}, the champion before, has been deleted.")
        return champion, int(earlier[0])

    def roll_back(self, champion: ModelVersion, earlier: int) -> None:
        """The hold comes first, so that a retraining that is under way cannot undo this."""
        why = f"version {champion.version} was rolled back, and promotions are on hold"
        self._ask(partial(self._client.set_registered_model_tag, self.name, HOLD, why))
        self._set_alias(str(earlier))
        if older := _predecessors(champion)[1:]:
            self._set_predecessors(champion, older)

    def run_of(self, version: ModelVersion) -> Run | None:
        """None if it has been purged."""
        return self._ask(partial(self._client.get_run, str(version.run_id)))

    def _set_predecessors(self, version: ModelVersion, numbers: list[str]) -> None:
        tag = REPLACES, ",".join(numbers[:100])
        self._ask(partial(self._client.set_model_version_tag, self.name, str(version.version), *tag))

    def _set_alias(self, number: str) -> None:
        self.store.submit(
            partial(self._client.set_registered_model_alias, self.name, CHAMPION, number)
        ).result()

    def _ask(self, call: Callable[[], T], expected: str = "RESOURCE_DOES_NOT_EXIST") -> T | None:
        def tolerant() -> T | None:
            try:
                return call()
            except MlflowException as error:
                if error.error_code != expected:
                    raise
                return None

        return self.store.submit(tolerant).result()


def _predecessors(version: ModelVersion) -> list[str]:
    return [number for number in version.tags.get(REPLACES, "").split(",") if number]
