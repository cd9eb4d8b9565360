"""Recommendations and predicted ratings: the one border between the user's ids and the model's numbers."""

import copy
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial, reduce
from itertools import compress
from numbers import Real
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpan.core.dataset import UNKNOWN, Queries, Vocabulary
from gpan.core.errors import InputError, UnknownIdWarning
from gpan.core.histories import is_list
from gpan.core.ids import Columns, as_ids, as_list, columns_text
from gpan.core.list_metrics import SeenItems
from gpan.core.model import Model, Scorer
from gpan.core.task import EncodedQueries
from gpan.events.task import TableQueries
from gpan.items.catalogue import ItemCatalogue
from gpan.items.where import UnmatchedValueWarning, Where
from gpan.recommender.answer import Rows, Unknown, as_frame, rows_of
from gpan.recommender.explanations import strongest_reasons
from gpan.recommender.folder import read_model, write_model
from gpan.recommender.item_filter import ItemFilter
from gpan.recommender.prepared import Prepared
from gpan.recommender.record import TrainingRecord
from gpan.recommender.stock import IdList, listed_ids

_NO_IDS = np.zeros(0, object)


class Recommender:
    """A trained model with its vocabularies. Get one from `gpan.load`."""

    def __init__(
        self,
        model: Model[Any],
        vocabularies: Mapping[str, Vocabulary],
        trained_on: Mapping[str, Any],
        record: TrainingRecord | None = None,
        items: ItemCatalogue | None = None,
    ) -> None:
        self.model = model.cpu().eval()
        self.model.use_features(items.features if items else None)
        self.items = items
        self.vocabularies = vocabularies
        self.trained_on = trained_on
        self.record = record
        self._filters: tuple[ItemFilter, ...] = ()
        self._filter_keywords: tuple[dict[str, Any], ...] = ()
        self._prepared = Prepared(self.model, items)

    def __repr__(self) -> str:
        sizes = ", ".join(f"{len(ids):,} {name}" for name, ids in self.vocabularies.items())
        return f"<Recommender {self.model.config.name}: {sizes}>"

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Open a saved folder."""
        return cls(*read_model(Path(path)))

    def save(self, path: str | Path) -> None:
        """Write the model to a folder. An earlier model there stays whole until this one is."""
        write_model(Path(path), self.model, self.vocabularies, self.trained_on, self.record, self.items)

    def recommend(
        self,
        queries: Iterable[Any],
        k: int = 20,
        *,
        exclude_seen: bool | None = None,
        allow: IdList = None,
        exclude: IdList = None,
        where: Where | None = None,
        explain: bool = False,
        columns: Columns = None,
    ) -> pd.DataFrame:
        """The best `k` items for each session (a list of item ids, oldest first) or each user.

        A user is an id or, for one that training never met, a list of items.
        Returns the columns query (its position), rank (from 1), item, score and fallback (true where
        nothing in the query is known). An item of the query can come back as a repeat even if training never
        saw it. The filters apply before the top k, so a list is short only when
        they leave fewer than `k` items. `exclude_seen` defaults to true for users, unless they repeat items.
        A rating model that was trained to rank adds the column rating, its prediction for the pair.

        `where` filters by the item table, as in {"category": ["toys"], "price": {"max": 30}}. `explain` adds
        the columns reason, the strongest part of the score, and because, the query's item behind it or "".

        `queries` may be a DataFrame of events, which is read as a log is, with `columns` where its names do
        not tell. The first column is then `session` or `user`, and holds the frame's own ids.

        Ids and filters' values that the model does not know are named in the frame's `attrs["unknown"]`.
        """
        filters = _warned(self.item_filters(allow, exclude, where))
        if isinstance(queries, pd.DataFrame):
            table = self.read_queries(queries, columns, warnings.warn)
            frame = self.recommend_for(
                table, slice(None), k, filters, exclude_seen=exclude_seen, explain=explain
            )
        else:
            frame = self._recommend_frame(queries, k, filters, exclude_seen=exclude_seen, explain=explain)
        return _warned_of_ids(frame, "queries")

    @torch.inference_mode()
    def recommend_rows(
        self,
        queries: Iterable[Any] | EncodedQueries,
        k: int = 20,
        filters: Sequence[ItemFilter] = (),
        *,
        exclude_seen: bool | None = None,
        explain: bool = False,
    ) -> Rows:
        """`recommend` as arrays, and without warnings. The `filters` are from `item_filters`."""
        task, items = self.model.task, self.vocabularies["items"]
        exclude_seen = self.model.exclude_seen if exclude_seen is None else exclude_seen
        encoded = queries
        if not isinstance(encoded, EncodedQueries):
            encoded = task.encode_queries(self.model, self.vocabularies, encoded, in_full=exclude_seen)
        unknown = encoded.unknown_items
        seen = partial(task.seen_items, self.model) if exclude_seen else None
        query, place, numbers, scores = self._best(
            self._prepared.scorer, encoded.queries, k, filters, seen, unknown
        )
        ids = items.ids.take(numbers, mode="clip")
        if len(unknown):
            ids[numbers >= len(items)] = unknown[numbers[numbers >= len(items)] - len(items)]
        rows = rows_of(query, place + 1, ids, scores, encoded.fallback[query])
        if encoded.raters is not None:
            ratings = self._rating_predictor()(encoded.raters[query], torch.from_numpy(numbers))
            rows["rating"] = ratings.numpy().astype(float)
        if explain:
            catalogue = self.model.catalogue_size
            reasons, sources = strongest_reasons(self._prepared.explainer, encoded, query, numbers, catalogue)
            rows["reason"] = reasons
            rows["because"] = np.where(sources == UNKNOWN, "", items.ids[sources])
        return rows

    def similar(
        self,
        items: Iterable[Any],
        k: int = 20,
        *,
        allow: IdList = None,
        exclude: IdList = None,
        where: Where | None = None,
    ) -> pd.DataFrame:
        """The `k` items most like each of `items`, never itself, with `recommend`'s columns and filters.

        The score is the cosine of the two items' `vectors`. An item that has no vector gets the fallback, and
        a model without any gives its recommendations for that item alone.
        """
        ids = as_ids([items] if isinstance(items, str | Real) else items, "items")
        filters = _warned(self.item_filters(allow, exclude, where))
        unknown = {"items": self.unknown_items(ids), **unknown_in(filters)}
        return _warned_of_ids(as_frame(self.similar_rows(ids, k, filters), unknown), "items")

    @torch.inference_mode()
    def similar_rows(self, items: Iterable[Any], k: int = 20, filters: Sequence[ItemFilter] = ()) -> Rows:
        """`similar` as arrays, and without warnings."""
        ids = np.array(as_ids(items, "items"), object)
        known, similarity = self.vocabularies["items"], self._prepared.similarity
        numbers = known.encode(ids)
        has_vector = (numbers != UNKNOWN) & (numbers < (len(similarity.vectors) if similarity else 0))
        parts = []
        if similarity:
            asked = np.flatnonzero(has_vector)
            queries = Queries.of(numbers[asked], [1] * len(asked))
            row, place, found, scores = self._best(similarity, queries, k, filters, lambda q: q.entries()[:2])
            parts.append(rows_of(asked[row], place + 1, known.ids[found], scores, row < 0))
            if has_vector.all():
                return parts[0]
        others = np.flatnonzero(~has_vector)
        lists = self.model.task.item_queries(self.model, ids[others].tolist())
        rows = self.recommend_rows(lists, k, filters, exclude_seen=True)
        kept = rows["item"] != ids[others[rows["query"]]]  # a model that takes only users cannot leave it out
        query = others[rows["query"][kept]]
        rank = 1 + np.arange(len(query)) - query.searchsorted(query)
        parts.append(rows_of(query, rank, *(rows[name][kept] for name in ("item", "score", "fallback"))))
        order = np.concatenate([part["query"] for part in parts]).argsort(kind="stable")
        return {name: np.concatenate([part[name] for part in parts])[order] for name in parts[0]}

    def item_filters(self, allow: IdList, exclude: IdList, where: Where | None) -> tuple[ItemFilter, ...]:
        """A call's own filters, looked up. Each knows what in it matched no item."""
        filters = () if where is None else self._prepared.where(where)
        if allow is None and exclude is None:
            return filters
        items = self.vocabularies["items"]
        return *filters, ItemFilter(
            items, listed_ids(allow, "allow", items), listed_ids(exclude, "exclude", items)
        )

    def unknown_items(self, items: Iterable[Any]) -> list[str]:
        """Those that neither training nor the item table had, each once."""
        return _unknown(self.vocabularies["items"], items)

    def unknown_ids(self, queries: Sequence[Any]) -> list[str]:
        """The unknown users in valid `queries`, and the unknown items in the part that the model reads."""
        start = -(self.model.window or 0)
        items = [item for query in queries if is_list(query) for item in as_list(query, "A query")[start:]]
        users = [query for query in queries if not is_list(query)]
        return (_unknown(self.vocabularies["users"], users) if users else []) + self.unknown_items(items)

    def vectors(self) -> pd.DataFrame:
        """The columns item and vector, a float32 array of unit length. `similar` ranks by their products."""
        ids, vectors = self.vector_matrix()
        return pd.DataFrame({"item": pd.array(ids, dtype="str"), "vector": list(vectors.copy())})

    def vector_matrix(self) -> tuple[NDArray[np.object_], NDArray[np.float32]]:
        """`vectors` as the ids and one [items, dim] array, which is the model's own: do not change it."""
        if not (similarity := self._prepared.similarity):
            raise InputError(
                f"{self.model.config.name} has no item vectors. Train gpan, gat or another neural model."
            )
        return self.vocabularies["items"].ids[: len(similarity.vectors)], similarity.vectors.numpy()

    def with_items(self, table: str | Path | pd.DataFrame) -> Self:
        """This model with the rows of an item table added to its own. It needs no training.

        A new item can be recommended at once, and one that is listed already gets the cells that `table` has.
        The two models share their weights.
        """
        from gpan.catalog.items import with_table  # serving without a table does not need the reader

        items, dropped = with_table(self._prepared.table("take new items"), table)
        if dropped:
            warnings.warn(f"Rows of the item table were dropped: {dropped}.", stacklevel=2)
        return self.with_catalogue(items)

    def with_catalogue(self, items: ItemCatalogue) -> Self:
        """This model with the `items` of one that `with_items` made of it."""
        model = self.model.with_features(items.features)
        vocabularies = {**self.vocabularies, "items": items.items}
        grown = type(self)(model, vocabularies, self.trained_on, self.record, items)
        return reduce(lambda view, keywords: view.filtered(**keywords), self._filter_keywords, grown)

    def filtered(
        self,
        *,
        allow: IdList = None,
        exclude: IdList = None,
        where: Where | None = None,
    ) -> Self:
        """This model with filters that apply to every `recommend` and `similar`, as well as a call's own.

        The ids are looked up once, so a long stock list adds little to a call. The two models share their
        weights and buffers, and `save` stores no filter.
        """
        view = copy.copy(self)
        allow = listed_ids(allow, "allow", self.vocabularies["items"])
        exclude = listed_ids(exclude, "exclude", self.vocabularies["items"])
        view._filters += _warned(self.item_filters(allow, exclude, where))
        view._filter_keywords += ({"allow": allow, "exclude": exclude, "where": where},)
        return view

    def read_queries(
        self, events: str | Path | pd.DataFrame, columns: Columns, on_note: Callable[[str], None]
    ) -> TableQueries:
        """The sessions or users in a file or a DataFrame, for `recommend_for`."""
        from gpan.catalog.queries import read_queries  # lists of ids need no reader

        return read_queries(events, self.model, self.vocabularies, columns_text(columns), on_note)

    def recommend_for(
        self, queries: TableQueries, rows: slice, k: int, filters: Sequence[ItemFilter] = (), **options: Any
    ) -> pd.DataFrame:
        """`recommend` for some `rows` of `queries`, with their sessions or users in place of `query`."""
        encoded = queries.lookup(rows)
        unknown = {"queries": list(encoded.unknown_ids), **unknown_in(filters)}
        result = as_frame(self.recommend_rows(encoded, k, filters, **options), unknown)
        result.insert(0, str(queries.owners.name), queries.owners[rows][result.pop("query").to_numpy()])
        return result

    @torch.no_grad()
    def predict(self, users: Iterable[Any], items: Iterable[Any]) -> NDArray[np.float64]:
        """The rating that each user would give the item beside it. `known` tells which are fallbacks."""
        predictor = self._rating_predictor()
        return np.asarray(predictor(*self._pairs(users, items)), dtype=np.float64)

    def known(self, users: Iterable[Any], items: Iterable[Any]) -> NDArray[np.bool_]:
        """Whether the model was trained on both the user and the item of each pair."""
        self._rating_predictor()
        user, item = self._pairs(users, items)
        return np.asarray((user != UNKNOWN) & (item != UNKNOWN) & (item < self.model.sizes["items"]))

    def _recommend_frame(
        self, queries: Iterable[Any], k: int, filters: Sequence[ItemFilter], **options: Any
    ) -> pd.DataFrame:
        # Queries are read twice, and an iterator could be read only once.
        queries = [
            list(query) if isinstance(query, Iterator) else query for query in as_list(queries, "queries")
        ]
        rows = self.recommend_rows(queries, k, filters, **options)
        return as_frame(rows, {"queries": self.unknown_ids(queries), **unknown_in(filters)})

    def _best(
        self,
        scorer: Scorer,
        queries: Queries,
        k: int,
        filters: Sequence[ItemFilter],
        seen: SeenItems | None,
        unknown: NDArray[np.object_] = _NO_IDS,
    ) -> tuple[NDArray[Any], ...]:
        """The rows of an answer: each one's query, place from 0, item and score."""
        if not isinstance(k, int | np.integer) or k < 1:
            raise InputError(f"k must be a whole number of at least 1, not {k!r}.")
        k, done = min(int(k), len(self.vocabularies["items"]) + min(len(unknown), self.model.window or 0)), 0
        scores, best = np.full((len(queries), k), -np.inf), np.empty((len(queries), k), np.int64)
        for chunk in scorer(queries) if len(queries) else ():
            for prepared in (*self._filters, *filters):
                chunk = prepared.apply(chunk, unknown)
            rows = slice(done, done := done + len(chunk))
            values, numbers = (
                found.numpy() for found in chunk.best(k, seen=seen(queries[rows]) if seen else None)
            )
            scores[rows, : values.shape[1]], best[rows, : values.shape[1]] = values, numbers
        query, place = np.nonzero(scores > -np.inf)
        return query, place, best[query, place], scores[query, place]

    def _rating_predictor(self) -> Callable[[Tensor, Tensor], Tensor]:
        if self._prepared.predictor is None:
            raise InputError(f"{self.model.config.name} ranks items and predicts no ratings. Use recommend.")
        return self._prepared.predictor

    def _pairs(self, users: Iterable[Any], items: Iterable[Any]) -> tuple[Tensor, Tensor]:
        user, item = self._numbers("users", users, "users"), self._numbers("items", items, "items")
        if len(user) != len(item):
            raise InputError(f"Give one item for each user, not {len(item)} for {len(user)}.")
        return user, item

    def _numbers(self, vocabulary: str, ids: Iterable[Any], what: str) -> Tensor:
        return torch.from_numpy(self.vocabularies[vocabulary].encode(as_ids(ids, what)))


def unknown_in(filters: Iterable[ItemFilter]) -> Unknown:
    return {name: ids for own in filters for name, ids in own.unknown.items()}


def _unknown(known: Vocabulary, given: Iterable[Any]) -> list[str]:
    ids = list(dict.fromkeys(as_ids(given, "ids")))
    return [text for text in compress(ids, (known.encode(ids) == UNKNOWN).tolist()) if text]


def _warned(filters: tuple[ItemFilter, ...]) -> tuple[ItemFilter, ...]:
    for own in filters:
        if own.note:
            warnings.warn(own.note, UnmatchedValueWarning, stacklevel=3)
    return filters


def _warned_of_ids(frame: pd.DataFrame, argument: str) -> pd.DataFrame:
    """The message names no id, so that Python shows it once, and not for every new item of a shop."""
    if argument in frame.attrs.get("unknown", ()):
        message = f"The model does not know some ids in {argument}. The answer's attrs['unknown'] names them."
        warnings.warn(message, UnknownIdWarning, stacklevel=3)
    return frame
