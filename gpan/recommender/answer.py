"""The rows that a recommender answers with: arrays for the server, and a DataFrame for Python."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, cast

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray
from pandas.api.internals import create_dataframe_from_blocks

Rows = dict[str, NDArray[Any]]
"""By column: query, rank, item, score and fallback, and then any others. In order of query and rank."""
Unknown = dict[str, Any]
"""By argument, the ids that the model does not know. `where` has the values that no item has, by column."""
KEPT_UNKNOWN = 100
"""A frame keeps this many ids of each argument, since pandas copies `attrs` in every operation."""

_TEXT = pd.StringDtype("pyarrow", np.nan)


def rows_of(*columns: NDArray[Any]) -> Rows:
    """From the five columns that every answer has."""
    return dict(zip(("query", "rank", "item", "score", "fallback"), columns, strict=True))


def with_fields(
    rows: Rows, fields: Mapping[str, Callable[[NDArray[np.int64]], NDArray[Any]]], items: NDArray[np.int64]
) -> Rows:
    """With the cells of the rows' `items`. A field with the name of an answer's column gets a prefix."""
    for name, cells_of in fields.items():
        rows[f"item_{name}" if name in rows or name in ("session", "user") else name] = cells_of(items)
    return rows


def as_frame(rows: Rows, unknown: Mapping[str, Any]) -> pd.DataFrame:
    """Built from blocks, since the DataFrame constructor takes longer than scoring one session does."""
    blocks = [
        (_texts(column) if column.dtype == object else column[None], np.array([place]))
        for place, column in enumerate(rows.values())
    ]
    names = _index_of(tuple(rows)).view()
    frame = cast(
        pd.DataFrame,
        create_dataframe_from_blocks(blocks, pd.RangeIndex.from_range(range(len(rows["query"]))), names),
    )
    found = {name: ids if name == "where" else ids[:KEPT_UNKNOWN] for name, ids in unknown.items() if ids}
    if found:
        frame.attrs["unknown"] = found
    return frame


def _texts(column: NDArray[np.object_]) -> Any:
    """As `pd.array`, which first checks each value."""
    return cast(Any, _TEXT).__from_arrow__(pa.array(column.tolist(), pa.large_string(), from_pandas=True))


@lru_cache
def _index_of(names: tuple[str, ...]) -> "pd.Index[str]":
    return pd.Index(names)
