"""Ids, which stay the text that they were written as, and are held as numbers."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import compress
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from gpan.core.dataset import UNKNOWN, Vocabulary
from gpan.core.errors import InputError
from gpan.core.sorting import last_indices
from gpan.ingest.names import GUEST_IDS
from gpan.ingest.table import BadCell, Column, Flags, as_text, encode, flags, is_missing, matches, tidy

_LOST_DIGITS = "is an id that was stored as a decimal number and lost digits. Export the column as text."
_UNDECODED = "is not in the encoding that the file was read in. Name it, as in --columns encoding=cp1252."


@dataclass(frozen=True)
class Ids:
    codes: NDArray[np.int32]
    values: Column
    """What the codes stand for: text, or integers that spell the same. Only `joined` makes them distinct."""

    def __getitem__(self, rows: Flags | slice) -> Self:
        return type(self)(self.codes[rows], self.values)

    @classmethod
    def parse(cls, column: Column, marks_are_ids: bool) -> tuple[Self, Flags]:
        """The ids, and which cells have none. Spaces around an id go; `007` and `7` stay two ids."""
        if column.type == pa.float32() and (lost := np.abs(np.asarray(column)) > 2**24).any():
            raise BadCell(lost, _LOST_DIGITS)
        column = _narrowed(column if pa.types.is_integer(column.type) else as_text(column))
        codes, values = _distinct(column)
        if values.type == pa.int64() and not values.null_count:
            return cls(codes, values), np.zeros(len(codes), bool)
        values = tidy(values)
        for mark, pattern, problem in (
            ("+", r"^-?\d([.,]\d+)?[eE]\+\d\d$", _LOST_DIGITS),
            ("\ufffd", "\ufffd", _UNDECODED),
        ):
            if pc.any(pc.match_substring(values, mark)).as_py() and (bad := matches(values, pattern)).any():
                raise BadCell(bad[codes], problem)
        missing = flags(pc.equal(values, "")) if marks_are_ids else is_missing(values)
        return cls(codes, pc.if_else(missing, None, values)), missing[codes]

    @classmethod
    def joined(cls, parts: list[Self]) -> Self:
        """End to end, and numbered anew. It empties `parts`, to free them one by one."""
        values = [_narrowed(part.values) for part in parts]
        if len({own.type for own in values}) > 1:
            values = [own.cast(pa.string()) for own in values]
        numbers, distinct = _distinct(pa.concat_arrays(values))
        codes, row, first = np.empty(sum(len(part.codes) for part in parts), np.int32), 0, 0
        while parts:
            part = parts.pop(0)
            numbers[first:].take(part.codes, out=codes[row : row + len(part.codes)], mode="clip")
            row, first = row + len(part.codes), first + len(part.values)
        return cls(codes, distinct)

    @property
    def missing(self) -> Flags:
        return flags(self.values.is_null())[self.codes]

    def without_points(self) -> Self:
        """`7` for `7.0` where every id ends so: one gap makes pandas write a column of integers that way."""
        filled = self.values.drop_null()
        quick_then_all = (matches(part, r"^\d+\.0$").all() for part in (filled[:9], filled))
        if filled.type != pa.string() or not all(quick_then_all):
            return self
        return type(self)(self.codes, pc.replace_substring(self.values, ".0", ""))


def id_texts(column: Column, *, marks_are_ids: bool) -> NDArray[np.object_]:
    """A column of another file, read as a log's ids are, with "" for a missing one."""
    ids = Ids.parse(column, marks_are_ids)[0].without_points()
    return np.asarray(as_text(ids.values).to_numpy(zero_copy_only=False)[ids.codes])


def count_known(ids: Iterable[str], known: Vocabulary) -> int:
    """How many distinct `ids` are `known`."""
    return int((known.encode(list(set(ids))) != UNKNOWN).sum())


def check_zeros(name: str, ids: Sequence[str], known: Vocabulary) -> None:
    """Refuse `ids` of which an unknown one is a `known` one without its leading zeros."""
    unknown = set(compress(ids, known.encode(ids) == UNKNOWN))
    for item in known.ids if unknown else ():
        if item.startswith("0") and item.lstrip("0") in unknown:
            raise InputError(
                f"{name} has the id {item.lstrip('0')!r}, and the model has {item!r}: it seems to have "
                "lost its leading zeros. Read or export its ids as text."
            )


def guest_ids(users: Ids) -> Flags:
    """Which of the values stand for all guests: such as `0`, where it has far more rows than a person."""
    names = pc.ascii_lower(as_text(users.values))
    marked = flags(pc.is_in(names, pa.array(GUEST_IDS)))
    if not marked.any():
        return marked
    rows = np.bincount(users.codes, minlength=len(names))
    people = rows[~marked & (rows > 0) & flags(users.values.is_valid())]
    if not len(people):
        return np.zeros_like(marked)
    # Where users are numbered from 0, the first may well be the busiest.
    is_first = matches(names, "^0+$") & matches(names, "^0*1$").any()
    return marked & (rows > np.where(is_first, 2 * people.max(), 3 * np.median(people)).clip(min=10))


def sessions_of_users(sessions: Ids, users: Ids, visitors: bool) -> Ids | None:
    """`user/session` ids where each user counts sessions from 1; None where a session id is enough.

    Somebody who signs in midway has two user ids in one session, so only more than that is a sign.
    The ids of `visitors` outlast signing in, so any two of them are two sessions.
    """
    one = np.zeros(len(sessions.values), np.int32)
    one[sessions.codes] = users.codes
    other = users.codes != one[sessions.codes]
    pairs = (sessions.codes[other].astype(np.int64) << 32) + users.codes[other]
    if len(np.unique(pairs)) <= (0 if visitors and not users.values.null_count else len(one)):
        return None
    codes, distinct = encode(pa.array((sessions.codes.astype(np.int64) << 32) + users.codes))
    session, user = np.divmod(distinct.to_numpy(), 1 << 32)
    names = as_text(users.values).take(user), sessions.values.cast(pa.string()).take(session)
    return Ids(codes, pc.binary_join_element_wise(*names, "/"))


def _narrowed(column: Column) -> Column:
    """As 64-bit integers, which are far faster, if they spell exactly the same. `007` does not."""
    with suppress(pa.ArrowInvalid):
        column[:100].cast(pa.int64())
        numbers = column.cast(pa.int64())
        if column.type != pa.string():
            return numbers
        # Whatever else casts is longer than its number's own spelling, or starts with a sign or a zero.
        _, offsets, data = column.buffers()
        letters, starts = np.frombuffer(data or b"0", np.uint8), np.frombuffer(offsets, np.int32)
        starts = starts[column.offset : column.offset + len(column) + 1]
        odd = np.flatnonzero(letters.take(starts[:-1], mode="clip") <= ord("0"))
        return column if (starts[odd + 1] - starts[odd] > 1).any() else numbers
    return column if column.type == pa.string() else as_text(column)


def _distinct(values: Column) -> tuple[NDArray[np.int32], Column]:
    """As `encode`, in some order. Where ids lie close together, a plain table does a hash table's work."""
    if values.type != pa.int64() or values.null_count or not len(values):
        return encode(values)
    (low, high), numbers = pc.min_max(values).as_py().values(), values.to_numpy()
    if high - low > 4 * len(values):
        codes, distinct = pd.factorize(numbers)
        return codes.astype(np.int32), pa.array(distinct)
    offsets = numbers - low
    last = last_indices(offsets, high - low + 1)
    places = np.sort(last[last >= 0])
    return last_indices(offsets[places], len(last)).take(offsets), pa.array(numbers[places])
