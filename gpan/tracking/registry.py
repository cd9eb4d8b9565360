"""One name in MLflow's model registry: its versions, and the `champion` alias."""

import secrets
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

from mlflow.entities import Run
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException
from mlflow.utils.uri import is_local_uri

from gpan.core.errors import InputError
from gpan.ingest.forgotten import Forgotten, salted_hash
from gpan.tracking.connection import all_pages, reaching, registry_uri, tracking_uri
from gpan.tracking.models import MODEL, REVISION
from gpan.tracking.store import TrackingStore

T = TypeVar("T")
Version = ModelVersion

CHAMPION = "champion"
HOLD = "gpan.hold"
"""The registered model's tag that blocks automatic promotion after a rollback."""
FORGOTTEN = "gpan.forgotten."
"""With a user's salted hash after it, a tag of the registered model. Its value is the salt."""
PASSED, REASON, DECIDED_BY = "gpan.passed", "gpan.reason", "gpan.decision_run"
INPUT, CHOICES = "gpan.input", "gpan.choices"
ROLLED_BACK = "gpan.rolled_back"
REPLACES = "gpan.replaces"
"""The champion that a version replaced; with commas, one for each time that it was promoted, latest first."""


class Registry:
    """The versions of one registered model, and the moves of its `champion` alias."""

    def __init__(self, store: TrackingStore, name: str) -> None:
        self.store, self.name, self._client = store, name, store.client
        if registry_uri().startswith("databricks"):
            raise InputError(
                "gpan cannot keep a champion in Databricks' model registry. Set MLFLOW_REGISTRY_URI to a "
                "database or an MLflow server; the runs can stay where they are."
            )
        if registry_uri() != tracking_uri():
            with reaching(registry_uri(), "MLFLOW_REGISTRY_URI"):
                self._client.search_registered_models(max_results=1)

    def versions(self) -> list[ModelVersion]:
        """All versions, oldest first."""
        found = self._request(self._client.search_model_versions, f"name = '{self.name}'")
        return sorted(found or (), key=lambda version: int(version.version))

    def require_versions(self) -> dict[int, ModelVersion]:
        """`versions` by number, for a name that must have some."""
        if not (versions := self.versions()):
            raise InputError(f"No model named {self.name!r} is registered. Check the name and the store.")
        return {int(version.version): version for version in versions}

    def aliases(self) -> dict[str, int]:
        model = self._request(self._client.get_registered_model, self.name)
        return {alias: int(number) for alias, number in model.aliases.items()} if model else {}

    def champion(self) -> ModelVersion | None:
        number = self.aliases().get(CHAMPION)
        return self._request(self._client.get_model_version, self.name, str(number)) if number else None

    def check_source(self) -> None:
        """Refuse a registry on another server for files on this disk: MLflow would, but after training."""
        if not registry_uri().startswith("http") or registry_uri() == tracking_uri():
            return
        artifact_uri = self.store.call(
            self._client.get_experiment, self.store.experiment_id
        ).artifact_location
        if is_local_uri(artifact_uri):
            raise InputError(
                f"The registry at {registry_uri()} (MLFLOW_REGISTRY_URI) takes no model from {artifact_uri}, "
                "a folder on this machine. Set MLFLOW_TRACKING_URI to that server too."
            )

    def register(self, address: str, tags: Mapping[str, object]) -> ModelVersion:
        """Register the model at a `runs:/` address. Idempotent, since a resumed run calls it again."""
        _, run_id, path = address.split("/", 2)

        def create() -> ModelVersion:
            query = f"name = '{self.name}' and run_id = '{run_id}'"
            for existing in self._client.search_model_versions(query):
                if existing.tags.get(MODEL) == address:
                    return existing
            source = f"{self._client.get_run(run_id).info.artifact_uri}/{path}"
            texts = {key: str(value) for key, value in {**tags, MODEL: address}.items()}
            return self._client.create_model_version(self.name, source, run_id, texts)

        self._request(self._client.create_registered_model, self.name, ignored="RESOURCE_ALREADY_EXISTS")
        return self.store.call(create)

    def promote(self, version: ModelVersion, champion: ModelVersion | None, newest_at_start: int) -> bool:
        """Move the alias, unless another run has overlapped this one.

        MLflow has no compare-and-set, but it numbers versions in order. Of overlapping runs that pass,
        only the one with the lowest number promotes, and every later one can see that it exists.
        """
        between = range(newest_at_start + 1, int(version.version))
        if any(int(v.version) in between and has_passed(v) for v in self.versions()):
            return False
        current = self.champion()
        if (current and current.version) != (champion and champion.version) or self.hold():
            return False
        self._set_alias(str(version.version))
        return True

    def promote_by_hand(self, version: ModelVersion) -> int | None:
        """Move the alias and lift any hold. Returns the number of the champion before."""
        champion = self.champion()
        if champion and champion.version != version.version:
            self._tag(version, REPLACES, ",".join([str(champion.version), *_predecessors(version)][:100]))
        self._set_alias(str(version.version))
        if self.hold():
            self._request(self._client.delete_registered_model_tag, self.name, HOLD)
        return int(champion.version) if champion else None

    def hold(self) -> str | None:
        """The reason that promotions are on hold, or None if they are not."""
        return self._model_tags().get(HOLD)

    def champion_and_predecessor(self) -> tuple[ModelVersion, int]:
        """The champion, and the number of the version that a rollback would restore."""
        champion = self.champion()
        if not champion:
            raise InputError(f"No model named {self.name!r} has a champion. Check the name and the store.")
        if not (earlier := _predecessors(champion)):
            raise InputError(
                f"Version {champion.version} of {self.name} replaced no champion: nothing to roll back to."
            )
        if not self._request(self._client.get_model_version, self.name, earlier[0]):
            raise InputError(f"Version {earlier[0]} of {self.name}, the champion before, has been deleted.")
        return champion, int(earlier[0])

    def roll_back(self, champion: ModelVersion, earlier: int) -> None:
        """Put promotions on hold, then move the alias, so that a running retraining cannot undo it."""
        reason = f"version {champion.version} was rolled back, and promotions are on hold"
        self._request(self._client.set_registered_model_tag, self.name, HOLD, reason)
        self._set_alias(str(earlier))
        self._tag(champion, ROLLED_BACK, "True")
        if older := _predecessors(champion)[1:]:
            self._tag(champion, REPLACES, ",".join(older))

    def was_rolled_back(self, version: ModelVersion) -> bool:
        """Before format 4, only the hold recorded that."""
        return ROLLED_BACK in version.tags or (self.hold() or "").startswith(f"version {version.version} ")

    def rollback_order(self, count: int) -> list[int]:
        """The versions that `count` rollbacks in a row would restore."""
        remaining = {int(version.version): _predecessors(version) for version in self.versions()}
        order = [self.aliases().get(CHAMPION, 0)]
        while len(order) <= min(count, len(remaining)):
            earlier = remaining.get(order[-1])
            if not earlier or int(earlier[0]) not in remaining:
                break
            remaining[order[-1]] = earlier[1:] or earlier
            order.append(int(earlier[0]))
        return order[1:]

    def delete(self, version: ModelVersion) -> None:
        self._request(self._client.delete_model_version, self.name, str(version.version))

    def forgotten(self) -> Forgotten:
        """The users whom retrainings skip. The registry keeps them, since GPAN_HOME may go with a pod."""
        tags = {key: salt for key, salt in self._model_tags().items() if key.startswith(FORGOTTEN)}
        hashes = sorted(key.removeprefix(FORGOTTEN) for key in tags)
        return Forgotten(tuple(hashes), tuple(sorted(set(tags.values()))))

    def forget(self, users: Iterable[str]) -> None:
        salt = next(iter(self.forgotten().salts), secrets.token_hex(16))
        for user in users:
            key = FORGOTTEN + salted_hash(salt, user)
            self._request(self._client.set_registered_model_tag, self.name, key, salt)

    def mark_rewritten(self, versions: Iterable[ModelVersion]) -> None:
        """Make the servers of these versions load them again."""
        for version in versions:
            self._tag(version, REVISION, secrets.token_hex(4))

    def names_by_run(self) -> dict[str, set[str]]:
        """For each run, all the names in the registry that have a version from it."""
        names: dict[str, set[str]] = {}
        for version in self.store.call(all_pages, self._client.search_model_versions):
            names.setdefault(str(version.run_id), set()).add(version.name)
        return names

    def run_of(self, version: ModelVersion) -> Run | None:
        """The run that trained `version`, or None if it has been purged."""
        return self._request(self._client.get_run, str(version.run_id))

    def _model_tags(self) -> Mapping[str, str]:
        model = self._request(self._client.get_registered_model, self.name)
        return model.tags if model else {}

    def _tag(self, version: ModelVersion, key: str, value: str) -> None:
        self._request(self._client.set_model_version_tag, self.name, str(version.version), key, value)

    def _set_alias(self, number: str) -> None:
        self.store.call(self._client.set_registered_model_alias, self.name, CHAMPION, number)

    def _request(
        self, call: Callable[..., T], *given: str, ignored: str = "RESOURCE_DOES_NOT_EXIST"
    ) -> T | None:
        """Run `call` on the store's thread and wait. An MLflow error with the code `ignored` gives None."""

        def call_or_none() -> T | None:
            try:
                return call(*given)
            except MlflowException as error:
                if error.error_code != ignored:
                    raise
                return None

        return self.store.call(call_or_none)


def has_passed(version: ModelVersion) -> bool:
    return bool(version.tags.get(PASSED) == "True")


def _predecessors(version: ModelVersion) -> list[str]:
    return [number for number in version.tags.get(REPLACES, "").split(",") if number]
