"""Data as models see it: integer tensors, and the vocabularies that lead back to the user's ids."""

import copy
import hashlib
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from itertools import accumulate, repeat
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpan.core.sorting import CHUNK_SIZE

UNKNOWN = -1
NO_TIME = int(np.iinfo(np.int64).min)
CPU = torch.device("cpu")
FEATURE_COLUMNS = "feature_columns"
"""The key of a dataset's `sizes` that counts the item table's columns."""
Ids = Sequence[str] | NDArray[Any]


class Vocabulary:
    """The ids that a model knows. An id's number is its position, and ties go to the lower number."""

    def __init__(self, ids: Iterable[str]) -> None:
        self.ids: NDArray[np.object_] = np.array(list(ids), dtype=object)

    @classmethod
    def shuffled(cls, ids: Iterable[str]) -> Self:
        """Distinct `ids` in a fixed pseudo-random order, so that ties favour neither old nor popular ids."""
        given = np.array(list(ids), dtype=object)
        return cls(given[np.argsort(pd.util.hash_array(given, hash_key="gpan.tie.order.1"), kind="stable")])

    def followed_by(self, ids: Ids) -> Self:
        """These ids, and then those of the distinct `ids` that are not among them."""
        if not len(ids):
            return self
        new = np.asarray(ids, object)[self.encode(ids) == UNKNOWN]
        longer = copy.copy(self)
        longer.ids = np.append(self.ids, new)
        longer._numbers = self._numbers | dict(zip(new, range(len(self), len(longer)), strict=True))
        return longer

    def __len__(self) -> int:
        return len(self.ids)

    def encode(self, ids: Ids) -> NDArray[np.int64]:
        """Each id's number, or UNKNOWN."""
        return np.fromiter(map(self._numbers.get, ids, repeat(UNKNOWN)), np.int64, len(ids))

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return dict(zip(self.ids, range(len(self.ids)), strict=True))

    def __getstate__(self) -> dict[str, Any]:
        return {"ids": self.ids}

    def extend(self, ids: Ids) -> tuple[NDArray[np.int64], NDArray[np.object_]]:
        """Each id's number, where unknown ids are numbered on from the last known one; and those ids."""
        numbers = self.encode(ids)
        unknown = np.flatnonzero(numbers == UNKNOWN)
        if not len(unknown):
            return numbers, self.ids[:0]
        codes, more = pd.factorize(np.array(ids, dtype=object)[unknown])
        numbers[unknown] = len(self) + codes
        return numbers, more


@dataclass(frozen=True)
class Tensors:
    """A record of tensors that moves between devices as one."""

    def to(self, device: torch.device) -> Self:
        """The record on `device`. A copy to a GPU does not make the host wait."""
        return self.map(
            lambda own: own if own.device == device else own.to(device, None, device.type == "cuda")
        )

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        """With each of its `tensors` changed, in their order."""
        changed: dict[str, Any] = {}
        for name, value in vars(self).items():
            if isinstance(value, Tensors | Tensor):
                new = value.map(change) if isinstance(value, Tensors) else change(value)
                if new is not value:
                    changed[name] = new
        return replace(self, **changed) if changed else self

    def __getstate__(self) -> tuple[dict[str, Any], dict[str, NDArray[Any]]]:
        """With its tensors as arrays, since Ray's object store shares those, where it copies tensors."""
        state = vars(self)
        arrays = {name: own.numpy() for name, own in state.items() if isinstance(own, Tensor) and own.is_cpu}
        return {name: own for name, own in state.items() if name not in arrays}, arrays

    def __setstate__(self, state: tuple[dict[str, Any], dict[str, NDArray[Any]]]) -> None:
        with warnings.catch_warnings(action="ignore"):  # that Ray's arrays must not be written
            vars(self).update(state[0], **{name: torch.from_numpy(own) for name, own in state[1].items()})

    def tensors(self) -> Iterator[Tensor]:
        """Its own, and those of the records that it holds."""
        for value in vars(self).values():
            if isinstance(value, Tensors):
                yield from value.tensors()
            elif isinstance(value, Tensor):
                yield value


