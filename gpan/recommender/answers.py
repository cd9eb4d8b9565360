"""Recommendations and predicted ratings: the one border between the user's ids and the model's numbers."""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from itertools import chain
from numbers import Real
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpan.core.contracts import Model, Scorer
from gpan.core.dataset import UNKNOWN, Queries, Vocabulary
from gpan.core.errors import InputError
from gpan.recommender import folder
from gpan.recommender.record import Record

LONG = 2
"""A session of more windows than this is worth cutting short before its ids are looked up."""


class Recommender:
    """A trained model with its vocabularies. Get one from `gpan.load`."""

    def __init__(
        self,
        model: Model[Any],
        vocabularies: Mapping[str, Vocabulary],
        trained_on: Mapping[str, Any],
        record: Record | None = None,
    ) -> None:
        self.model = model.cpu().eval()
        self.vocabularies = vocabularies
        self.trained_on = trained_on
        self.record = record

    @classmethod
    def load(cls, path: str | Path) -> Self:
        return cls(*folder.read(Path(path)))

    def save(self, path: str | Path) -> None:
        folder.write(Path(path), self.model, self.vocabularies, self.trained_on, self.record)

    @torch.inference_mode()
    def recommend(
        self,
        queries: Iterable[Any],
        k: int = 20,
        *,
        exclude_seen: bool | None = None,
        allow: Iterable[Any] | None = None,
        exclude: Iterable[Any] | None = None,
    ) -> pd.DataFrame:
        """The best `k` items for each session (a list of item ids, oldest first) or each user.

        Returns the columns query (its position), rank (from 1), item, score and fallback (true where
        nothing in the query is known). An item of the query can come back as a repeat even if training never
        saw it. The filters apply before the top k, so a list is short only when
        they leave fewer than `k` items. `exclude_seen` defaults to false for sessions and true for users.
        """
        if not isinstance(k, int | np.integer) or k < 1:
            raise InputError(f"k must be a whole number of at least 1, not {k!r}.")
        exclude_seen = self.model.task.exclude_seen if exclude_seen is None else exclude_seen
        asked, unknown = self._encode(queries, None if exclude_seen else self.model.window)
        items, barred = self.vocabularies["items"], self._barred(allow, exclude, unknown)
        k, rows = min(int(k), len(items) + min(len(unknown), self.model.window or 0)), slice(0, 0)
        scores, best = torch.full((len(asked), k), -torch.inf), torch.empty(len(asked), k, dtype=torch.long)
        for piece in self._scorer(asked) if len(asked) else ():
            rows = slice(rows.stop, rows.stop + len(piece))
            found = piece.best(k, barred, self.model.seen(asked[rows]) if exclude_seen else None)
            scores[rows, : found[0].shape[1]], best[rows, : found[0].shape[1]] = found
        query, place = np.nonzero(scores.numpy() > -np.inf)
        numbers = best.numpy()[query, place]
        ids = items.ids.take(numbers, mode="clip")
        ids[numbers >= len(items)] = unknown[numbers[numbers >= len(items)] - len(items)]
        known = asked.known(len(self.vocabularies[self.model.task.queries]))
        columns = {
            "query": query,
            "rank": place + 1,
            "item": pd.array(ids, dtype="str"),
            "score": scores.numpy()[query, place].astype(float),
            "fallback": (known.lengths == 0).numpy()[query],
        }
        return pd.DataFrame(columns, copy=False)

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
            return self.model.predictor()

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
        return torch.from_numpy(self.vocabularies[vocabulary].encode(_texts(ids, what)))

    def _encode(self, queries: Iterable[Any], window: int | None) -> tuple[Queries, NDArray[np.object_]]:
        """The queries, and the unknown ids in them that the model can recommend as repeats."""
        vocabulary, what = (
            self.vocabularies[self.model.task.queries],
            "Each query, as in [['a', 'b'], ['c']],",
        )
        if self.model.task.queries == "users":
            lists = [[user] for user in _texts(queries, "queries")]
        else:
            lists = [_listed(session, what) for session in _listed(queries, "queries")]
        for at, ids in enumerate(lists):
            if window and len(ids) > LONG * window:  # read only its end, if that fills the window
                end = _texts(ids[-LONG * window :], what)
                ids = end if np.count_nonzero(vocabulary.encode(end) != UNKNOWN) >= window else ids
            lists[at] = [text for text in _texts(ids, what) if text]
        numbers, unknown = vocabulary.extend(list(chain.from_iterable(lists)))
        asked = Queries.of(numbers, map(len, lists))
        return (asked, unknown) if self.model.repeats_unknown else (asked.known(len(vocabulary)), unknown[:0])

    def _barred(
        self, allow: Iterable[Any] | None, exclude: Iterable[Any] | None, unknown: NDArray[np.object_]
    ) -> Tensor | None:
        """A flag for each item of the catalogue, and then for each of the queries' `unknown` ones."""
        if allow is None and exclude is None:
            return None
        items = self.vocabularies["items"]
        barred = np.full(len(items) + len(unknown), allow is not None)
        for name, ids in (("allow", allow), ("exclude", exclude)):
            if ids is not None:
                numbers, others = items.extend(_texts(ids, name))
                barred[numbers[numbers < len(items)]] = name == "exclude"
                barred[len(items) :][Vocabulary(others).encode(unknown) != UNKNOWN] = name == "exclude"
        return torch.from_numpy(barred)


def _listed(values: Iterable[Any], what: str) -> list[Any]:
    if isinstance(values, str | bytes | Mapping | pd.DataFrame) or not isinstance(values, Iterable):
        raise InputError(f"{what} must be a list, not {type(values).__name__}.")
    return list(values)


def _texts(ids: Iterable[Any], what: str) -> list[str]:
    return [value.strip() if isinstance(value, str) else _number_text(value) for value in _listed(ids, what)]


def _number_text(value: object) -> str:
    """7 and 7.0 are both "7": pandas turns a column of integers into floats at the first gap."""
    if not isinstance(value, Real) or isinstance(value, bool) or value != value:
        raise InputError(f"An id must be text or a number, not {value!r}.")
    return str(value).removesuffix(".0")
