"""The cleaning rules, in the order in which they run, and the account of what they dropped."""

from collections.abc import Mapping

from gpan.core.errors import InputError
from gpan.events.cleaning.bots import bots
from gpan.events.cleaning.config import CleaningConfig
from gpan.events.cleaning.duplicates import duplicates, echoes
from gpan.events.cleaning.times import stray_times
from gpan.events.events import Events, Rule

RULES: Mapping[str, Rule] = {
    "stray times": stray_times,
    "duplicates": duplicates,
    "echoes": echoes,
    "bots": bots,  # last, since copies would change their pace and counts
}


def clean(
    table: Events, config: CleaningConfig, rules: Mapping[str, Rule] = RULES
) -> tuple[dict[str, int], dict[str, str]]:
    """Sort `table` by time and drop its bad rows. Returns how many each rule dropped, and notes on them."""
    dropped, notes = dict.fromkeys(rules, 0), {}
    table.sort_by_time()
    for name, rule in rules.items():
        if found := rule(table, config):
            if found.rows.all():
                raise InputError(f"{table.name} has no usable row: {found.note}.")
            dropped[name], notes[name] = int(found.rows.sum()), found.note
            table.keep(~found.rows)
    return dropped, notes
