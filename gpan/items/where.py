"""What rules ask of an item table: which items meet some conditions, share a value, or have which cells."""

import math
from bisect import bisect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property, partial
from itertools import compress
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpan.core.errors import InputError, unknown
from gpan.items.catalogue import ItemCatalogue
from gpan.items.rules import Where
from gpan.items.table import CATEGORY, TRUTHS, ColumnSpec, as_label, entries, folded, labels, truths

EXAMPLE = '{"category": ["toys", "games"], "price": {"max": 30}}'
LONGEST_NAME = 60
NAMED_VALUES = 3
COMPARED_LABELS = 2000
"""A near value is sought among this many, so that a request with a wrong one stays quick."""
BOUNDS, LISTS = ("min", "max"), ("any", "all", "not")
GROUP_BITS, NO_GROUP = 32, -1


class UnmatchedValueWarning(UserWarning):
    """A filter names a value that no item has."""


@dataclass(frozen=True, eq=False)
class Groups:
    """The items that share a value of one column. An item is in a group for each entry of its cell."""

    column: int
    """Its position, which a group's number has above its lowest GROUP_BITS."""
    cell: NDArray[np.integer]
    """[items + 1]: each item's row of `of_cell`. An unknown item, like an empty cell, has the last."""
    of_cell: NDArray[np.int64]
    """[distinct cells + 1, most entries], padded with NO_GROUP."""

    def of(self, items: NDArray[np.int64]) -> NDArray[np.int64]:
        """[items, most entries]"""
        return self.of_cell.take(self.cell.take(items, mode="clip"), axis=0)

    def members(self, groups: list[int]) -> NDArray[np.int64]:
        """The items that are in any of the `groups`."""
        return np.flatnonzero(np.isin(self.of_cell, groups).sum(1)[self.cell])


class AttributeIndex:
    """Looks up a catalogue's items by their attributes. An empty cell meets no condition but `not`."""

    def __init__(self, catalogue: ItemCatalogue) -> None:
        self._catalogue = catalogue
        self._columns = {
            folded(spec.name): _Column(spec, cells, position)
            for position, (spec, cells) in enumerate(catalogue.attributes.items())
        }
        self._texts = {folded(name): cells for name, cells in catalogue.texts.items()}

    def matching(self, where: Where, rule: str = "where") -> NDArray[np.bool_]:
        """For each item, whether it meets all of the conditions."""
        found = np.ones(len(self._catalogue.items), bool)
        for name, condition in where.items():
            found &= self._column(str(name), rule).matching(condition)
        return found

    def groups(self, name: str) -> Groups:
        return self._column(name, "max_per").groups

    def percentiles(self, name: str) -> NDArray[np.float64]:
        """Each item's place in a column of numbers, from 0 for the lowest to 1. An empty cell has 0.5."""
        ranks = pd.Series(self._column(name, "boost").numbers("boost")).rank(method="average")
        return np.asarray(((ranks - ranks.min()) / (ranks.max() - ranks.min())).fillna(0.5), np.float64)

    def field(self, name: str) -> Callable[[NDArray[np.int64]], NDArray[Any]]:
        """A function from items' numbers to their cells. An empty one is None, or NaN among numbers."""
        if column := self._columns.get(folded(name)):
            return partial(_cells_of, column.shown)
        if folded(name) in self._texts:
            return partial(_cells_of, self._texts[folded(name)])
        for spec in self._catalogue.specs:
            if folded(spec.name) == folded(name):
                raise InputError(
                    f"fields: {spec.name} holds vectors, which a model does not keep."
                    if spec.length
                    else f"fields: this model was saved without the text of {spec.name}. Train it again, or "
                    "give it its table with --items FILE."
                )
        known = [*(column.spec.name for column in self._columns.values()), *self._catalogue.texts]
        raise unknown("fields column", name[:LONGEST_NAME], known)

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
        return " And ".join(sentences)

    def _column(self, name: str, rule: str = "where") -> "_Column":
        if column := self._columns.get(folded(name)):
            return column
        error = unknown(f"{rule} column", name[:LONGEST_NAME], (c.spec.name for c in self._columns.values()))
        for spec in self._catalogue.featurizer.arrays:
            if folded(spec.name) == folded(name):
                raise InputError(f"{error} {spec.name} was taken as {spec.kind}, and not as categories.")
        raise error


