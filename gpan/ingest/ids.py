"""Ids, which stay the text that they were written as."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from gpan.ingest.table import Column, as_text, encode, flags, matches, refuse, tidy

_ROUNDED = r"^-?\d([.,]\d+)?[eE]\+\d\d$"


def parse_ids(column: Column) -> pd.Categorical:
    """Spaces around an id go; nothing else changes, so `007` and `7` are two ids and `NA` is one."""
    plain = pa.types.is_integer(column.type) and not column.null_count
    codes, written = encode(column if plain else as_text(column))
    ids = tidy(written)
    if not ids.equals(as_text(written)):
        merged, ids = encode(ids)
        codes = merged[codes]
    if (gaps := flags(pc.equal(ids, ""))).any():
        refuse(gaps[codes], "is no id.")
    if pc.any(pc.match_substring(ids, "+")).as_py():
        refuse(
            matches(ids, _ROUNDED)[codes],
            "is an id that was stored as a decimal number and lost digits. Export the column as text.",
        )
    return pd.Categorical.from_codes(codes, pd.Index(pd.array(ids, dtype="str")), validate=False)


def sessions_of_users(sessions: pd.Categorical, users: Column) -> pd.Categorical | None:
    """`user/session` ids where each user counts sessions from 1; None where a session id is enough.

    Somebody who signs in midway has two user ids in one session, so only more than that is a sign.
    """
    codes, names = encode(tidy(users))
    first = np.zeros(len(sessions.categories), codes.dtype)
    first[sessions.codes] = codes
    other = codes != first[sessions.codes]
    further = pd.unique(sessions.codes[other].astype(np.int64) * len(names) + codes[other])
    if len(further) <= len(first):
        return None
    own = pa.array(sessions.categories).take(sessions.codes).cast(pa.string())
    return parse_ids(pc.binary_join_element_wise(names.take(codes).cast(pa.string()), own, "/"))
