"""What one server process answers with, and the threads that keep it current."""

import gc
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from gpan.core.errors import describe_error
from gpan.core.redaction import printable, redacted
from gpan.serving.loading import is_registered
from gpan.serving.server.item_file import ItemFile
from gpan.serving.server.served_model import ServedModel, load_fixed
from gpan.serving.server.settings import ServerSettings
from gpan.serving.server.stock import StockList

REGISTRY_POLL_SECONDS, STOCK_POLL_SECONDS = 2, 0.5
STOP_SECONDS = 10
PROBLEMS = ("registry", "model", "copy", "stock", "items")


def log(text: str) -> None:
    print(printable(redacted(text)), file=sys.stderr, flush=True)


class ServerState:
    """The model with its lists and table, and what is wrong. `current` is replaced whole, never changed."""

    def __init__(self, model: ServedModel, stock: StockList, items: str | None = None) -> None:
        self._items, self._items_lock = ItemFile(items, model) if items else None, threading.Lock()
        model = self._items.content if self._items else model
        self._lock, self._model, self.stock = threading.Lock(), model, stock
        self.problems: dict[str, str] = {}
        self.current = model
        self.swap()

    def swap(self, model: ServedModel | None = None) -> None:
        """Answer from now on with `model` (by default the same one) and the stock list as it is."""
        with self._lock:
            self._model = model or self._model
            lists = self.stock.content
            filtered = self._model.recommender.filtered(
                allow=lists.get("allow"), exclude=lists.get("exclude")
            )
            self.current = replace(self._model, recommender=filtered)

    def change_model(self, model: ServedModel) -> None:
        """Answer from now on with a newly loaded `model`, and the item table as it is."""
        with self._items_lock:
            if self._items:
                self._items.use(model)
            self.swap(self._items.content if self._items else model)

    def refresh_items(self) -> None:
        """Take in the item table if its file has changed. Answers go on meanwhile."""
        with self._items_lock:
            if self._items and self._items.refresh():
                self.swap(self._items.content)
                gc.collect()  # as after a change of model
            self.report(items=self._items.error if self._items else None)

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


@contextmanager
def running_state(settings: ServerSettings) -> Iterator[ServerState]:
    """Load the stock list, the model and the item table, and keep them current during the block."""
    stock = StockList(settings.allow, settings.exclude)
    with ExitStack() as stack:
        if is_registered(settings.ref):
            state = stack.enter_context(_following(settings, stock))
        else:
            stack.enter_context(_frozen_heap())
            state = ServerState(load_fixed(settings.ref), stock, settings.items)

        def refresh_stock() -> None:
            if stock.refresh():
                state.swap()
            state.report(stock=stock.error)

        stack.enter_context(repeating(refresh_stock, STOCK_POLL_SECONDS))
        if settings.items:
            stack.enter_context(repeating(state.refresh_items, STOCK_POLL_SECONDS))
        yield state


@contextmanager
def _following(settings: ServerSettings, stock: StockList) -> Iterator[ServerState]:
    from gpan.serving.server.follower import RegistryFollower  # a folder is served without importing MLflow
    from gpan.tracking.settings import mlflow_settings

    def refresh() -> None:
        if follower.refresh():
            state.change_model(follower.model)
            log(f"Now serving version {follower.model.version}.")
            gc.collect()  # the old model may be in a cycle, and a full collection is rare
        state.report(**follower.errors)

    with mlflow_settings(), _frozen_heap(), ExitStack() as stack:
        follower = RegistryFollower(settings.ref)
        state = ServerState(follower.model, stock, settings.items)
        state.report(**follower.errors)
        stack.enter_context(repeating(refresh, REGISTRY_POLL_SECONDS))
        yield state


@contextmanager
def _frozen_heap() -> Iterator[None]:
    """Hide what is imported from the garbage collector, which stops all threads while it walks torch."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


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
