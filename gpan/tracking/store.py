"""MLflow runs, written in order by one background thread, so that training never waits for the store."""

import html
import json
import os
import queue
import re
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

from filelock import FileLock
from mlflow import entities
from mlflow.artifacts import download_artifacts

from gpan.core.dataset import DataReport
from gpan.core.errors import InputError, TrainingError, redacted
from gpan.core.files import home, require_persistent
from gpan.tracking.connection import (
    INTERACTIVE_RETRY_SECONDS,
    OUTAGE_SECONDS,
    mlflow_settings,
    open_client,
    retrying,
    tracking_uri,
)
from gpan.training.checkpoint import Epoch

T = TypeVar("T")

TOKEN = "gpan.token"
"""The tag that holds a run's idempotency key, so that a retried creation makes no second run."""
ROLE, OUTCOME, ERROR, PARENT = "gpan.role", "gpan.outcome", "gpan.error", "mlflow.parentRunId"
DESCRIPTION = "mlflow.note.content"

STATUS = {"finished": "FINISHED", "pruned": "FINISHED", "interrupted": "KILLED", "failed": "FAILED"}

CLOSE_SECONDS = 20


class TrackingStore:
    """An MLflow experiment (MLFLOW_EXPERIMENT_NAME, else `gpan`) and the thread that makes its calls."""

    def __init__(self) -> None:
        with ExitStack() as stack:
            stack.enter_context(mlflow_settings())
            self.client = open_client()
            name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or "gpan"
            self.experiment_id = retrying(
                partial(self._get_or_create_experiment, name), INTERACTIVE_RETRY_SECONDS
            )
            self._settings = stack.pop_all()
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._failure: Exception | None = None
        threading.Thread(target=self._process_calls, daemon=True).start()

    def submit(self, call: Callable[[], T]) -> Future[T]:
        """Queue an MLflow call. Calls run in order, and transient errors are retried."""
        future: Future[T] = Future()
        self._calls.put((call, future))
        return future

    def call(self, function: Callable[..., T], *arguments: Any, **keywords: Any) -> T:
        """`submit`, and wait for the result."""
        return self.submit(partial(function, *arguments, **keywords)).result()

    @property
    def healthy(self) -> bool:
        """Whether every call so far has succeeded."""
        return self._failure is None

    def submit_if_healthy(self, call: Callable[[], object]) -> None:
        """Queue a call that is skipped if any earlier call has failed."""
        self.submit(lambda: self.healthy and call())

    def flush(self, seconds: float | None = None) -> None:
        """Wait until everything so far is written. Raises if anything could not be."""
        self.submit(lambda: None).result(seconds)
        if self._failure:
            raise self._failure

    def close(self) -> None:
        self._calls.put(None)
        self._settings.close()

    def start(self, name: str, role: str, tags: Mapping[str, str]) -> "Run":
        """Create a run, without waiting for the store."""
        tags, sent = {ROLE: role, TOKEN: uuid.uuid4().hex, **tags}, False
        now = int(time.time() * 1000)

        def create() -> entities.Run:
            nonlocal sent
            is_retry, sent = sent, True  # a server may have died after creating it, and before replying
            query = f"tags.`{TOKEN}` = '{tags[TOKEN]}'"
            if is_retry and (existing := self.client.search_runs([self.experiment_id], query)):
                return existing[0]
            return self.client.create_run(self.experiment_id, now, tags=tags, run_name=name)

        return Run(self, self.submit(create), name)

    def find(self, **filters: str) -> list["Run"]:
        """The runs with this `name`, `parent`, `role` or `status`, oldest first."""
        tags = {"name": "mlflow.runName", "parent": PARENT, "role": ROLE}
        keys = {key: f"tags.`{tag}`" for key, tag in tags.items()} | {"status": "attributes.status"}
        assert not any(re.search("['\"\\\\]", value) for value in filters.values())
        query = " and ".join(f"{keys[key]} = '{value}'" for key, value in filters.items())
        found = self.call(self.client.search_runs, [self.experiment_id], query, max_results=50_000)
        found.sort(key=lambda run: run.info.start_time)
        return [Run(self, _completed_future(run), run.info.run_name, resumed=True) for run in found]

    def _get_or_create_experiment(self, name: str) -> str:
        has_server = tracking_uri().startswith(("http", "databricks"))
        with FileLock(home() / "mlflow.lock"):
            found = self.client.get_experiment_by_name(name)
            if found and found.lifecycle_stage != "active":
                raise InputError(
                    f"The MLflow experiment {name!r} was deleted. Restore it (mlflow experiments restore -x "
                    f"{found.experiment_id}) or set MLFLOW_EXPERIMENT_NAME."
                )
            if found:
                return str(found.experiment_id)
            # Left to itself, a store without a server would put artifacts under the working directory.
            artifacts = None if has_server else require_persistent(home() / "artifacts", "GPAN_HOME").as_uri()
            tags = {"mlflow.experimentKind": "custom_model_development"}
            return self.client.create_experiment(name, artifacts, tags)

    def _process_calls(self) -> None:
        retry_seconds = OUTAGE_SECONDS
        while entry := self._calls.get():
            call, future = entry
            try:
                future.set_result(retrying(call, retry_seconds))
            except Exception as error:
                retry_seconds = 0
                cause = redacted(str(error).partition("\n[SQL")[0])
                self._failure = self._failure or TrainingError(f"MLflow failed: {cause}")
                future.set_exception(self._failure)


