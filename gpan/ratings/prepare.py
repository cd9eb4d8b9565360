"""A raw table of ratings -> cleaned ratings, with the latest set aside as the test part."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from gpan.cleaning.events import EventTable
from gpan.cleaning.rules import RULES, clean
from gpan.ratings.config import RatingDataConfig
from gpan.ratings.data import RatingLog
from gpan.ratings.rows import Rows
from gpan.ratings.scale import stray_ratings

_RULES = {"stray ratings": stray_ratings, **RULES}


def prepare(
    table: EventTable,
    config: RatingDataConfig,
    test: EventTable | None,
    dropped: Mapping[str, int],
    notes: Mapping[str, str],
) -> RatingLog:
    dropped, notes, parts = Counter(dropped), dict(notes), []
    for given in [table] if test is None else [table, test]:
        cleaned = clean(given, config, _RULES)
        dropped.update(cleaned.dropped)
        notes |= {"test " * (given is test) + rule: note for rule, note in cleaned.notes.items()}
        parts.append(_rows(cleaned.table))
    log = RatingLog.of(table.name, *parts, order=config.split, max_share=config.max_share)
    dropped.update(log.dropped)
    return replace(log, dropped=dropped, notes={**notes, **log.notes}, raw=True, cleaned=tuple(_RULES))


def _rows(table: EventTable) -> Rows:
    ids = table.owner_ids.to_numpy(object), table.rows["item"].cat.categories.to_numpy(object)
    user, item = table.owners.astype("int32"), table.items.astype("int32")
    return Rows(*ids, user, item, table.rows["rating"].to_numpy(), table.times)
