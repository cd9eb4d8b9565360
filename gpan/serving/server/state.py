"""What one server process answers with, and the threads that keep it current."""

import gc
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import cast

from pydantic import ValidationError

from gpan.core.errors import InputError, describe_error, printable, redacted
from gpan.ingest.stock import check_some_known
from gpan.items.catalogue import ItemCatalogue
from gpan.items.rules import Rules
from gpan.locations import read_yaml
from gpan.recommender import Recommender
from gpan.serving.loading import is_registered
from gpan.serving.server.schemas import RuleFields, describe_invalid
from gpan.serving.server.served_model import ServedModel, load_fixed, warmed
from gpan.serving.server.settings import ServerSettings
from gpan.serving.server.watched import WatchedFiles, read_copy
from gpan.stream import Stream, StreamError

REGISTRY_POLL_SECONDS, STOCK_POLL_SECONDS, STREAM_POLL_SECONDS = 2, 0.5, 0.05
CATCH_UP_SECONDS = 60
"""How long a new model may read the stream before it answers. It reads the rest in service."""
STOP_SECONDS = 10
PROBLEMS = ("registry", "model", "copy", "stock", "items", "rules", "events", "stream", "challenger")


def log(text: str) -> None:
    print(printable(redacted(text)), file=sys.stderr, flush=True)


@dataclass(frozen=True)
class _Table:
    """A version's item table with the rows that `--items` has had since that version was loaded."""

    version: int | str
    digest: str | None
    items: ItemCatalogue | None = field(compare=False)


class ServerState:
    """The model with its events, lists and table, and what is wrong. `current` is replaced, never changed."""

    def __init__(self, model: ServedModel, settings: ServerSettings) -> None:
        self._settings = settings
        self.open_stream = settings.stream
        self._lock = threading.Lock()
        self._model_lock = threading.Lock()
        self.problems: dict[str, str] = {}
        self.loads = 0
        """How many times the model has been changed."""
        self.current = model
        self._unfiltered = model
        """`current` without the stock list and the rules."""
        self._items: WatchedFiles[_Table] | None = None
        if settings.items:
            copy = settings.shared_path("items")
            if earlier := read_copy(copy):  # a new worker has the rows of the file's earlier versions too
                self._add_table(model, earlier)
            self._items = WatchedFiles([settings.items], lambda: self._read_items(self._unfiltered), copy)
            self._add_table(self._unfiltered, self._items.content)
        files = [file for source in (settings.allow, settings.exclude) if source for file in source.files]
        self._stock = WatchedFiles(files, self._read_stock, settings.shared_path("stock"))
        rules_files = [settings.rules] if settings.rules else []
        self._rules = WatchedFiles(rules_files, self._read_rules, settings.shared_path("rules"))
        self._apply_filters()
        self.report(rules=self._rules.error)
        self.report(stock=self._stock.error, items=self._items.error if self._items else None)

    @property
    def stock_sizes(self) -> dict[str, int]:
        return {name: len(ids) for name, ids in self._stock.content.items()}

    def change_model(self, model: ServedModel) -> None:
        """Answer from now on with a newly loaded `model`. If it cannot take the item file, it has its own."""
        with closing(self.open_stream()) as stream:
            model = self._with_events(model, stream, CATCH_UP_SECONDS)
        with self._model_lock:
            table = _Table(model.version, None, None)
            if self._items:
                with suppress(InputError):  # the next refresh reports it
                    table = self._read_items(model)
                self._items.replace(table)
            self._change(model, table)
            self.loads += 1

    def refresh_items(self) -> None:
        """Take in the item table if its file has changed. Answers go on meanwhile."""
        with self._model_lock:
            if self._items and self._items.refresh():
                self._change(self._unfiltered, self._items.content)
                gc.collect()  # as after a change of model
            self.report(items=self._items.error if self._items else None)

    def refresh_events(self, stream: Stream, seconds: float = 0) -> None:
        """Count the stream's next chunk, and for up to `seconds` those after it. Answers go on meanwhile."""
        with self._model_lock:
            model = self._with_events(self._unfiltered, stream, seconds)
            if model is not self._unfiltered:
                with self._lock:
                    self._unfiltered = model
                    filtered = model.recommender.filtered_as(self.current.recommender)
                    self.current = replace(model, recommender=filtered, rule_sets=self.current.rule_sets)

    def refresh_stock(self) -> None:
        """Take in the stock list and the rules, if their files have changed."""
        for files in (self._stock, self._rules):
            if files.refresh():
                self._apply_filters()
        self.report(stock=self._stock.error, rules=self._rules.error)

    def report(self, **errors: str | None) -> None:
        """Record each kind of problem or, given None, its end. Only a start and an end are logged."""
        with self._lock:
            problems = dict(self.problems)
            for kind, error in errors.items():
                if error:
                    if kind not in problems:
                        log(f"Still serving version {self.current.version}. {error}")
                    problems[kind] = redacted(error)
                elif problems.pop(kind, None):
                    log(f"The {kind} problem is over.")
            self.problems = problems

    def _with_events(self, model: ServedModel, stream: Stream, seconds: float) -> ServedModel:
        if not model.recommender.takes_events:
            return model
        deadline = time.monotonic() + seconds
        try:
            for chunk in stream.chunks(model.position or model.stream_start):
                try:
                    model = model.with_batches(chunk)
                except Exception as error:  # trying them again would hold up all later events
                    log(f"Some events are stored, but could not be counted: {describe_error(error)}")
                    model = replace(model, position=chunk[-1][0])
                if time.monotonic() > deadline:
                    break
            self.report(stream=None)
        except StreamError as error:
            self.report(stream=str(error))
        return model.checked_for_idleness()

    def _read_items(self, model: ServedModel) -> _Table:
        extended = model.recommender.with_items(str(self._settings.items))
        digest = extended.items.digest if extended.items else None
        if not self._items or digest != self._items.content.digest:
            warmed(extended)  # refuses a table that spoils the scores
        return _Table(model.version, digest, extended.items)

    def _read_stock(self) -> dict[str, list[str]]:
        known = self._unfiltered.recommender.vocabularies["items"]
        sources = {"allow": self._settings.allow, "exclude": self._settings.exclude}
        lists = {name: source.read(known) for name, source in sources.items() if source}
        for name, ids in lists.items():
            check_some_known(f"--{name}", ids, known)
        return lists

    def _read_rules(self) -> dict[str, Rules]:
        file = self._settings.rules
        return _read_rule_sets(file, self._unfiltered.recommender) if file else {}

    def _add_table(self, model: ServedModel, table: _Table) -> None:
        if table.items and table.version == model.version:
            model = replace(model, recommender=warmed(model.recommender.with_catalogue(table.items)))
        self._unfiltered = model

    def _change(self, model: ServedModel, table: _Table) -> None:
        self._add_table(model, table)
        self._stock.expire()  # the model may now know other ids and columns
        self._rules.expire()
        self._apply_filters()

    def _apply_filters(self) -> None:
        with self._lock:
            model = self._unfiltered
            lists = self._stock.content
            filtered = model.recommender.filtered(allow=lists.get("allow"), exclude=lists.get("exclude"))
            self.current = replace(model, recommender=filtered, rule_sets=self._rules.content)


