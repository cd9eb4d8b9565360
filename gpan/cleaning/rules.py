"""The cleaning rules, in the order in which they run, and the account of what they dropped."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from gpan.cleaning.bots import bots
from gpan.cleaning.config import CleaningConfig
from gpan.cleaning.duplicates import duplicates
from gpan.cleaning.events import EventTable, Finding
from gpan.cleaning.missing import missing_ids
from gpan.cleaning.times import stray_times
from gpan.core.errors import InputError

Rule = Callable[[EventTable, Any], Finding | None]

RULES: Mapping[str, Rule] = {
    "missing ids": missing_ids,
    "stray times": stray_times,
    "duplicates": duplicates,  # before bots, whose pace and counts they would change
    "bots": bots,
}


@dataclass(frozen=True)
class Cleaned:
    table: EventTable
    dropped: Mapping[str, int]
    """By rule, also where it dropped nothing."""
    notes: Mapping[str, str]


def clean(table: EventTable, config: CleaningConfig, rules: Mapping[str, Rule] = RULES) -> Cleaned:
    dropped, notes = dict.fromkeys(rules, 0), {}
    for name, rule in rules.items():
        if found := rule(table, config):
            if found.rows.all():
                raise InputError(f"{table.name} has no usable row: {found.note}.")
            table, dropped[name], notes[name] = table.without(found.rows), int(found.rows.sum()), found.note
    return Cleaned(table, dropped, notes)