def plain_where(where: object) -> dict[str, dict[str, Any]]:
    """Each condition as a dict of BOUNDS and LISTS, with a list for each of the latter."""
    if not isinstance(where, Mapping):
        raise InputError(f"where must be a dict such as {EXAMPLE}, not a {type(where).__name__}.")
    return {str(name): _plain(condition) for name, condition in where.items()}


def _plain(condition: object) -> dict[str, Any]:
    parts = condition if isinstance(condition, Mapping) else {"any": condition}
    return {str(key): _listed(value) if key in LISTS else value for key, value in parts.items()}


def _listed(values: object) -> list[object]:
    return list(values) if isinstance(values, Iterable) and not isinstance(values, str | bytes) else [values]


def _cells_of(cells: NDArray[Any], items: NDArray[np.int64]) -> NDArray[Any]:
    found = cells.take(items, mode="clip")
    found[items >= len(cells)] = None
    return found


class _Column:
    def __init__(self, spec: ColumnSpec, cells: Any, position: int) -> None:
        self.spec = spec
        self._cells = cells
        self._position = position

    def matching(self, condition: object) -> NDArray[np.bool_]:
        parts, name = _plain(condition), self.spec.name
        if not parts or parts.keys() - {*BOUNDS, *LISTS}:
            raise InputError(
                f"where: a condition on {name} has a min, a max or both, as in {EXAMPLE}, or a list under "
                "any, all or not."
            )
        wanted = {folded(self._text(value)) for key in ("any", "all") for value in parts.get(key, ())}
        for text in map(self._text, parts.get("not", ())):
            if folded(text) in wanted:
                raise InputError(
                    f"where contradicts itself: it both asks for the {name} {text[:LONGEST_NAME]!r} and "
                    "leaves it out."
                )
        found = ~self._with_any(parts.get("not", ()))
        if "any" in parts:
            found &= self._with_any(parts["any"])
        if parts.keys() & BOUNDS:
            found &= self._within(parts)
        for text in {folded(self._text(value)) for value in parts.get("all", ())}:
            if found.any():
                found &= self._with_any([text])
        return found

    def unmatched(self, condition: object) -> list[str]:
        parts = _plain(condition)
        bounds = [self._text(parts[key]) for key in BOUNDS if parts.get(key) is not None]
        missing = [text for key in LISTS for text in self._missing(parts.get(key, ()))]
        return missing + (bounds if bounds and not self._within(parts).any() else [])

    def numbers(self, rule: str) -> NDArray[np.float64]:
        """For each item. Categories count if some of them are numbers."""
        if self.spec.kind != CATEGORY:
            return np.asarray(self._cells)
        if np.isnan(self._as_numbers).all():
            raise InputError(
                f"{rule}: {self.spec.name} holds categories and no numbers, so name some of them."
            )
        return np.asarray(np.append(self._as_numbers, np.nan)[self._cells.codes])

    @cached_property
    def shown(self) -> NDArray[Any]:
        """Each item's cell."""
        if self.spec.kind != CATEGORY:
            return np.asarray(self._cells)
        return np.asarray(np.array([*self._cells.categories, None], object)[self._cells.codes])

    @cached_property
    def groups(self) -> Groups:
        cells = pd.Categorical(self._cells)
        values = pd.Series(cells.categories)
        if self.spec.kind == CATEGORY and not self.spec.is_parent:  # products' keys may differ only in case
            values = values.map(lambda cell: entries(cell, self.spec.separators)).explode().dropna()
        entry = values.groupby(level=0).cumcount().to_numpy()
        of_cell = np.full((len(cells.categories) + 1, entry.max(initial=0) + 1), NO_GROUP)
        of_cell[values.index, entry] = (self._position << GROUP_BITS) + values.factorize()[0]
        return Groups(self._position, np.append(cells.codes, -1), of_cell)

    def _with_any(self, values: Iterable[object]) -> NDArray[np.bool_]:
        if self.spec.kind != CATEGORY:
            return np.isin(self._cells, [self._number(value) for value in values])
        found = np.zeros(len(self._cells.categories) + 1, bool)  # an empty cell's code is -1
        for text in map(self._text, values):
            found[self._cells_with(text)] = True
        return np.asarray(found[self._cells.codes])

    def _missing(self, condition: Iterable[object]) -> list[str]:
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

    def _within(self, bounds: Mapping[str, Any]) -> NDArray[np.bool_]:
        numbers = self.numbers("where")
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
        return np.asarray(pd.to_numeric(self._cells.categories, errors="coerce"), np.float64)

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
