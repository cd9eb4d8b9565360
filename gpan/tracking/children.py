"""The child runs of a search or a study: begun, recorded epoch by epoch, and ended."""

from collections.abc import Callable, Mapping

from gpan.core.checkpoint import History
from gpan.core.dataset import DataReport
from gpan.tracking.store import PARENT, ROLE, Run


class ChildRuns:
    """A parent's children of one `role`, each under a key that the caller chooses."""

    def __init__(self, parent: Run, role: str) -> None:
        self.parent, self.role = parent, role
        self._runs: dict[str, Run] = {}
        self._open: set[str] = set()
        children = parent.store.find(parent=parent.id)
        for run in children:
            if run.outcome is None:  # its process died
                run.end("interrupted")
        self.found = [run for run in children if run.found.data.tags[ROLE] == role]
        """Those from before, oldest first. MLflow is all that a search or a study resumes from."""

    def __getitem__(self, key: str) -> Run:
        return self._runs[key]

    def adopt(self, key: str, run: Run) -> None:
        """Let `key` stand for a run that was found, so that `begin` reopens it."""
        self._runs[key] = run

    def begin(
        self, key: str, tags: Mapping[str, str], params: Mapping[str, object], report: DataReport
    ) -> None:
        if run := self._runs.get(key):
            run.reopen()
        else:
            own = {PARENT: self.parent.id, "data.fingerprint": report.fingerprint}
            run = self._runs[key] = self.parent.store.start(key, self.role, {**tags, **own})
        self._open.add(key)
        run.log(params=params)
        run.log_dataset(report)

    def record(self, key: str, history: History) -> None:
        self._runs[key].log_epochs(history.epochs)

    def end(
        self, key: str, outcome: str, error: str = "", *, then: Callable[[], object] | None = None
    ) -> None:
        """`then` is called once the store has all of the run, and so may delete its checkpoint."""
        self._open.remove(key)
        self._runs[key].end(outcome, error)
        if then:
            self.parent.store.submit_if_healthy(then)

    def close(self) -> None:
        """End the runs that are under way as interrupted. They go on when the parent does."""
        for key in list(self._open):
            self.end(key, "interrupted")
