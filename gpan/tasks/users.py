"""What the tasks `ratings` and `topn` share: logs of users' events, and users as queries."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any, Protocol, Self, TypeVar, cast

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from gpan.core.config import RunConfig
from gpan.core.dataset import UNKNOWN, Dataset, Queries, S, Vocabulary, fingerprint, splitmix64
from gpan.core.errors import InputError
from gpan.core.histories import Histories, is_list
from gpan.core.ids import as_ids, as_list
from gpan.core.model import ListScorer
from gpan.core.sorting import grouped_order, ranges
from gpan.core.task import EncodedQueries, Vocabularies
from gpan.events.cleaning.rules import RULES
from gpan.events.encoding import details, fingerprinted
from gpan.events.events import Events
from gpan.events.log import EventTask, Log
from gpan.events.moments import SETS, as_set
from gpan.events.splits import start_of_group
from gpan.tasks.list_metrics import Catalogue
from gpan.tasks.scale import UserDataConfig, stray_ratings


@dataclass(frozen=True)
class UserLog(Log):
    """A log whose events belong to users. `data.validation` is a share of its `rows`."""

    def with_test(
        self, train: NDArray[np.bool_], test: NDArray[np.bool_], positions: NDArray[np.int64]
    ) -> Self:
        notes = {**self.notes, "split": f"{len(positions):,} {self.noun} are held out"}
        return replace(super().with_test(train, test, positions), notes=notes)

    @cached_property
    def _timeline(self) -> NDArray[np.int64]:
        ties = self.rows.columns["moment"] if "moment" in self.rows.columns else self.rows.pairs()
        return np.lexsort((ties, self.rows.timestamps))

    def _validation_start(self, config: RunConfig) -> int:
        return start_of_group(self.past, len(self.past) - round(config.data.validation * len(self.rows)))

    def _left_out(self, events: Events, edge: int, config: RunConfig) -> dict[str, NDArray[np.int64]]:
        """What a smaller `data.sparsity` removes, a larger one removes too."""
        if not (count := round(cast(UserDataConfig, config.data).sparsity * edge)):
            return {}
        return {"removed by data.sparsity": np.argsort(splitmix64(events[:edge].pairs()))[:count]}

    def _liked(self, config: RunConfig) -> float:
        """The lowest liked rating."""
        if "rating" not in self.rows.columns:
            return 1.0
        ratings = (self.past or self.test).ratings
        return cast(UserDataConfig, config.data).liked_from(float(ratings.min()), float(ratings.max()))

    def _user_notes(
        self, data: Dataset[Any], config: RunConfig, is_unknown: Callable[[Any], torch.Tensor]
    ) -> dict[str, str]:
        """The log's notes, with those on its users. `is_unknown` flags a split's examples."""
        parts = {"val": data.val, "test": data.test}
        unknown = (f"{name} {is_unknown(part).double().mean():.1%}" for name, part in parts.items() if part)
        notes = {
            **self.notes,
            "users": f"{data.sizes['users']:,}",
            "unknown user or item": ", ".join(unknown),
        }
        if "rating" in self.rows.columns:
            notes["liked"] = f"a rating of {self._liked(config):g} or more"
        return notes

    def _check(self, train: Events, val: Events, config: RunConfig) -> None:
        data = cast(UserDataConfig, config.data)
        splits = {"test": (self.test, ""), "train": (train, ", or lower data.validation or data.sparsity")}
        if data.validation:
            splits["validation"] = val, ", or raise data.validation"
        for name, (split, remedy) in splits.items():
            if not split:
                raise InputError(
                    f"{self.name}: the {name} part is empty after splitting {len(self.rows):,} {self.noun} "
                    f"with data.validation={data.validation} and data.sparsity={data.sparsity}. "
                    f"Give more {self.noun}{remedy}."
                )


def users_events(events: Events, *roles: str) -> Events:
    """`events` with only the columns that all users' logs read and these `roles`, and their ids as text."""
    kept = ("user", "item", "time", "rating", "weight", "goal", *roles)
    columns = {role: column for role, column in events.columns.items() if role in kept}
    if events.times is None:
        columns["row"] = np.arange(len(events))
    return replace(events, columns=columns, owner_ids=pd.Index(events.owner_texts(), dtype=object))


