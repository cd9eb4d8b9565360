"""A table of ratings -> ratings with the latest set aside as the test split."""

from collections.abc import Sequence

import numpy as np

from gpan.cleaning.rules import RULES
from gpan.core.event_table import CleaningSummary, EventTable
from gpan.ratings.config import RatingDataConfig
from gpan.ratings.log import RatingLog
from gpan.ratings.rows import Rows
from gpan.ratings.scale import stray_ratings

RATING_RULES = {"stray ratings": stray_ratings, **RULES}


def prepare(tables: Sequence[EventTable], config: RatingDataConfig, summary: CleaningSummary) -> RatingLog:
    """`tables` are the log and perhaps its ready-made test split, both cleaned."""
    log = RatingLog.of(tables[0].name, *map(rows_of, tables), order=config.split, max_share=config.max_share)
    return log.cleaned_as(summary)


def rows_of(table: EventTable) -> Rows:
    """The table's events. Without a rating column, each has the rating 1."""
    ratings = table.columns["rating"] if "rating" in table.columns else np.ones(len(table))
    ids = table.owner_texts(slice(None)), table.item_ids
    return Rows(*ids, table.owners, table.items, ratings, table.times, weight=table.columns.get("weight"))
