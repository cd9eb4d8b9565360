"""How a run tells its caller what is happening."""

from gpan.core.dataset import DataReport
from gpan.training.checkpoint import Epoch


class Progress:
    """Progress callbacks. These do nothing; the command line overrides them."""

    def message(self, text: str) -> None: ...

    def data(self, report: DataReport) -> None: ...

    def advance(self, what: str, done: int, total: int) -> None: ...

    def epoch(self, epoch: Epoch, metric: str) -> None: ...
