"""The users who asked to be erased, known only by salted hashes, and their removal from parsed events."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gpan.ingest.ids import Ids
from gpan.ingest.parsed import Parsed
from gpan.ingest.table import as_text

FORGOTTEN = "forgotten users"


def salted_hash(salt: str, user: str) -> str:
    """`7.0` is `7`, since an export with a gap in that column spells it so."""
    return hashlib.sha256(f"{salt}{user.removesuffix('.0')}".encode()).hexdigest()[:32]


@dataclass(frozen=True)
class Forgotten:
    """A set of user ids that can be tested and cannot be read."""

    hashes: tuple[str, ...] = ()
    salts: tuple[str, ...] = ()
    """Usually one. Two machines that each add the first user at the same time draw two."""

    def contains(self, users: Iterable[str]) -> NDArray[np.bool_]:
        hashes = set(self.hashes)
        found = (any(salted_hash(salt, user) in hashes for salt in self.salts) for user in users)
        return np.fromiter(found, bool)

    def removed_from(self, parsed: Parsed) -> Parsed:
        """Without their rows, and without the ids that only those rows had: the result may be cached."""
        owners = parsed.columns.get("user") or parsed.columns.get("session")
        if not (self.hashes and owners):
            return parsed
        is_forgotten = self.contains(text or "" for text in as_text(owners.values).to_pylist())
        if not is_forgotten.any():
            return parsed
        rows = is_forgotten[owners.codes]
        parsed.facts.counts[FORGOTTEN] = int(rows.sum())
        columns = parsed[~rows].columns
        for role, column in columns.items():
            if isinstance(column, Ids):
                used, codes = np.unique(column.codes, return_inverse=True)
                columns[role] = Ids(codes.astype(np.int32), column.values.take(used))
        return Parsed(columns, parsed.facts)