@dataclass(frozen=True)
class Queries(Tensors):
    """Lists of ids' numbers, held as offsets: query i is `values[start[i]:end[i]]`, and may be empty.

    A large log's are 32-bit. What is read from them is 64-bit, as torch's indexing needs.
    """

    values: Tensor
    start: Tensor
    end: Tensor
    _: KW_ONLY
    time: Tensor | None = None
    """Beside `values`: int64 nanoseconds, or NO_TIME."""
    type: Tensor | None = None
    """Beside `values`: the event type's number, the most frequent type first; or UNKNOWN."""
    moment: Tensor | None = None
    """Beside `values`: equal for neighbours that are one set, such as the lines of an order; or UNKNOWN."""
    earlier: "Queries | None" = None
    """For each query, the events of its visitor's earlier sessions, oldest first."""

    per_event: ClassVar[tuple[str, ...]] = ("values", "time", "type", "moment")

    @classmethod
    def of(cls, numbers: NDArray[np.int64], lengths: Iterable[int]) -> Self:
        """Build from concatenated queries and their lengths."""
        edges = np.fromiter(accumulate(lengths, initial=0), np.int64)
        return cls(*map(torch.from_numpy, (numbers, edges[:-1], edges[1:])))

    def known(self, vocabulary_size: int) -> Self:
        """Without the numbers past the vocabulary, which `Vocabulary.extend` gives to unknown ids."""
        values = self.values.cpu().numpy()
        if len(values) <= 64 * len(self) and values.max(initial=-1) < vocabulary_size:
            return self
        return self.only(values.take(self.positions()[1]) < vocabulary_size)

    def only(self, keep: NDArray[np.bool_]) -> Self:
        """With just those of its `entries` that `keep` flags."""
        if keep.all():
            return self
        query, position, _ = self.positions()
        kept = torch.from_numpy(position[keep]).to(self.values.device)
        edges = torch.from_numpy(query[keep].searchsorted(np.arange(len(self) + 1))).to(kept.device)
        columns = {name: getattr(self, name) for name in self.per_event}
        columns = {name: column[kept] for name, column in columns.items() if column is not None}
        return replace(self, start=edges[:-1], end=edges[1:], **columns)

    def __len__(self) -> int:
        return self.start.shape[0]

    def __getitem__(self, index: slice | Tensor) -> Self:
        if isinstance(index, slice) and index.indices(len(self)) == (0, len(self), 1):
            return self
        earlier = None if self.earlier is None else self.earlier[index]
        return replace(self, start=self.start[index], end=self.end[index], earlier=earlier)

    @property
    def is_empty(self) -> NDArray[np.bool_]:
        """For each query."""
        return np.asarray(self.start.cpu().numpy() == self.end.cpu().numpy())

    @property
    def lengths(self) -> Tensor:
        return (self.end - self.start).long()

    def last(self, count: int) -> Self:
        """Each query cut to its last `count` entries."""
        if self.values.shape[0] <= count:
            return self
        return replace(self, start=torch.maximum(self.start, self.end - count))

    def entries(self) -> tuple[Tensor, Tensor, Tensor]:
        """For every entry, query by query: its query, its value, and how many entries follow it there."""
        query, value, back = (
            torch.from_numpy(column).to(self.values.device) for column in self.host_entries()
        )
        return query, value, back

    def host_entries(self) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]]:
        """`entries` as NumPy arrays."""
        query, position, back = self.positions()
        return query, self.values.cpu().numpy().take(position).astype(np.int64), back

    def positions(self) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]]:
        """As `host_entries`, with each entry's position in `values` in place of its value."""
        start, end = self.start.numpy(force=True), self.end.numpy(force=True)
        if len(end) == 1:
            first, last = start.item(), end.item() - 1
            return (
                np.zeros(last + 1 - first, np.int64),
                np.arange(first, last + 1),
                np.arange(last - first, -1, -1),
            )
        lengths = end - start
        query = np.arange(len(end)).repeat(lengths)
        back = (lengths.cumsum() - 1).repeat(lengths) - np.arange(len(query))
        return query, (end - 1).repeat(lengths) - back, back


