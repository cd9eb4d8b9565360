"""The cleaning rules, in the order in which they run, and the account of what they dropped."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from gpan.cleaning.bots import bots
from gpan.cleaning.config import CleaningConfig
from gpan.cleaning.duplicates import duplicates
from gpan.cleaning.events import EventTable, Finding
from gpan.cleaning.times import stray_times
from gpan.core.errors import InputError

Rule = Callable[[EventTable, Any], Finding | None]

RULES: Mapping[str, Rule] = {
    "stray times": stray_times,
    "duplicates": duplicates,  # before bots, whose pace and counts they would change
    "bots": bots,
}


@dataclass(frozen=True)
class Account:
    """What reading and cleaning made of a log's rows."""

    dropped: Mapping[str, int] = field(default_factory=dict)
    notes: Mapping[str, str] = field(default_factory=dict)
    dirt: tuple[str, ...] = ()
    """The reasons for dropping a row that mean something is wrong with it."""


def clean(
    table: EventTable, config: CleaningConfig, rules: Mapping[str, Rule] = RULES
) -> tuple[dict[str, int], dict[str, str]]:
    """Sort `table` by time and drop its dirt. Returns the rows that each rule dropped, and notes on them."""
    dropped, notes = dict.fromkeys(rules, 0), {}
    table.sort_by_time()
    for name, rule in rules.items():
        if found := rule(table, config):
            if found.rows.all():
                raise InputError(f"{table.name} has no usable row: {found.note}.")
            dropped[name], notes[name] = int(found.rows.sum()), found.note
            table.keep(~found.rows)
    return dropped, notes
