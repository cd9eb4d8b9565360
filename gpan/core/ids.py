"""Checks the ids that callers pass to a saved model, and turns them into text."""

from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

import pandas as pd

from gpan.core.errors import InputError


def as_list(values: Iterable[Any], what: str) -> list[Any]:
    """`values` as a list. Strings, mappings and frames are refused; `what` names the argument."""
    if isinstance(values, list):
        return values
    if isinstance(values, str | bytes | Mapping | pd.DataFrame) or not isinstance(values, Iterable):
        raise InputError(f"{what} must be a list, not {type(values).__name__}.")
    return list(values)


def as_ids(ids: Iterable[Any], what: str) -> list[str]:
    """`ids` as a list of stripped strings; `what` names the argument in an error."""
    return [value.strip() if isinstance(value, str) else _number_text(value) for value in as_list(ids, what)]


def _number_text(value: object) -> str:
    """7 and 7.0 are both "7": pandas turns a column of integers into floats at the first gap."""
    if not isinstance(value, Real) or isinstance(value, bool) or value != value:
        raise InputError(f"An id must be text or a number, not {value!r}.")
    return str(value).removesuffix(".0")


Columns = str | Mapping[str, str | int | None] | None
"""Which column has which role: `"session=visit,item=sku"`, or the same as a dict."""


def columns_text(columns: Columns) -> str | None:
    """`columns` as `--columns` spells it."""
    if isinstance(columns, Mapping):
        if any("," in str(name) for name in columns.values()):
            raise InputError("A column whose name has a comma must be given by its number, from 1.")
        return ",".join(f"{role}={name}" for role, name in columns.items())
    if not isinstance(columns, str | None):
        raise InputError(f"columns must be text or a dict such as {{'item': 'sku'}}, not {columns!r}.")
    return columns
