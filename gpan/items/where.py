"""Filters by attribute: which items' categories and numbers meet some conditions."""

import math
from collections.abc import Iterable, Mapping
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpan.core.errors import InputError, unknown
from gpan.items.catalogue import ItemCatalogue
from gpan.items.labels import as_label, folded, labels
from gpan.items.table import CATEGORY, ColumnSpec

Where = Mapping[str, Any]
"""By column: a value, a list of values of which any will do, or {"min": ..., "max": ...}."""
EXAMPLE = '{"category": ["toys", "games"], "price": {"max": 30}}'
LONGEST_NAME = 60


class AttributeIndex:
    """Looks up a catalogue's items by their attributes. An empty cell meets no condition."""

    def __init__(self, catalogue: ItemCatalogue) -> None:
        self._catalogue = catalogue
        self._columns = {folded(spec.name): _Column(spec, c) for spec, c in catalogue.attributes.items()}

    def matching(self, where: Where) -> NDArray[np.bool_]:
        """For each item, whether it meets all of the conditions. Each is a range or a list."""
        found = np.ones(len(self._catalogue.items), bool)
        for name, condition in where.items():
            found &= self._column(str(name)).matching(condition)
        return found

    def _column(self, name: str) -> "_Column":
        if column := self._columns.get(folded(name)):
            return column
        error = unknown("where column", name[:LONGEST_NAME], (c.spec.name for c in self._columns.values()))
        for spec in self._catalogue.featurizer.arrays:
            if folded(spec.name) == folded(name):
                raise InputError(f"{error} {spec.name} was taken as {spec.kind}, and not as categories.")
        raise error


class _Column:
    def __init__(self, spec: ColumnSpec, cells: Any) -> None:
        self.spec, self._cells = spec, cells

    def matching(self, condition: Mapping[str, object] | Iterable[object]) -> NDArray[np.bool_]:
        is_category = self.spec.kind == CATEGORY
        if isinstance(condition, Mapping):
            found = self._within(condition, self._as_numbers if is_category else self._cells)
        elif is_category:
            found = np.zeros(len(self._cells.categories), bool)
            for text in map(self._text, condition):
                for label in (folded(text), as_label(text, self.spec.separators)):
                    found[self._cells_by_label.get(label, [])] = True
        else:
            found = np.isin(self._cells, [self._number(value) for value in condition])
        return np.append(found, False)[self._cells.codes] if is_category else found

    def _within(self, bounds: Mapping[Any, Any], numbers: NDArray[np.float64]) -> NDArray[np.bool_]:
        if not bounds or bounds.keys() - {"min", "max"}:
            raise InputError(f"where: a range of {self.spec.name} has a min, a max or both, as in {EXAMPLE}.")
        low, high = (
            default if bounds.get(key) is None else self._number(bounds[key])
            for key, default in (("min", -math.inf), ("max", math.inf))
        )
        if low > high:
            raise InputError(f"where: the min of {self.spec.name}, {low:g}, is above its max, {high:g}.")
        return (numbers >= low) & (numbers <= high)

    @cached_property
    def _cells_by_label(self) -> dict[str, list[int]]:
        found: dict[str, list[int]] = {}
        for number, cell in enumerate(self._cells.categories.tolist()):
            for label in (folded(cell), *labels(cell, self.spec.separators)):
                found.setdefault(label, []).append(number)
        return found

    @cached_property
    def _as_numbers(self) -> NDArray[np.float64]:
        numbers = np.asarray(pd.to_numeric(self._cells.categories, errors="coerce"), np.float64)
        if np.isnan(numbers).all():
            raise InputError(
                f"where: {self.spec.name} holds categories, so give a list of them and no range."
            )
        return numbers

    def _text(self, value: object) -> str:
        if not isinstance(value, str | Real | np.bool_):
            raise InputError(f"where: a value of {self.spec.name} is text or a number, as in {EXAMPLE}.")
        return value if isinstance(value, str) else str(value).removesuffix(".0")

    def _number(self, value: object) -> float:
        try:
            number = float(self._text(value))
        except ValueError:
            number = math.nan
        if math.isnan(number):
            raise InputError(
                f"where: {self.spec.name} holds numbers, and {str(value)[:LONGEST_NAME]!r} is none."
            )
        return number
