"""What the tasks share whose queries are users."""

from collections.abc import Sequence
from typing import Any

import pandas as pd
from numpy.typing import NDArray

from gpan.core.dataset import UNKNOWN, S
from gpan.core.errors import InputError
from gpan.core.event_table import EventTable
from gpan.core.task import M, TableQueries, Task, Vocabularies
from gpan.ratings.prepare import RATING_RULES


class UserTask(Task[S, M]):
    """A task that recommends for users, whom a query names by their id."""

    exclude_seen = True
    cleaning_rules = RATING_RULES
    query_columns = "users"

    def parse_query(self, vocabularies: Vocabularies, words: Sequence[str]) -> str | list[str]:
        """One id is a user's. Several are the items of a new user."""
        users, items = ((vocabularies[side].encode(words) != UNKNOWN).any() for side in ("users", "items"))
        if len(words) > 1 and users and not items:
            raise InputError("Give one user. For several, give --input and --output.")
        return list(words) if len(words) > 1 else words[0]

    def queries_in(self, table: EventTable, named: NDArray[Any], config: Any) -> TableQueries:
        users = pd.Index(table.owner_texts(named), dtype="str", name="user")
        return TableQueries(users, lambda rows: users[rows].tolist())

    def example_queries(self, vocabularies: Vocabularies, count: int) -> list[Any]:
        return list(vocabularies["users"].ids[:count])
