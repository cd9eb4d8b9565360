"""Shows progress: a bar on a terminal, a counter in a notebook, plain lines in a job's log."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich import progress as bars
from rich.console import Console

from gpan.core.dataset import DataReport
from gpan.core.errors import printable
from gpan.core.metrics import metric_label
from gpan.training.checkpoint import Epoch
from gpan.training.progress import Progress

LOG_EVERY_SECONDS, REDRAW_SECONDS = 60, 0.5


class _TerminalProgress(Progress):
    """A progress bar on a terminal; elsewhere, a line every LOG_EVERY_SECONDS."""

    def __init__(self, display: bars.Progress) -> None:
        self._display, self._last_shown = display, time.monotonic()
        self._task: tuple[str, bars.TaskID] | None = None

    def message(self, text: str) -> None:
        self._display.console.print(printable(text), soft_wrap=True)

    def data(self, report: DataReport) -> None:
        splits = ", ".join(f"{count:,} {name}" for name, count in report.examples.items())
        dropped = ", ".join(f"{count:,} ({reason})" for reason, count in report.dropped.items())
        dropped_note = f" Of {report.rows:,} rows, dropped: {dropped}." if dropped else ""
        self.message(f"Data {report.source}: {report.items:,} items; examples: {splits}.{dropped_note}")
        unmatched = ("unmatched types", "unmatched weights")
        for topic in ("columns", "encoding", "files passed over", "parsed on", *unmatched, "hint"):
            if report.notes.get(topic, "utf-8") != "utf-8":
                self.message(f"{topic.capitalize()}: {report.notes[topic]}.")
        for rule, rows in report.cleaned.items():
            if note := report.notes.get(rule) or report.notes.get(f"test {rule}"):
                self.message(f"Dropped as {rule}, {rows:,} rows: {note}.")

    def advance(self, what: str, done: int, total: int) -> None:
        if not self._task or self._task[0] != what:
            if self._task:
                self._display.remove_task(self._task[1])
            self._task = what, self._display.add_task(what)
        self._display.update(self._task[1], completed=done, total=total)
        if self._display.disable and time.monotonic() - self._last_shown > LOG_EVERY_SECONDS:
            self._last_shown = time.monotonic()
            self.message(f"{what}: {done:,} of {total:,}")

    def epoch(self, epoch: Epoch, metric: str) -> None:
        scores = [
            f"{metric_label(name)} {epoch.metrics[name]:.4f}"
            for name in ("train/loss", metric)
            if name in epoch.metrics
        ]
        self.message(f"Epoch {epoch.number}: {', '.join([*scores, f'{epoch.seconds:.1f} s'])}")


class _NotebookProgress(_TerminalProgress):
    """A plain-text counter that every notebook front end can show; rich's bar would need ipywidgets."""

    _counter = ""

    def message(self, text: str) -> None:
        print("\r" * bool(self._counter) + printable(text).ljust(len(self._counter)), flush=True)
        self._counter = ""

    def advance(self, what: str, done: int, total: int) -> None:
        if time.monotonic() - self._last_shown > REDRAW_SECONDS:
            self._last_shown = time.monotonic()
            self._counter = f"{what}: {done:,} of {total:,}".ljust(len(self._counter))
            print(f"\r{self._counter}", end="", flush=True)


@contextmanager
def progress_display(enabled: bool | None) -> Iterator[Progress]:
    """Yield a Progress that prints, if `enabled`. None enables it in a notebook or on a terminal."""
    console = Console(file=sys.stderr, markup=False, highlight=False, emoji=False)
    if enabled is False or not (enabled or console.is_jupyter or console.is_terminal):
        yield Progress()
    elif console.is_jupyter:
        yield _NotebookProgress(bars.Progress(disable=True))
    else:
        with bars.Progress(console=console, transient=True, disable=not console.is_terminal) as display:
            yield _TerminalProgress(display)