class Run:
    """One MLflow run. Its writes are queued on the store's background thread."""

    def __init__(
        self, store: TrackingStore, created: Future[entities.Run], name: str, *, resumed: bool = False
    ) -> None:
        self.store, self.name, self._created, self.resumed = store, name, created, resumed
        self._epochs = int(self.snapshot.data.metrics.get("epoch", 0)) if resumed else 0

    @property
    def snapshot(self) -> entities.Run:
        """MLflow's record of the run when it was created or looked up. It is not refreshed."""
        return self._created.result()

    @property
    def id(self) -> str:
        return str(self.snapshot.info.run_id)

    @property
    def outcome(self) -> str | None:
        """How the run had ended when it was looked up, or None if it was running."""
        return None if self.snapshot.info.status == "RUNNING" else self.snapshot.data.tags.get(OUTCOME)

    def log(
        self,
        metrics: Mapping[str, float] | None = None,
        *,
        params: Mapping[str, object] | None = None,
        tags: Mapping[str, object] | None = None,
        step: int = 0,
    ) -> None:
        now = int(time.time() * 1000)
        batch = (
            [entities.Metric(key, value, now, step) for key, value in (metrics or {}).items()],
            [entities.Param(key, str(value)) for key, value in (params or {}).items()],
            [entities.RunTag(key, str(value)) for key, value in (tags or {}).items()],
        )
        self.store.submit(lambda: self.store.client.log_batch(self.id, *batch))

    def describe(self, text: str, links: Mapping[str, str] | None = None) -> None:
        """Set the description that MLflow shows on the run's page. It is Markdown, so `text` is escaped."""
        plain = as_markdown(redacted(text))
        paragraphs = [plain, *(f"[{label}]({address})" for label, address in (links or {}).items())]
        self.log(tags={DESCRIPTION: "\n\n".join(paragraphs)})

    def log_epochs(self, epochs: tuple[Epoch, ...]) -> None:
        """Log the epochs that are not logged yet. `epochs` is the whole history."""
        for epoch in epochs[self._epochs :]:
            speed = {"epoch": epoch.number, "train/examples_per_second": epoch.examples / epoch.seconds}
            self.log(epoch.metrics | speed, step=epoch.number)
        self._epochs = max(self._epochs, len(epochs))

    def log_dataset(self, report: DataReport) -> None:
        source = redacted(report.source)
        profile = json.dumps({"num_rows": report.rows, "items": report.items, **report.examples})
        name = source.rstrip("/").rsplit("/", 1)[-1][:200]
        dataset = entities.Dataset(
            name, report.fingerprint, "local", json.dumps({"uri": source}), None, profile
        )
        dataset_input = entities.DatasetInput(dataset, [entities.InputTag("mlflow.data.context", "training")])
        self.store.submit(lambda: self.store.client.log_inputs(self.id, [dataset_input]))

    def log_text(self, name: str, text: str) -> None:
        self.store.submit(lambda: self.store.client.log_text(self.id, text, name))

    def log_folder(self, folder: Path, name: str | None = None) -> None:
        """Upload a folder as artifacts, and wait until it is stored."""
        self.store.call(self.store.client.log_artifacts, self.id, str(folder), name)

    def read_json(self, name: str) -> Any:
        return json.loads(self.store.call(lambda: read_artifact(self.snapshot.info.artifact_uri, name)))

    def reopen(self) -> None:
        self.store.submit(lambda: self.store.client.update_run(self.id, "RUNNING"))
        self.log(tags={OUTCOME: "running"})

    def end(self, outcome: str, error: str = "") -> None:
        """End the run. After a failed write it ends as interrupted, so that resuming stores its results."""
        client, now = self.store.client, int(time.time() * 1000)

        def write() -> None:
            ended = outcome if self.store.healthy or outcome == "failed" else "interrupted"
            if error:
                client.set_tag(self.id, ERROR, redacted(error)[:4000])
            client.set_tag(self.id, OUTCOME, ended)
            client.set_terminated(self.id, STATUS[ended], now)

        self.store.submit(write)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Mark the run as RUNNING for the block, then end it as finished, failed or interrupted."""
        try:
            self.reopen()
            yield
            self.store.flush()
        except BaseException as error:
            self.end(*(("failed", str(error)) if isinstance(error, Exception) else ("interrupted",)))
            with suppress(Exception):
                self.store.flush(CLOSE_SECONDS)
            raise
        self.end("finished")
        self.store.flush()


def read_artifact(folder_uri: str, name: str) -> str:
    with TemporaryDirectory() as scratch:
        path = download_artifacts(f"{folder_uri}/{name}", dst_path=scratch, tracking_uri=tracking_uri())
        return Path(path).read_text("utf-8")


def as_markdown(text: str) -> str:
    """Escape what Markdown would take for a link, emphasis or HTML."""
    return re.sub(r"[\\\[\]*]", r"\\\g<0>", html.escape(text, quote=False))


def _completed_future(value: T) -> Future[T]:
    future: Future[T] = Future()
    future.set_result(value)
    return future