@dataclass(frozen=True)
class Split(Tensors):
    """The examples of training, validation or test. Each task has its own kind."""

    numbered: ClassVar[tuple[str, ...]] = ()
    """The fields that hold a vocabulary's numbers."""

    def __len__(self) -> int:
        raise NotImplementedError

    def time_order(self) -> Tensor:
        """[examples] of training: each one's place in the order that the log is split in."""
        return torch.arange(len(self))

    def digest(self) -> str:
        """A fingerprint of which examples these are, whatever the vocabulary."""
        columns = (column for name, column in vars(self).items() if name not in self.numbered)
        return fingerprint(*(column.numpy() for column in columns if isinstance(column, Tensor)))


S = TypeVar("S", bound=Split)


@dataclass(frozen=True, repr=False)
class DataReport:
    """What was read, dropped and split."""

    task: str
    source: str
    fingerprint: str
    rows: int
    dropped: Mapping[str, int]
    items: int
    examples: Mapping[str, int]
    notes: Mapping[str, str] = field(default_factory=dict)
    cleaned: Mapping[str, int] = field(default_factory=dict)
    """For a user's own log: the rows that each cleaning rule dropped, also where that is none."""
    repeats: float = 0.0
    """The share of the latest examples that return to an item of their session, or of ratings given anew."""

    def __repr__(self) -> str:
        examples = ", ".join(f"{count:,} {name}" for name, count in self.examples.items())
        dropped = f"{sum(self.dropped.values()):,} of {self.rows:,} rows dropped"
        return (
            f"<DataReport {self.source}: {self.task}, {self.items:,} items, examples {examples}; {dropped}>"
        )


@dataclass(frozen=True)
class ItemFeatures:
    """What an item table says of each item, in the vocabulary's order. It stays on the CPU.

    The items that training had come first. The others are unseen: only the table lists them.
    """

    values: Tensor
    """fp16 [items, width]: the table's columns side by side, each a unit vector, or 0 for an empty cell."""
    widths: tuple[int, ...]
    """Of the columns."""
    added: int = 0
    """How many items, at the end, were added after training."""
    kinds: tuple[int, ...] = ()
    """The columns that may say what kind of thing an item is."""
    origin: object = field(default_factory=object, compare=False, repr=False)
    """Features with the same one differ only in their `added` items."""

    def __len__(self) -> int:
        return len(self.values)


@dataclass(frozen=True)
class Dataset(Generic[S]):
    """One split of the data. `sizes` is all that a model needs of it to allocate its tensors."""

    train: S
    val: S | None
    test: S | None
    vocabularies: Mapping[str, Vocabulary]
    sizes: Mapping[str, int]
    report: DataReport
    features: ItemFeatures | None = None
    """With an item table, the vocabulary of items goes on past `sizes["items"]`, with the unseen ones."""

    def without_test(self) -> Self:
        return replace(self, test=None)


def fingerprint(*arrays: NDArray[Any] | tuple[NDArray[Any], NDArray[Any]]) -> str:
    """A digest of numeric arrays. A pair stands for `values[codes]`, which is then never held whole.

    Give ids as `(hash_ids(ids), codes)`, so that their numbering cannot matter.
    """
    digest = hashlib.sha256()
    for array in arrays:
        values, codes = array if isinstance(array, tuple) else (None, array)
        digest.update(len(codes).to_bytes(8, "little"))
        for chunk in (codes[at : at + CHUNK_SIZE] for at in range(0, len(codes), CHUNK_SIZE)):
            digest.update(np.ascontiguousarray(chunk if values is None else values.take(chunk)).data)
    return digest.hexdigest()[:16]


def digest_of_texts(*texts: str) -> str:
    """One fingerprint for several."""
    return fingerprint(hash_ids(np.array(texts, object)))


def hash_ids(ids: NDArray[np.object_]) -> NDArray[np.uint64]:
    """A 64-bit hash of each id, the same in every process."""
    return pd.util.hash_array(ids, categorize=False)


def splitmix64(numbers: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """SplitMix64's output function, written out so that no library's upgrade can move a split."""
    numbers = (numbers ^ (numbers >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    numbers = (numbers ^ (numbers >> 27)) * np.uint64(0x94D049BB133111EB)
    return numbers ^ (numbers >> np.uint64(31))
