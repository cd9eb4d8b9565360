"""Rows whose id is a database's or a tracker's mark for "missing"."""

import numpy as np

from gpan.cleaning.config import KEEP, CleaningConfig
from gpan.cleaning.events import EventTable, Finding

_MARKS = (
    "null",
    "(null)",
    "<null>",
    "none",
    "nan",
    "undefined",
    "(not set)",
    "(none)",
    "n/a",
    "#n/a",
    "<na>",
)
MARKS = sorted({spell(mark) for mark in _MARKS for spell in (str, str.upper, str.title)} | {"NaN", "\\N"})
"""`NA` and `0` are ids."""


def missing_ids(table: EventTable, config: CleaningConfig) -> Finding | None:
    if config.missing_ids == KEEP:
        return None
    rows, found = np.zeros(len(table), bool), []
    for role, ids, numbers in (
        (table.owner_role, table.owner_ids, table.owners),
        ("item", table.rows["item"].cat.categories, table.items),
    ):
        if (marked := ids.isin(MARKS)).any():
            rows |= marked[numbers]
            found += [f"the {role} is {mark!r}" for mark in ids[marked]]
    if not rows.any():
        return None
    return Finding(rows, f"{' or '.join(found)}, which is no id (data.missing_ids=keep takes it for one)")
