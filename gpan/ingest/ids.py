"""Ids, which stay the text that they were written as."""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from gpan.ingest.table import SAMPLE, Column, as_text, encode, flags, matches, refuse, tidy

_ROUNDED = r"^-?\d([.,]\d+)?[eE]\+\d\d$"
_LOST_DIGITS = "is an id that was stored as a decimal number and lost digits. Export the column as text."
# Another script, or UTF-8, read as Windows-1252: accents in a row, or signs that no Western word has.
_GARBLED = (
    r"[^\x00-\x7f]{3}|^[^\x00-\x7f]{2}$|[ÂÃ][^\x00-\x7fÀ-ÿ]"
    r"|[\x{80}-\x{9f}ƒ†‡\x{2c6}‰\x{2dc}Ÿ¤¦¨¬¯¶\xb8]|[£¥±³¹¾][a-zà-ÿ]"
)


def parse_ids(column: Column) -> Column:
    """The ids as a dictionary array of text.

    Spaces around an id go; nothing else changes, so `007` and `7` are two ids and `NA` is one.
    """
    if column.type == pa.int64() and not column.null_count:
        codes, ids = _encode_integers(column)
        return pa.DictionaryArray.from_arrays(codes, ids.cast(pa.string()), safe=False)
    if column.type == pa.float32():
        refuse(np.abs(np.asarray(column)) > 2**24, _LOST_DIGITS)
    codes, written = encode(as_text(column))
    ids = tidy(written)
    if not ids.equals(written):
        merged, ids = encode(ids)
        codes = merged[codes]
    if (gaps := flags(pc.equal(ids, ""))).any():
        refuse(gaps[codes], "is no id.")
    if pc.any(pc.match_substring(ids, "+")).as_py():
        refuse(matches(ids, _ROUNDED)[codes], _LOST_DIGITS)
    return pa.DictionaryArray.from_arrays(codes, ids.cast(pa.string()), safe=False)


def check_letters(column: Column, assumed: str | None) -> None:
    """Refuse ids that did not survive their file's encoding. `assumed` is one that nobody vouched for."""
    if not pa.types.is_integer(column.type):
        refuse(
            matches(tidy(column), _GARBLED if assumed else "\ufffd"),
            f"is garbled when read as {assumed or 'the given encoding'}. Save the whole file as UTF-8, or "
            "give its encoding, as in --columns encoding=cp1251 (or utf-8, cp1252, shift_jis, gbk).",
        )


def without_points(column: Column) -> Column:
    """`7` for `7.0` where every id ends so: one gap makes pandas write a column of integers that way."""
    if not (pa.types.is_string(column.type) or pa.types.is_large_string(column.type)):
        return column
    if all(matches(tidy(part), r"^(\d+\.0)?$").all() for part in (column[:SAMPLE], column)):
        return pc.replace_substring(column, ".0", "")
    return column


def _encode_integers(column: Column) -> tuple[NDArray[np.int32], Column]:
    """Ids from a counter lie close together, and then a plain table does the work of a hash table."""
    low, high = pc.min_max(column).as_py().values()
    if high - low > 2 * len(column):
        return encode(column)
    pieces = [piece.to_numpy() for piece in column.chunks]
    seen = np.zeros(high - low + 1, bool)
    for piece in pieces:
        seen[piece - low] = True
    numbers = np.cumsum(seen, dtype=np.int32) - 1
    return np.concatenate([numbers[piece - low] for piece in pieces]), pa.array(np.flatnonzero(seen) + low)


def sessions_of_users(sessions: Column, users: Column, visitors: bool) -> Column | None:
    """`user/session` ids where each user counts sessions from 1; None where a session id is enough.

    Somebody who signs in midway has two user ids in one session, so only more than that is a sign.
    The ids of `visitors` outlast signing in, so any two of them are two sessions.
    """
    user, names = encode(users if users.type == pa.int64() and not users.null_count else tidy(users))
    session: NDArray[Any] = sessions.indices.to_numpy()
    one = np.zeros(len(sessions.dictionary), user.dtype)
    one[session] = user
    other = user != one[session]
    allowed = 0 if visitors and not pc.any(pc.equal(as_text(names), "")).as_py() else len(one)
    if len(pd.unique(session[other].astype(np.int64) * len(names) + user[other])) <= allowed:
        return None
    return parse_ids(pc.binary_join_element_wise(names.take(user).cast(pa.string()), as_text(sessions), "/"))