def repeated(keys: NDArray[Any], *, keep_last: bool = False) -> NDArray[np.bool_]:
    """For each key, whether an equal one comes before it or, with `keep_last`, after it."""
    return np.asarray(pd.Index(keys).duplicated("last" if keep_last else "first"))


def digest_of(parts: Sequence[Events]) -> str:
    """The fingerprint of some events."""
    columns: list[Any] = []
    for own in parts:
        columns += [own.pairs(), own.ratings + 0.0, own.times, own.columns.get("weight"), *fingerprinted(own)]
    return fingerprint(*(column for column in columns if column is not None))


_EACH_QUERY = "Each query, as in ['user', ['item a', 'item b']],"


class UserModel(Catalogue, Protocol):
    """What both tasks read of a model. `ListModel` and `RatingModel` explain each."""

    config: RunConfig

    @property
    def histories(self) -> Histories | None: ...

    @property
    def exclude_seen(self) -> bool: ...

    def scorer(self) -> ListScorer: ...


M = TypeVar("M", bound=UserModel)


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

    def encode_queries(
        self, model: M, vocabularies: Vocabularies, queries: Iterable[Any], *, in_full: bool
    ) -> EncodedQueries:
        """The history of each query, a user's id or a list of items. Unknown items are left out."""
        given = as_list(queries, "queries")
        listed = np.array([is_list(query) for query in given], bool)
        users = np.full(len(given), UNKNOWN)
        users[~listed] = vocabularies["users"].encode(as_ids((q for q in given if not is_list(q)), "queries"))
        histories = cast(Histories, model.histories).of_users(torch.from_numpy(users))
        if listed.any():
            lists = [as_ids(query, _EACH_QUERY) if is_list(query) else [] for query in given]
            if model.exclude_seen:
                lists = [list(dict.fromkeys(ids)) for ids in lists]
            if SETS in model.sizes:
                lists = list(map(as_set, lists))
            numbers = vocabularies["items"].extend(list(chain.from_iterable(lists)))[0]
            moment = torch.zeros(len(numbers), dtype=torch.int32) if SETS in model.sizes else None
            later = replace(Queries.of(numbers, map(len, lists)), moment=moment)
            histories = histories.followed_by(later.known(model.catalogue_size))
        return EncodedQueries(histories, np.zeros(0, object), histories.is_empty)

    def queries_in(
        self, model: M, known: Vocabularies, table: Events, owners: NDArray[np.object_], until: int
    ) -> Callable[[slice], EncodedQueries]:
        """Each user's stored history, if any, and then those of their events in `table` that it lacks."""
        if "item" in table.columns and model.exclude_seen:  # an item counts once, with its latest rating
            table = table[~repeated(table.pairs(), keep_last="rating" in table.columns)]
        order, counts = grouped_order(table.owners, len(table.owner_ids))
        starts = counts.cumsum() - counts
        numbers = Vocabulary(table.owner_texts()).encode(owners)
        is_new = known["users"].encode(owners) == UNKNOWN
        lengths = counts[numbers] * ((numbers != UNKNOWN) & ("item" in table.columns))
        liked_from = cast(float, self.liked_from(model))

        def lookup(rows: slice) -> EncodedQueries:
            encoded = self.encode_queries(model, known, owners[rows].tolist(), in_full=True)
            strangers = owners[rows][is_new[rows] & (lengths[rows] == 0)].tolist()
            if not (own := table[order[ranges(starts[numbers[rows]], lengths[rows])]]):
                return replace(encoded, unknown_ids=strangers)
            items, unknown = known["items"].extend(own.item_ids[own.items])
            lists = Queries.of(items, lengths[rows])
            liked = torch.from_numpy(own.ratings >= (liked_from if "rating" in own.columns else 0))
            stored = cast(Histories, encoded.queries)
            columns = details(own, known)
            given = Histories(lists.values, lists.start, lists.end, liked, stored.user, **columns)
            is_old = np.ones(len(own), bool) if own.times is None else own.times <= until
            is_used = stored.lacks(given, is_old, repeats=not model.exclude_seen)
            histories = stored.followed_by(given.only(is_used & (items < model.catalogue_size)))
            return replace(
                encoded, queries=histories, fallback=histories.is_empty, unknown_ids=[*strangers, *unknown]
            )

        return lookup

    def example_queries(self, vocabularies: Vocabularies, count: int) -> list[Any]:
        return list(vocabularies["users"].ids[:count])
