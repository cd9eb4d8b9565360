"""Recommendations and predicted ratings: the one border between the user's ids and the model's numbers."""

import copy
import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Self, cast

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from pandas.api.internals import create_dataframe_from_blocks
from torch import Tensor

from gpan.core.dataset import UNKNOWN, Vocabulary
from gpan.core.errors import InputError
from gpan.core.ids import Columns, as_ids, columns_text
from gpan.core.model import Model, RatingPredictor, Scorer
from gpan.core.task import TableQueries
from gpan.recommender.folder import read_model, write_model
from gpan.recommender.item_filter import ItemFilter
from gpan.recommender.record import TrainingRecord

_ANSWER_COLUMNS = pd.Index(["query", "rank", "item", "score", "fallback"])


class Recommender:
    """A trained model with its vocabularies. Get one from `gpan.load`."""

    def __init__(
        self,
        model: Model[Any],
        vocabularies: Mapping[str, Vocabulary],
        trained_on: Mapping[str, Any],
        record: TrainingRecord | None = None,
    ) -> None:
        self.model = model.cpu().eval()
        self.vocabularies = vocabularies
        self.trained_on = trained_on
        self.record = record
        self._filters: tuple[ItemFilter, ...] = ()

    def __repr__(self) -> str:
        sizes = ", ".join(f"{len(ids):,} {name}" for name, ids in self.vocabularies.items())
        return f"<Recommender {self.model.config.name}: {sizes}>"

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Open a saved folder."""
        return cls(*read_model(Path(path)))

    def save(self, path: str | Path) -> None:
        """Write the model to a folder. An earlier model there stays whole until this one is."""
        write_model(Path(path), self.model, self.vocabularies, self.trained_on, self.record)

    @torch.inference_mode()
    def recommend(
        self,
        queries: Iterable[Any],
        k: int = 20,
        *,
        exclude_seen: bool | None = None,
        allow: Iterable[Any] | None = None,
        exclude: Iterable[Any] | None = None,
        columns: Columns = None,
    ) -> pd.DataFrame:
        """The best `k` items for each session (a list of item ids, oldest first) or each user.

        A user is an id or, for one that training never met, a list of items.
        Returns the columns query (its position), rank (from 1), item, score and fallback (true where
        nothing in the query is known). An item of the query can come back as a repeat even if training never
        saw it. The filters apply before the top k, so a list is short only when
        they leave fewer than `k` items. `exclude_seen` defaults to true for users, unless they repeat items.
        A rating model that was trained to rank adds the column rating, its prediction for the pair.

        `queries` may be a DataFrame of events, which is read as a log is, with `columns` where its names do
        not tell. The first column is then `session` or `user`, and holds the frame's own ids.
        """
        if isinstance(queries, pd.DataFrame):
            table = self.read_queries(queries, columns, warnings.warn)
            return self.recommend_for(
                table, slice(None), k, exclude_seen=exclude_seen, allow=allow, exclude=exclude
            )
        if not isinstance(k, int | np.integer) or k < 1:
            raise InputError(f"k must be a whole number of at least 1, not {k!r}.")
        task = self.model.task
        exclude_seen = self.model.exclude_seen if exclude_seen is None else exclude_seen
        encoded = task.encode_queries(self.model, self.vocabularies, queries, in_full=exclude_seen)
        numbered, unknown = encoded.queries, encoded.unknown_items
        items, filters = self.vocabularies["items"], self._with_filter(allow, exclude)
        k, done = min(int(k), len(items) + min(len(unknown), self.model.window or 0)), 0
        scores, best = np.full((len(numbered), k), -np.inf), np.empty((len(numbered), k), np.int64)
        for chunk in self._scorer(numbered) if len(numbered) else ():
            for prepared in filters:
                chunk = prepared.apply(chunk, unknown)
            rows = slice(done, done := done + len(chunk))
            seen = task.seen_items(self.model, numbered[rows]) if exclude_seen else None
            values, numbers = (found.numpy() for found in chunk.best(k, seen=seen))
            scores[rows, : values.shape[1]], best[rows, : values.shape[1]] = values, numbers
        query, place = np.nonzero(scores > -np.inf)
        numbers = best[query, place]
        if len(unknown):
            texts = items.ids.take(numbers, mode="clip")
            texts[numbers >= len(items)] = unknown[numbers[numbers >= len(items)] - len(items)]
            ids = pd.array(texts, dtype="str")
        else:
            ids = items.texts[numbers]
        answer = _answer_frame(query, place + 1, ids, scores[query, place], encoded.fallback[query])
        if encoded.raters is not None:
            ratings = self._rating_predictor()(encoded.raters[query], torch.from_numpy(numbers))
            answer["rating"] = ratings.numpy().astype(float)
        return answer

    def filtered(self, *, allow: Iterable[Any] | None = None, exclude: Iterable[Any] | None = None) -> Self:
        """This model with filters that apply to every `recommend`, as well as a call's own.

        The ids are looked up once, so a long stock list adds little to a call. The two models share their
        weights and buffers, and `save` stores no filter.
        """
        view = copy.copy(self)
        view._filters = self._with_filter(allow, exclude)
        return view

    def read_queries(
        self, events: str | Path | pd.DataFrame, columns: Columns, on_note: Callable[[str], None]
    ) -> TableQueries:
        """The sessions or users in a file or a DataFrame, for `recommend_for`."""
        from gpan.catalog.queries import read_queries  # serving lists of ids does not need the reader

        return read_queries(events, self.model.task, self.model.config, columns_text(columns), on_note)

    def recommend_for(self, queries: TableQueries, rows: slice, k: int, **filters: Any) -> pd.DataFrame:
        """`recommend` for some `rows` of `queries`, with their sessions or users in place of `query`."""
        result = self.recommend(queries.lookup(rows), k, **filters)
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
        return np.asarray((user != UNKNOWN) & (item != UNKNOWN))

    @cached_property
    def _scorer(self) -> Scorer:
        return self.model.scorer()

    @cached_property
    def _predictor(self) -> Callable[[Tensor, Tensor], Tensor] | None:
        with torch.no_grad():
            return self.model.predictor() if isinstance(self.model, RatingPredictor) else None

    def _rating_predictor(self) -> Callable[[Tensor, Tensor], Tensor]:
        if self._predictor is None:
            raise InputError(f"{self.model.config.name} ranks items and predicts no ratings. Use recommend.")
        return self._predictor

    def _pairs(self, users: Iterable[Any], items: Iterable[Any]) -> tuple[Tensor, Tensor]:
        user, item = self._numbers("users", users, "users"), self._numbers("items", items, "items")
        if len(user) != len(item):
            raise InputError(f"Give one item for each user, not {len(item)} for {len(user)}.")
        return user, item

    def _numbers(self, vocabulary: str, ids: Iterable[Any], what: str) -> Tensor:
        return torch.from_numpy(self.vocabularies[vocabulary].encode(as_ids(ids, what)))

    def _with_filter(
        self, allow: Iterable[Any] | None, exclude: Iterable[Any] | None
    ) -> tuple[ItemFilter, ...]:
        if allow is None and exclude is None:
            return self._filters
        return *self._filters, ItemFilter(self.vocabularies["items"], allow, exclude)


def _answer_frame(query: NDArray[Any], rank: NDArray[Any], items: Any, *rest: NDArray[Any]) -> pd.DataFrame:
    """Built from blocks, since the DataFrame constructor takes longer than scoring one session does."""
    columns = query[None], rank[None], items, *(column[None] for column in rest)
    blocks = [(column, np.array([place])) for place, column in enumerate(columns)]
    return cast(
        pd.DataFrame, create_dataframe_from_blocks(blocks, pd.RangeIndex(len(query)), _ANSWER_COLUMNS.view())
    )
