"""What a saved model works out on first use, and then shares with all of its filtered views."""

import json
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from gpan.core.embedding import unit_length
from gpan.core.errors import InputError
from gpan.core.model import ListScorer, Model, RatingPredictor
from gpan.core.reasons import Explainer
from gpan.items.catalogue import ItemCatalogue
from gpan.items.where import EXAMPLE, AttributeIndex, Where
from gpan.recommender.item_filter import ItemFilter
from gpan.recommender.similarity import ItemSimilarity

KEPT_FILTERS = 32
"""The latest distinct `where` conditions are kept, since a site's pages ask for the same ones again."""


class Prepared:
    """A model's scorer, predictor, explainer and item vectors, and its filters by attribute."""

    def __init__(self, model: Model[Any], items: ItemCatalogue | None) -> None:
        self._model, self._items = model, items
        self._filters: dict[str, ItemFilter] = {}

    @cached_property
    def scorer(self) -> ListScorer:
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
        """The filter for these conditions, if there are any."""
        if not isinstance(where, Mapping):
            raise InputError(f"where must be a dict such as {EXAMPLE}, not a {type(where).__name__}.")
        if not where:
            return ()
        where = {str(name): _plain(condition) for name, condition in where.items()}
        key = json.dumps(where, default=repr)
        found = self._filters.pop(key, None) or self._filter(where)
        self._filters = dict([*self._filters.items(), (key, found)][-KEPT_FILTERS:])
        return (found,)

    def _filter(self, where: Where) -> ItemFilter:
        index = self._attributes
        found = ItemFilter.of_flags(self.table("filter by attribute").items, index.matching(where))
        if unmatched := index.unmatched(where):
            found.unknown = {"where": unmatched}
            found.note = index.described(unmatched)
        return found

    @cached_property
    def _attributes(self) -> AttributeIndex:
        return AttributeIndex(self.table("filter by attribute"))


def _plain(condition: object) -> object:
    """A range as a dict, and a value or any collection of them as a list."""
    if isinstance(condition, Mapping):
        return {str(name): bound for name, bound in condition.items()}
    return (
        list(condition)
        if isinstance(condition, Iterable) and not isinstance(condition, str | bytes)
        else [condition]
    )
