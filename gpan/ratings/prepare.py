"""A table of ratings -> ratings with the latest set aside as the test split."""

from collections.abc import Sequence
from dataclasses import replace

from gpan.cleaning.rules import RULES
from gpan.core.event_table import CleaningSummary, EventTable
from gpan.ratings.config import RatingDataConfig
from gpan.ratings.log import RatingLog
from gpan.ratings.rows import Rows
from gpan.ratings.scale import stray_ratings

RATING_RULES = {"stray ratings": stray_ratings, **RULES}


def prepare(tables: Sequence[EventTable], config: RatingDataConfig, summary: CleaningSummary) -> RatingLog:
    """`tables` are the log and perhaps its ready-made test split, both cleaned."""
    log = RatingLog.of(tables[0].name, *map(_rows, tables), order=config.split, max_share=config.max_share)
    dropped, notes = {**summary.dropped, **log.dropped}, {**summary.notes, **log.notes}
    return replace(log, dropped=dropped, notes=notes, raw=True, cleaned=summary.cleaning_reasons)


def _rows(table: EventTable) -> Rows:
    ids = table.owner_texts(slice(None)), table.item_ids
    return Rows(*ids, table.owners, table.items, table.columns["rating"], table.times)
