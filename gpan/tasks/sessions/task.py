"""The task `sessions`: predict the next click. A query is a session's items, oldest first."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, Protocol, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpan.core.dataset import UNKNOWN, Dataset, Ids, Queries, Tensors, Vocabulary
from gpan.core.distributed_context import DistributedContext
from gpan.core.ids import as_ids, as_list
from gpan.core.metrics import RANK_METRICS
from gpan.core.model import Model
from gpan.core.sorting import counts_of, ranges
from gpan.core.task import BatchIndices, EncodedQueries, Evaluation, Vocabularies
from gpan.events.encoding import details, earlier_events
from gpan.events.events import Events
from gpan.events.log import EventTask, Log
from gpan.events.moments import SETS, as_set
from gpan.tasks.demos import generated_sessions
from gpan.tasks.sessions.config import SessionDataConfig
from gpan.tasks.sessions.data import Examples, held_out_examples
from gpan.tasks.sessions.evaluation import evaluate_next_item
from gpan.tasks.sessions.log import SessionLog, prepare, sessionize

DEMO_TEST_SESSIONS = 500
LONG_SESSION = 2
"""In windows. A longer session is cut short before its ids are looked up."""
_EACH_QUERY = "Each query, as in [['a', 'b'], ['c']],"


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
    query_columns = "queries"

    def demo(self) -> Log:
        notes = {"test": f"the last {DEMO_TEST_SESSIONS} generated sessions"}
        return SessionLog.of("demo", generated_sessions(), DEMO_TEST_SESSIONS, notes=notes)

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
        """Unless `in_full`, only as many known items as the model's window holds are sure to stay."""
        items = vocabularies["items"]
        window = None if in_full else model.window
        lists = [as_list(session, _EACH_QUERY) for session in as_list(queries, "queries")]
        are_sets = model.sizes.get(SETS)
        for at, ids in enumerate(lists):
            if window and len(ids) > LONG_SESSION * window and not are_sets:
                numbers = items.encode(end := as_ids(ids[-LONG_SESSION * window :], _EACH_QUERY))
                known = np.count_nonzero((numbers != UNKNOWN) & (numbers < model.catalogue_size))
                ids = end if known >= window else ids
            ids = [text for text in as_ids(ids, _EACH_QUERY) if text]
            lists[at] = as_set(ids) if are_sets else ids
        ids = list(chain.from_iterable(lists))
        moment = {"moment": torch.zeros(len(ids), dtype=torch.int32)} if are_sets else {}
        return _encoded(model, items, ids, map(len, lists), **moment)

    def parse_query(self, vocabularies: Vocabularies, words: Sequence[str]) -> list[str]:
        return list(words)

    def queries_in(
        self, model: Model[Any], known: Vocabularies, table: Events, owners: NDArray[np.object_], until: int
    ) -> Callable[[slice], EncodedQueries]:
        """Each of the sessions `owners`, or each such visitor's latest, with the visitor's earlier events."""
        events = sessionize(table, cast(SessionDataConfig, model.config.data).idle_minutes)
        clicks = events[(events.item_ids != "")[events.items]]  # the other rows only name their session
        lengths = counts_of(clicks.owners, len(events.owner_ids))
        first = lengths.cumsum() - lengths
        asked = Vocabulary(events.owner_texts()).encode(owners)  # of equal ids, it finds the last
        earlier = earlier_events([clicks], known, events)

        def lookup(rows: slice) -> EncodedQueries:
            sessions: NDArray[np.int64] = asked[rows]
            own = clicks[ranges(first[sessions], lengths[sessions])]
            columns = details(own, known)
            if earlier is not None:
                columns["earlier"] = earlier[torch.from_numpy(sessions)].known(model.catalogue_size)
            return _encoded(model, known["items"], own.item_ids[own.items], lengths[sessions], **columns)

        return lookup

    def example_queries(self, vocabularies: Vocabularies, count: int) -> list[Any]:
        ids = vocabularies["items"].ids
        return [ids[first : first + 2 + first % 5].tolist() for first in range(min(count, len(ids)))]

    def sample_queries(self, data: Dataset[Examples], count: int) -> list[Any]:
        ids, prefixes = data.vocabularies["items"].ids, (data.test or data.val or data.train).prefixes
        chosen = prefixes[torch.linspace(0, len(prefixes) - 1, min(count, len(prefixes))).long()]
        query, item, _ = chosen.known(len(ids)).host_entries()
        return [ids[item[query == number]].tolist() for number in np.unique(query)]


SESSIONS = SessionTask()


def _encoded(
    model: Model[Any], items: Vocabulary, ids: Ids, lengths: Iterable[int], **columns: Any
) -> EncodedQueries:
    numbers, unknown = items.extend(ids)
    queries = Queries.of(numbers, lengths)
    queries = replace(queries, **columns) if columns else queries
    known = queries.known(model.catalogue_size)
    if model.repeats_unknown:
        return EncodedQueries(queries, unknown, known.is_empty, unknown_ids=unknown.tolist())
    return EncodedQueries(known, unknown[:0], known.is_empty, unknown_ids=unknown.tolist())
