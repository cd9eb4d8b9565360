"""The task `sessions`: predict the next click. A query is a session's items, oldest first."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpan.core.dataset import Dataset, Queries, Tensors
from gpan.core.distributed_context import DistributedContext
from gpan.core.metrics import RANK_METRICS
from gpan.core.model import Model
from gpan.core.task import BatchIndices, EncodedQueries, Evaluation, Vocabularies
from gpan.events.cleaning.rules import RULES
from gpan.events.events import Events
from gpan.events.log import Log
from gpan.events.task import EventTask
from gpan.tasks.sessions.config import SessionDataConfig
from gpan.tasks.sessions.data import Examples
from gpan.tasks.sessions.demo import demo_log
from gpan.tasks.sessions.evaluation import evaluate_next_item
from gpan.tasks.sessions.held_out import held_out_examples
from gpan.tasks.sessions.prepare import prepare
from gpan.tasks.sessions.queries import encode_lists, encode_table


class Collates(Protocol):
    def collator(self, train: Examples) -> Callable[[BatchIndices], Tensors]: ...


class SessionTask(EventTask[Examples, Model[Examples]]):
    """Next-item prediction in sessions."""

    name = "sessions"
    objectives = {f"val/{name}": 1 for name in (*RANK_METRICS, "coverage_at_20")}  # noqa: RUF012
    headline = ("hit_at_20", "mrr_at_20", "repeated_hit_at_20", "new_hit_at_20", "coverage_at_20")
    baselines = must_beat = ("pop", "recent")
    margin = 0.02
    exclude_seen = False
    cleaning_rules = RULES
    query_columns = "queries"

    def demo(self) -> Log:
        return demo_log()

    def prepare(self, tables: Sequence[Events], config: SessionDataConfig) -> Log:
        return prepare(tables, config)

    def train_indices(self, model: Model[Examples], train: Examples) -> Tensor:
        if model.has_ranker:
            return (~held_out_examples(train)).nonzero()[:, 0].cpu()
        return super().train_indices(model, train)

    def collator(self, model: Model[Examples], train: Examples) -> Callable[[BatchIndices], Tensors]:
        return cast(Collates, model).collator(train)

    def evaluate(self, model: Model[Examples], split: Examples, context: DistributedContext) -> Evaluation:
        return evaluate_next_item(model, split, context)

    def encode_queries(
        self, model: Model[Examples], vocabularies: Vocabularies, queries: Iterable[Any], *, in_full: bool
    ) -> EncodedQueries:
        return encode_lists(model, vocabularies["items"], queries, None if in_full else model.window)

    def seen_items(self, model: Model[Examples], queries: Queries) -> tuple[Tensor, Tensor]:
        return queries.entries()[:2]

    def parse_query(self, vocabularies: Vocabularies, words: Sequence[str]) -> list[str]:
        return list(words)

    def queries_in(
        self,
        model: Model[Examples],
        vocabularies: Vocabularies,
        table: Events,
        owners: NDArray[np.object_],
        until: int,
    ) -> Callable[[slice], EncodedQueries]:
        idle_minutes = cast(SessionDataConfig, model.config.data).idle_minutes
        return encode_table(model, vocabularies, table, owners, idle_minutes)

    def example_queries(self, vocabularies: Vocabularies, count: int) -> list[Any]:
        ids = vocabularies["items"].ids
        return [ids[first : first + 2 + first % 5].tolist() for first in range(min(count, len(ids)))]

    def sample_queries(self, data: Dataset[Examples], count: int) -> list[Any]:
        ids, prefixes = data.vocabularies["items"].ids, (data.test or data.val or data.train).prefixes
        chosen = prefixes[torch.linspace(0, len(prefixes) - 1, min(count, len(prefixes))).long()]
        query, item, _ = chosen.known(len(ids)).host_entries()
        return [ids[item[query == number]].tolist() for number in np.unique(query)]


SESSIONS = SessionTask()
