"""`--items` as users give it -> the catalogue of a log's items."""

from dataclasses import replace
from pathlib import Path

import pandas as pd

from gpan.core.dataset import Vocabulary
from gpan.core.errors import InputError
from gpan.core.migrations import FORMAT
from gpan.events.log import Log
from gpan.ingest.events import Data
from gpan.ingest.item_table import DROPPED, read_item_table
from gpan.ingest.names import Choice
from gpan.items.catalogue import ItemCatalogue


def load_items(
    items: Data | None, log: Log, data: Data, columns: str | None, rules: int = FORMAT
) -> ItemCatalogue | None:
    """Read the item table, if there is one, for the `log` that was read from `data`."""
    if items is None:
        return None
    paths = [Path(given) for given in (_checked(items), data) if not isinstance(given, pd.DataFrame)]
    is_the_log = items is data or (len(paths) == 2 and paths[0] == paths[1])
    table = read_item_table(items, Vocabulary(log.rows.item_ids), columns, is_the_log=is_the_log, rules=rules)
    return replace(ItemCatalogue.of(table), encoding=Choice.parse(columns).encoding)


def with_table(catalogue: ItemCatalogue, items: Data) -> tuple[ItemCatalogue, str | None]:
    """`catalogue` with the rows of a later table, and a note on any of them that had to be dropped."""
    columns = catalogue.encoding and f"encoding={catalogue.encoding}"
    table = read_item_table(_checked(items), catalogue.items, columns, like=catalogue)
    return catalogue.merged(table), table.notes.get(DROPPED)


def _checked(items: Data) -> Data:
    if not isinstance(items, str | Path | pd.DataFrame):
        raise InputError(f"An item table is a path or a pandas DataFrame, not a {type(items).__name__}.")
    return items
