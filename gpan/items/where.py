"""Filters by attribute: which items' categories and numbers meet some conditions."""

import math
from bisect import bisect
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from functools import cached_property
from itertools import compress
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpan.core.errors import InputError, unknown
from gpan.items.catalogue import ItemCatalogue
from gpan.items.labels import TRUTHS, as_label, folded, labels, truths
from gpan.items.table import CATEGORY, ColumnSpec

Where = Mapping[str, Any]
"""By column: a value, a list of values of which any will do, or {"min": ..., "max": ...}."""
EXAMPLE = '{"category": ["toys", "games"], "price": {"max": 30}}'
LONGEST_NAME = 60
NAMED_VALUES = 3
COMPARED_LABELS = 2000
"""A near value is sought among this many, so that a request with a wrong one stays quick."""


class UnmatchedValueWarning(UserWarning):
    """A filter names a value that no item has."""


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

    def unmatched(self, where: Where) -> dict[str, list[str]]:
        """By column, the listed values that no item has, or the ends of a range that holds no item."""
        found = {name: self._column(name).unmatched(condition) for name, condition in where.items()}
        return {name: values for name, values in found.items() if values}

    def described(self, unmatched: Mapping[str, list[str]]) -> str:
        """A message that names the first `unmatched` values of each column, and the nearest that it has."""
        sentences = []
        for name, values in unmatched.items():
            shown = ", ".join(repr(value[:LONGEST_NAME]) for value in values[:NAMED_VALUES])
            more = f" and {len(values) - NAMED_VALUES:,} more" if len(values) > NAMED_VALUES else ""
            nearest = ", ".join(map(repr, self._column(name).nearest(values[0]))) or "none, as it is empty"
            sentences.append(f"no item has the {name} {shown}{more}. Its nearest values are {nearest}.")
        return "where: " + " And ".join(sentences)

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
                found[self._cells_with(text)] = True
        else:
            found = np.isin(self._cells, [self._number(value) for value in condition])
        return np.append(found, False)[self._cells.codes] if is_category else found

    def unmatched(self, condition: Mapping[str, object] | Iterable[object]) -> list[str]:
        if isinstance(condition, Mapping):
            bounds = [self._text(bound) for bound in condition.values() if bound is not None]
            return [] if self.matching(condition).any() else bounds
        texts = list(dict.fromkeys(map(self._text, condition)))
        if self.spec.kind != CATEGORY:
            return list(compress(texts, ~np.isin(list(map(self._number, texts)), self._cells)))
        # `--where` gives `a, b` as its parts and whole, since the comma may belong to one name.
        missing = {text for text in texts if not self._cells_with(text)}
        for whole in (text for text in texts if "," in text):
            if (parts := set(whole.split(","))) <= set(texts):
                missing -= {whole} if whole in missing else parts
        return [text for text in texts if text in missing]

    def nearest(self, value: str) -> list[str]:
        """The column's values that are most like `value`."""
        if self.spec.kind != CATEGORY:
            numbers = np.unique(self._cells[~np.isnan(self._cells)])
            order = np.abs(numbers - self._number(value)).argsort()
            return [self._text(number) for number in numbers[order[:NAMED_VALUES]]]
        text = folded(value[:LONGEST_NAME])
        first = max(0, bisect(self._labels, text) - COMPARED_LABELS // 2)
        return get_close_matches(text, self._labels[first : first + COMPARED_LABELS], NAMED_VALUES, cutoff=0)

    def _cells_with(self, text: str) -> list[int]:
        spellings = {folded(text), as_label(text, self.spec.separators)}
        return [cell for label in spellings for cell in self._cells_by_label.get(label, [])]

    @cached_property
    def _labels(self) -> list[str]:
        found = (labels(cell, self.spec.separators) for cell in self._cells.categories)
        return sorted({label[:LONGEST_NAME] for own in found for label in own})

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
        if meanings := list(truths(self._cells.categories).values()):
            for word, meaning in TRUTHS.items():
                found[word] = [number for number, own in enumerate(meanings) if own == meaning]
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
        text = self._text(value)
        try:
            number = float(TRUTHS.get(folded(text), text))
        except ValueError:
            number = math.nan
        if math.isnan(number):
            raise InputError(
                f"where: {self.spec.name} holds numbers, and {str(value)[:LONGEST_NAME]!r} is none."
            )
        return number
