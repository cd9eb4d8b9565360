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
from gpan.serving.server.served_model import ServedModel, load_fixed
from gpan.serving.server.settings import ServerSettings
from gpan.serving.server.stock import StockList

REGISTRY_POLL_SECONDS, STOCK_POLL_SECONDS = 2, 0.5
STOP_SECONDS = 10
PROBLEMS = ("registry", "model", "copy", "stock")


def log(text: str) -> None:
    print(printable(redacted(text)), file=sys.stderr, flush=True)


class ServerState:
    """The model with its stock list, and what is wrong. `current` is replaced whole, and never changed."""

    def __init__(self, model: ServedModel, stock: StockList) -> None:
        self._lock, self._model, self.stock = threading.Lock(), model, stock
        self.problems: dict[str, str] = {}
        self.current = model
        self.swap()

    def swap(self, model: ServedModel | None = None) -> None:
        """Answer from now on with `model` (by default the same one) and the stock list as it is."""
        with self._lock:
            self._model = model or self._model
            self.current = replace(
                self._model, recommender=self._model.recommender.filtered(**self.stock.ids)
            )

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
    """Load the stock list and the model, and keep both current during the block."""
    stock = StockList(settings.allow, settings.exclude)
    with ExitStack() as stack:
        if is_registered(settings.ref):
            state = stack.enter_context(_following(settings.ref, stock))
        else:
            stack.enter_context(_frozen_heap())
            state = ServerState(load_fixed(settings.ref), stock)

        def refresh_stock() -> None:
            if stock.refresh():
                state.swap()
            state.report(stock=stock.error)

        stack.enter_context(repeating(refresh_stock, STOCK_POLL_SECONDS))
        yield state


@contextmanager
def _following(ref: str, stock: StockList) -> Iterator[ServerState]:
    from gpan.serving.server.follower import RegistryFollower  # a folder is served without importing MLflow
    from gpan.tracking.settings import mlflow_settings

    def refresh() -> None:
        if follower.refresh():
            state.swap(follower.model)
            log(f"Now serving version {follower.model.version}.")
            gc.collect()  # the old model may be in a cycle, and a full collection is rare
        state.report(**follower.errors)

    with mlflow_settings(), _frozen_heap(), ExitStack() as stack:
        follower = RegistryFollower(ref)
        state = ServerState(follower.model, stock)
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
