"""Progress, on standard error: a bar on a terminal, plain lines in a job's log."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

from rich import progress as bars
from rich.console import Console

from gpan.core.checkpoint import Epoch
from gpan.core.dataset import Report
from gpan.core.redaction import printable
from gpan.ops.progress import Progress

LOG_EVERY_SECONDS = 60


class _Terminal(Progress):
    def __init__(self, display: bars.Progress) -> None:
        self._display, self._logged = display, time.monotonic()
        self._task: tuple[str, bars.TaskID] | None = None

    def say(self, text: str) -> None:
        self._display.console.print(printable(text), soft_wrap=True)

    def data(self, report: Report) -> None:
        parts = ", ".join(f"{count:,} {name}" for name, count in report.examples.items())
        dropped = ", ".join(f"{count:,} ({reason})" for reason, count in report.dropped.items())
        lost = f" Of {report.rows:,} rows, dropped: {dropped}." if dropped else ""
        self.say(f"Data {report.source}: {report.items:,} items; examples: {parts}.{lost}")
        for topic in ("columns", "encoding", "files passed over", "parsed on"):
            if report.notes.get(topic, "utf-8") != "utf-8":
                self.say(f"{topic.capitalize()}: {report.notes[topic]}.")
        for rule, rows in report.cleaned.items():
            for note in filter(None, (report.notes.get(rule), report.notes.get(f"test {rule}"))):
                self.say(f"Dropped as {rule}, {rows:,} rows: {note}.")

    def advance(self, what: str, done: int, total: int) -> None:
        if not self._task or self._task[0] != what:
            if self._task:
                self._display.remove_task(self._task[1])
            self._task = what, self._display.add_task(what)
        self._display.update(self._task[1], completed=done, total=total)
        if self._display.disable and time.monotonic() - self._logged > LOG_EVERY_SECONDS:
            self._logged = time.monotonic()
            self.say(f"{what}: {done:,} of {total:,}")

    def epoch(self, epoch: Epoch, metric: str) -> None:
        shown = [
            f"{name} {epoch.metrics[name]:.4f}" for name in ("train/loss", metric) if name in epoch.metrics
        ]
        self.say(f"Epoch {epoch.number}: {', '.join([*shown, f'{epoch.seconds:.1f} s'])}")


@contextmanager
def progress() -> Iterator[Progress]:
    """Whatever libraries print meanwhile also goes to standard error, which keeps --json clean."""
    console = Console(file=sys.stderr, markup=False, highlight=False, emoji=False)
    with (
        redirect_stdout(sys.stderr),
        bars.Progress(console=console, transient=True, disable=not console.is_terminal) as display,
    ):
        yield _Terminal(display)
