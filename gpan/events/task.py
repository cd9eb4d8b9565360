"""The part of a task's contract that reads events: into a log, and into queries."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpan.core.dataset import S
from gpan.core.task import EncodedQueries, M, Task, Vocabularies
from gpan.events.events import Events, Rule
from gpan.events.log import Log


@dataclass(frozen=True)
class TableQueries:
    """The queries in a table of events."""

    owners: "pd.Index[Any]"
    """The session or user that each query belongs to. The index is named after that role."""
    lookup: Callable[[slice], EncodedQueries]
    """Some of the queries."""


class EventTask(Task[S, M]):
    """A task as the catalog sees it. Models need only `Task`."""

    cleaning_rules: Mapping[str, Rule]
    query_columns: str
    """The set of columns that the reader looks for in a file of queries."""

    @abstractmethod
    def demo(self) -> Log:
        """Generated data, on which a model can beat the trivial baseline."""

    @abstractmethod
    def prepare(self, tables: Sequence[Events], config: Any) -> Log:
        """Make a log of a user's cleaned events. A second table is its ready-made test split."""

    def convert(self, log: Log, config: Any) -> Log:
        """Make a log of this task's from another task's benchmark, where the catalog allows that."""
        raise NotImplementedError

    @abstractmethod
    def queries_in(
        self, model: M, vocabularies: Vocabularies, table: Events, owners: NDArray[np.object_], until: int
    ) -> Callable[[slice], EncodedQueries]:
        """The lookup of a query for each of the sessions or users `owners`.

        `table` is oldest first, and the model has learned no event that is later than `until`.
        """

    def history_columns(self, model: M) -> str | None:
        """As `query_columns`, for the events of the users, if the model can use them."""
        return None