@contextmanager
def running_state(settings: ServerSettings) -> Iterator[ServerState]:
    """Load the model, its stock list, item table and events, and keep them current during the block."""
    with ExitStack() as stack:
        if is_registered(settings.ref):
            state = _following(settings, stack)
        else:
            _freeze_heap(stack)
            state = ServerState(load_fixed(settings.ref, settings.shared_path("model")), settings)
        stack.enter_context(repeating(state.refresh_stock, STOCK_POLL_SECONDS))
        stream = stack.enter_context(closing(settings.stream()))
        state.refresh_events(stream, CATCH_UP_SECONDS)
        stack.enter_context(repeating(lambda: state.refresh_events(stream), STREAM_POLL_SECONDS))
        if settings.items:
            stack.enter_context(repeating(state.refresh_items, STOCK_POLL_SECONDS))
        yield state


def _following(settings: ServerSettings, stack: ExitStack) -> ServerState:
    """The state of a registered model, which follows its alias until `stack` closes."""
    from gpan.serving.server.follower import RegistryFollower  # a folder is served without importing MLflow
    from gpan.tracking.connection import mlflow_settings

    def refresh() -> None:
        if follower.refresh():
            state.change_model(follower.model)
            log(f"Now serving version {follower.model.version}.")
            gc.collect()  # the old model may be in a cycle, and a full collection is rare
        state.report(**follower.errors)

    stack.enter_context(mlflow_settings())
    _freeze_heap(stack)
    follower = RegistryFollower(settings.ref)
    state = ServerState(follower.model, settings)
    state.report(**follower.errors)
    stack.enter_context(repeating(refresh, REGISTRY_POLL_SECONDS))
    return state


def _freeze_heap(stack: ExitStack) -> None:
    """Hide what is imported from the garbage collector, which stops all threads while it walks torch."""
    gc.freeze()
    stack.callback(gc.unfreeze)


@contextmanager
def repeating(action: Callable[[], None], seconds: float) -> Iterator[None]:
    """Call `action` on a thread of its own during the block, with a pause of `seconds` before each call."""
    stop = threading.Event()

    def loop() -> None:
        while not stop.wait(seconds):
            try:
                action()
            except Exception as error:  # a dead thread would leave the server stale without a sign
                log(describe_error(error))

    (thread := threading.Thread(target=loop, daemon=True)).start()
    try:
        yield
    finally:
        stop.set()
        thread.join(STOP_SECONDS)


def _read_rule_sets(file: str, recommender: Recommender) -> dict[str, Rules]:
    """The sets by name, each of which the model can apply. Values are read as text, so that 007 stays 007."""
    found = {}
    for name, given in read_yaml(file, "rules file", "names such as home to rules", as_text=True).items():
        try:
            try:
                found[name] = cast(Rules, RuleFields.model_validate(given or {}, strict=False).model_dump())
            except ValidationError as error:
                raise InputError(describe_invalid(error, RuleFields, "Its rules")) from None
            recommender.selection(found[name])
        except InputError as error:
            raise InputError(f"{file}, set {name!r}: {error}") from None
    return found
