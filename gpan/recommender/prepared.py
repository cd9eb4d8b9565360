"""What a saved model works out on first use, and then shares with all of its filtered views."""

import json
import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpan.core.embedding import unit_length
from gpan.core.errors import InputError
from gpan.core.model import Model, RatingPredictor, Scorer
from gpan.core.reasons import Explainer
from gpan.items.catalogue import ItemCatalogue
from gpan.items.where import EXAMPLE, AttributeIndex, UnmatchedValueWarning, Where
from gpan.recommender.item_filter import ItemFilter
from gpan.recommender.similarity import ItemSimilarity

KEPT_FILTERS = 32
"""The latest distinct `where` conditions are kept, since a site's pages ask for the same ones again."""


class _Filter(NamedTuple):
    items: ItemFilter
    unmatched: dict[str, list[str]]
    note: str


class Prepared:
    """A model's scorer, predictor, explainer and item vectors, and its filters by attribute."""

    def __init__(self, model: Model[Any], items: ItemCatalogue | None) -> None:
        self._model, self._items = model, items
        self._filters: dict[str, _Filter] = {}

    @cached_property
    def scorer(self) -> Scorer:
        return self._model.scorer()

    @cached_property
    def predictor(self) -> Callable[[Tensor, Tensor], Tensor] | None:
        with torch.no_grad():
            return self._model.predictor() if isinstance(self._model, RatingPredictor) else None

    @cached_property
    def explainer(self) -> Explainer:
        return self._model.explainer()

    @cached_property
    def similarity(self) -> ItemSimilarity | None:
        with torch.no_grad():
            vectors = self._model.item_vectors()
            return None if vectors is None else ItemSimilarity(unit_length(vectors.detach().float()))

    def table(self, purpose: str) -> ItemCatalogue:
        """The item table, which the model needs in order to do `purpose`."""
        if not self._items:
            raise InputError(
                f"The model has no item table, so it cannot {purpose}. Train it with --items FILE."
            )
        return self._items

    def where(self, where: Where) -> tuple[ItemFilter, ...]:
        """The filter for these conditions, if there are any. It warns of a value that no item has."""
        if not (where := _conditions(where)):
            return ()
        found = self._filter(where)
        if found.note:
            warnings.warn(found.note, UnmatchedValueWarning, stacklevel=4)
        return (found.items,)

    def unmatched(self, where: Where) -> dict[str, list[str]]:
        """By column, the values in `where` that no item has."""
        where = _conditions(where)
        return self._filter(where).unmatched if where else {}

    def _filter(self, where: Where) -> _Filter:
        key = json.dumps(where, default=repr)
        found = self._filters.pop(key, None)
        if not found:
            index = self._attributes
            items = ItemFilter.of_flags(self.table("filter by attribute").items, index.matching(where))
            unmatched = index.unmatched(where)
            found = _Filter(items, unmatched, index.described(unmatched) if unmatched else "")
        self._filters = dict([*self._filters.items(), (key, found)][-KEPT_FILTERS:])
        return found

    @cached_property
    def _attributes(self) -> AttributeIndex:
        return AttributeIndex(self.table("filter by attribute"))


def _conditions(where: Where) -> Where:
    if not isinstance(where, Mapping):
        raise InputError(f"where must be a dict such as {EXAMPLE}, not a {type(where).__name__}.")
    return {str(name): _plain(condition) for name, condition in where.items()}


def _plain(condition: object) -> object:
    """A range as a dict, and a value or any collection of them as a list."""
    if isinstance(condition, Mapping):
        return {str(name): bound for name, bound in condition.items()}
    return (
        list(condition)
        if isinstance(condition, Iterable) and not isinstance(condition, str | bytes)
        else [condition]
    )
