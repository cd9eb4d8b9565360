"""The child runs of a search or a study: begun, recorded epoch by epoch, and ended."""

from collections.abc import Callable, Mapping

from gpan.core.dataset import DataReport
from gpan.tracking.store import PARENT, ROLE, Run
from gpan.training.checkpoint import History


class ChildRuns:
    """A parent's children of one `role`, each under a key that the caller chooses."""

    def __init__(self, parent: Run, role: str) -> None:
        self.parent, self.role = parent, role
        self._runs: dict[str, Run] = {}
        self._open: set[str] = set()
        children = [run for run in parent.store.find(parent=parent.id) if ROLE in run.snapshot.data.tags]
        for run in children:
            if run.outcome is None:  # its process died
                run.end("interrupted")
        self.existing = [run for run in children if run.snapshot.data.tags[ROLE] == role]
        """The children from earlier attempts, oldest first. A search or a study resumes from these."""

    def __getitem__(self, key: str) -> Run:
        return self._runs[key]

    def attach(self, key: str, run: Run) -> None:
        """Register an existing run under `key`, so that `begin` reopens it."""
        self._runs[key] = run

    def begin(
        self, key: str, tags: Mapping[str, str], params: Mapping[str, object], report: DataReport
    ) -> None:
        """Create or reopen the run under `key`, and log its params and dataset."""
        if run := self._runs.get(key):
            run.reopen()
        else:
            parent_tags = {PARENT: self.parent.id, "data.fingerprint": report.fingerprint}
            run = self._runs[key] = self.parent.store.start(key, self.role, {**tags, **parent_tags})
        self._open.add(key)
        run.log(params=params)
        run.log_dataset(report)

    def record(self, key: str, history: History) -> None:
        self._runs[key].log_epochs(history.epochs)

    def end(
        self, key: str, outcome: str, error: str = "", *, on_stored: Callable[[], object] | None = None
    ) -> None:
        """End a run. `on_stored` is called once its writes have succeeded, and may delete its checkpoint."""
        self._open.remove(key)
        self._runs[key].end(outcome, error)
        if on_stored:
            self.parent.store.submit_if_healthy(on_stored)

    def close(self) -> None:
        """End the open runs as interrupted. They resume when the parent does."""
        for key in list(self._open):
            self.end(key, "interrupted")
