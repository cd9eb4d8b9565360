"""What the tasks share whose queries are users."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray

from gpan.core.dataset import UNKNOWN, Queries, S, Vocabulary
from gpan.core.errors import InputError
from gpan.core.histories import Histories, is_list
from gpan.core.ids import as_ids, as_list
from gpan.core.model import Model
from gpan.core.sorting import grouped_order, ranges
from gpan.core.task import EncodedQueries, M, Vocabularies
from gpan.events.cleaning.rules import RULES
from gpan.events.encoding import details
from gpan.events.events import Events
from gpan.events.moments import as_set
from gpan.events.task import EventTask
from gpan.tasks.ratings.scale import stray_ratings
from gpan.tasks.ratings.user_log import repeated

_EACH_QUERY = "Each query, as in ['user', ['item a', 'item b']],"


class UserTask(EventTask[S, M]):
    """A task that recommends for users, whom a query names by their id."""

    exclude_seen = True
    cleaning_rules = {"stray ratings": stray_ratings, **RULES}  # noqa: RUF012
    query_columns = "users"

    def parse_query(self, vocabularies: Vocabularies, words: Sequence[str]) -> str | list[str]:
        """One id is a user's. Several are the items of a new user."""
        users, items = ((vocabularies[side].encode(words) != UNKNOWN).any() for side in ("users", "items"))
        if len(words) > 1 and users and not items:
            raise InputError("Give one user. For several, give --input and --output.")
        return list(words) if len(words) > 1 else words[0]

    @abstractmethod
    def liked_from(self, model: M) -> float | None:
        """The lowest rating that the model took for a like, or None if it learned from no ratings."""

    def history_columns(self, model: M) -> str | None:
        if not self.ranks(model):
            return None
        return "histories" if self.liked_from(model) is None else "rated histories"

    def queries_in(
        self, model: M, vocabularies: Vocabularies, table: Events, owners: NDArray[np.object_], until: int
    ) -> Callable[[slice], EncodedQueries]:
        """Each user's stored history, if any, and then those of their events in `table` that it lacks."""
        scorer = cast(Model[Any], model)
        if "item" in table.columns and scorer.exclude_seen:  # an item counts once, with its latest rating
            table = table[~repeated(table.pairs(), keep_last="rating" in table.columns)]
        order, counts = grouped_order(table.owners, len(table.owner_ids))
        starts = counts.cumsum() - counts
        numbers = Vocabulary(table.owner_texts()).encode(owners)
        is_new = vocabularies["users"].encode(owners) == UNKNOWN
        lengths = counts[numbers] * ((numbers != UNKNOWN) & ("item" in table.columns))
        liked_from = self.liked_from(model)

        def lookup(rows: slice) -> EncodedQueries:
            encoded = self.encode_queries(model, vocabularies, owners[rows].tolist(), in_full=True)
            strangers = owners[rows][is_new[rows] & (lengths[rows] == 0)].tolist()
            if not (own := table[order[ranges(starts[numbers[rows]], lengths[rows])]]):
                return replace(encoded, unknown_ids=strangers)
            items, unknown = vocabularies["items"].extend(own.item_ids[own.items])
            lists = Queries.of(items, lengths[rows])
            liked = (
                own.columns["rating"] >= liked_from if "rating" in own.columns else np.ones(len(own), bool)
            )
            stored = cast(Histories, encoded.queries)
            columns = details(own, vocabularies)
            given = Histories(
                lists.values, lists.start, lists.end, torch.from_numpy(liked), stored.user, **columns
            )
            is_old = np.ones(len(own), bool) if own.times is None else own.times <= until
            is_used = stored.lacks(given, is_old, repeats=not scorer.exclude_seen)
            histories = stored.followed_by(given.only(is_used & (items < scorer.catalogue_size)))
            return replace(
                encoded, queries=histories, fallback=histories.is_empty, unknown_ids=[*strangers, *unknown]
            )

        return lookup

    def example_queries(self, vocabularies: Vocabularies, count: int) -> list[Any]:
        return list(vocabularies["users"].ids[:count])


def encode_histories(
    queries: Iterable[Any],
    vocabularies: Vocabularies,
    stored: Histories,
    catalogue: int,
    *,
    repeats: bool = False,
    sets: bool = False,
) -> Histories:
    """The history of each query, a user's id or a list of items. Those past the `catalogue` are left out."""
    given, items = as_list(queries, "queries"), vocabularies["items"]
    listed = np.array([is_list(query) for query in given], bool)
    users = np.full(len(given), UNKNOWN)
    users[~listed] = vocabularies["users"].encode(as_ids((q for q in given if not is_list(q)), "queries"))
    histories = stored.of_users(torch.from_numpy(users))
    if not listed.any():
        return histories
    lists = [as_ids(query, _EACH_QUERY) if is_list(query) else [] for query in given]
    if not repeats:
        lists = [list(dict.fromkeys(ids)) for ids in lists]
    if sets:
        lists = list(map(as_set, lists))
    numbers = items.extend(list(chain.from_iterable(lists)))[0]
    moment = torch.zeros(len(numbers), dtype=torch.int32) if sets else None
    return histories.followed_by(
        replace(Queries.of(numbers, map(len, lists)), moment=moment).known(catalogue)
    )
