"""`--items` as users give it -> one row for each item, with its columns told apart."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow.compute as pc
from numpy.typing import NDArray

from gpan.core.dataset import UNKNOWN, Vocabulary
from gpan.core.errors import InputError
from gpan.core.migrations import FORMAT
from gpan.events.log import Log
from gpan.ingest.events import MOST_BAD, Data, source_name
from gpan.ingest.ids import check_zeros, count_known
from gpan.ingest.item_columns import (
    SAMPLE_CELLS,
    UNIQUE,
    as_shown,
    converted,
    infer,
    refined,
    respelt,
    with_joined_vectors,
)
from gpan.ingest.item_rows import ItemRows, is_id_name, read_rows
from gpan.ingest.item_variants import PRODUCT_KEYS, unnested, with_variants
from gpan.ingest.names import Choice, plain, usual
from gpan.ingest.table import BadCell, encode, is_filled, is_list, is_missing, tidy
from gpan.items.catalogue import ItemCatalogue
from gpan.items.table import CATEGORY, ColumnSpec, ItemTable

MAX_COLUMNS = 64
MIN_FILLED = 0.25
"""Of too many columns, those go that fewer of the items fill."""
DROPPED = "item rows dropped"
TOTALS = ("total", "totals", "grand total", "sum")
MIN_AGREEMENT = 0.5
"""A log's column describes the items if their rows agree this far from chance towards always."""


def load_items(
    items: Data | None, log: Log, data: Data, columns: str | None, rules: int = FORMAT
) -> ItemCatalogue | None:
    """Read the item table, if there is one, for the `log` that was read from `data`."""
    if items is None:
        return None
    paths = [Path(given) for given in (items, data) if isinstance(given, str | Path)]
    is_the_log = items is data or (len(paths) == 2 and paths[0] == paths[1])
    table = read_item_table(items, Vocabulary(log.rows.item_ids), columns, is_the_log=is_the_log, rules=rules)
    return replace(ItemCatalogue.of(table), encoding=Choice.parse(columns).encoding)


def with_table(catalogue: ItemCatalogue, items: Data) -> tuple[ItemCatalogue, str | None]:
    """`catalogue` with the rows of a later table, and a note on any of them that had to be dropped."""
    columns = catalogue.encoding and f"encoding={catalogue.encoding}"
    table = read_item_table(items, catalogue.items, columns, like=catalogue)
    return catalogue.merged(table), table.notes.get(DROPPED)


def read_item_table(
    data: Data,
    known: Vocabulary,
    columns: str | None = None,
    *,
    is_the_log: bool = False,
    like: ItemCatalogue | None = None,
    rules: int = FORMAT,
) -> ItemTable:
    """Read the table for a log that has the `known` items, or with the columns of the table `like`."""
    if not isinstance(data, str | Path | pd.DataFrame):
        raise InputError(f"An item table is a path or a pandas DataFrame, not a {type(data).__name__}.")
    name, choice = source_name(data), Choice.parse(columns)
    rows = read_rows(data, choice, is_the_log=is_the_log)
    rows = unnested(rows) if rules > 3 and not rows.log_item else rows
    given = like.featurizer.id_column if like else choice.named.get("item")
    id_column = rows.log_item or _id_column(rows, known, given)
    if like and like.parent and plain(id_column) == plain(like.parent.name):
        raise InputError(f"{name} lists products, and the model their variants. Add the column {given}.")
    if rules > 3 and rows.log_item:
        keys = [label for label in rows.named(PRODUCT_KEYS) if label != id_column]
        rows = replace(rows, parent=next(iter(keys), None))
    elif rules > 3:
        rows = with_variants(rows, id_column, known, like)
    ids = rows.ids(id_column)
    del rows.columns[id_column]
    has_id = (ids != "") & (ids != id_column)
    notes = {**rows.notes, **_dropped_rows(name, rows, id_column, ids)}
    if ids[-1].lower() in TOTALS and known.encode(ids[-1:])[0] == UNKNOWN:
        has_id[-1], notes["last item row"] = False, f"passed over as a sum: its id is {ids[-1]!r}"
    if not has_id.any():
        raise InputError(f"{name} has no id in its column {id_column}.")
    items = Vocabulary.shuffled(pd.unique(ids[has_id]))
    all_new = (known.encode(items.ids) == UNKNOWN).all()
    if like and all_new:
        check_zeros(name, items.ids.tolist(), known)
    if not like and all_new:
        raise InputError(
            f"None of the {len(items):,} ids in the column {id_column} of {name} is an item of the log: the "
            f"table has {ids[has_id][0][:60]!r}, and the log has {known.ids[0][:60]!r}. Spell them alike, or "
            "give the table's id column the name that the log's has."
        )
    rows, number = rows[np.flatnonzero(has_id)] if not has_id.all() else rows, items.encode(ids[has_id])
    rows, left_out = (_of_events if rows.log_item else _of_listing)(rows, number, items)
    cells = with_joined_vectors(rows.columns)
    specs = _as_before(name, cells, rows.parent, like) if like else _product_keys(rows)
    taken: dict[ColumnSpec, Any] = {}
    sparse = []
    shown = {plain(name): name for name in like.texts} if like else {plain(label): label for label in cells}
    unused = {}
    for label in list(cells):
        own = cells.pop(label)
        try:
            spec = specs.get(label) or infer(label, own)
            if rules > 3 and label not in specs and not isinstance(spec, str):
                spec = refined(spec, own)
            if isinstance(spec, str):
                left_out[label] = spec
                if rules > 3 and not rows.log_item and plain(label) in shown:  # a log's may name its users
                    unused[shown[plain(label)]] = as_shown(own)
                continue
            own = respelt(label, spec, own) if rules > 3 else own
            taken[spec], notes[f"column {spec.name}"] = converted(spec, own)
        except BadCell as bad:
            cell = f"{label} of item {items.ids[bad.row][:60]!r}"
            raise InputError(f"{rows.place(bad.row)}: {cell} {bad}") from None
        if label not in specs and is_filled(own[:SAMPLE_CELLS]).mean() < MIN_FILLED:
            sparse.append(spec)
    if sum(not spec.is_parent for spec in taken) > MAX_COLUMNS:
        taken = {spec: own for spec, own in taken.items() if spec not in sparse}
        left_out |= {spec.name: "few items have it, and there are too many columns" for spec in sparse}
    notes |= {f"column {label}": f"not used: {why}" for label, why in left_out.items()}
    count = sum(bool(like) or not spec.is_parent for spec in taken)
    if not count or (count > MAX_COLUMNS and not like):
        reasons = "".join(f" {key}: {note}." for key, note in list(notes.items())[:9])
        raise InputError(
            f"{name} has {count} columns of text, categories, numbers or vectors beside its ids in "
            f"{id_column}, and may have from 1 to {MAX_COLUMNS}.{' Leave some out.' if count else reasons}"
        )
    taken = dict(sorted(taken.items(), key=lambda column: plain(column[0].name)))
    return ItemTable(
        name, id_column, items.ids, taken, notes, rows.level, rows.products, dict(sorted(unused.items()))
    )


def _product_keys(rows: ItemRows) -> dict[str, ColumnSpec | str]:
    """The parent's column, if some items share a product. No key of a product gives features."""
    if not rows.parent or rows.parent not in rows.columns:
        return {}
    keys = pd.Series(rows.ids(rows.parent))
    if not keys[keys != ""].duplicated().any():
        return {rows.parent: UNIQUE}
    others: dict[str, ColumnSpec | str] = dict.fromkeys(rows.named([*PRODUCT_KEYS, "id"]), "it is a key")
    return others | {rows.parent: ColumnSpec(rows.parent, CATEGORY, is_parent=True)}


def _id_column(rows: ItemRows, known: Vocabulary, given: str | None) -> str:
    """The one of the `given` name; else, of those named like an id, the one with most of the `known` ids."""
    labels = [label for label, cells in rows.columns.items() if not is_list(cells)] or list(rows.columns)
    if exact := [label for label in labels if given and plain(label) == plain(given)]:
        return exact[0]

    def shared(label: str) -> int:
        with suppress(InputError):
            return count_known(rows.ids(label), known)
        return 0

    named = [label for label in labels if is_id_name(label)]
    named.sort(key=lambda label: usual(label)[1])
    named += rows.named(PRODUCT_KEYS) if named else []
    counts = {label: shared(label) for label in named or labels}
    if not any(counts.values()):  # a column of any name will do, if it is plainly the ids
        enough = min(len(known), len(rows)) / 2
        others = {label: shared(label) for label in labels if label not in counts}
        counts |= {label: count for label, count in others.items() if count > max(enough, 9)}
    return max(counts, key=counts.__getitem__)


def _dropped_rows(name: str, rows: ItemRows, id_column: str, ids: NDArray[np.object_]) -> dict[str, str]:
    """A note on the rows that are broken or have no id; an error if they are more than a few."""
    without = np.flatnonzero(ids == "") if not rows.log_item else np.zeros(0, int)
    filled = [is_filled(cells.take(without)) for cells in rows.columns.values()]
    without = without[np.any(filled, 0)] if filled else without[:0]
    if not (count := len(rows.broken) + len(without)):
        return {}
    first = (
        f"{rows.broken[0]}, which is cut off or has a separator inside a value that needs quotes"
        if rows.broken
        else f"{rows.place(without[0])}, which has no id in {id_column}"
    )
    if count > max(2, MOST_BAD * (len(rows) + len(rows.broken))):
        raise InputError(f"{name}: {count:,} rows cannot be used. The first is {first}.")
    return {DROPPED: f"{count:,}; the first is {first}"}


def _of_listing(
    rows: ItemRows, number: NDArray[np.int64], items: Vocabulary
) -> tuple[ItemRows, dict[str, str]]:
    """The row of each of the `items`. An item may be listed again only with the same cells."""
    first = np.unique(number, return_index=True)[1]
    again = np.flatnonzero(first[number] != np.arange(len(number)))
    for label, cells in rows.columns.items():
        later, earlier = (tidy(cells.take(own)) for own in (again, first[number[again]]))
        if len(differing := again[np.asarray(pc.not_equal(later, earlier), bool)]):
            row = differing[0]
            if len(rows.columns) == 2 and rows.named(["value"]):
                raise InputError(
                    f"{rows.place(row)}: the table has a row for each feature of an item. Pivot it, so "
                    "that each item has one row and each feature a column, as pandas.pivot does."
                )
            raise InputError(
                f"The item {items.ids[number[row]][:60]!r} is listed twice, with another {label}: "
                f"{rows.place(first[number[row]])} and {rows.place(row)}. Keep one row for it; a cell may "
                "hold several categories, as in a|b."
            )
    return rows[first], {}


def _of_events(
    rows: ItemRows, number: NDArray[np.int64], items: Vocabulary
) -> tuple[ItemRows, dict[str, str]]:
    """Each item's most frequent cell in each column; and the columns that describe events, which go."""
    last, columns, left_out = len(number) - 1 - np.unique(number[::-1], return_index=True)[1], {}, {}
    for label, cells in rows.columns.items():
        if is_list(cells):
            columns[label] = cells.take(last)
            continue
        codes, distinct = encode(tidy(cells))
        events = pd.DataFrame({"item": number, "cell": codes}).reset_index()[~is_missing(distinct)[codes]]
        counted = events.groupby(["item", "cell"])["index"].agg(["size", "max"]).sort_values(["size", "max"])
        modes = counted.groupby("item").tail(1)
        agreement = (modes["size"].sum() - len(modes) + 1) / (len(events) - len(modes) + 1)
        chance = np.bincount(events["cell"]).max(initial=0) / max(1, len(events))
        if agreement - chance < MIN_AGREEMENT * (1 - chance):
            left_out[label] = "it differs between the events of one item"
        else:
            chosen = last.copy()
            chosen[modes.index.get_level_values("item")] = modes["max"]
            columns[label] = cells.take(chosen)
    return replace(rows, columns=columns, origin=rows.origin[last]), left_out


def _as_before(
    name: str, labels: Collection[str], parent: str | None, like: ItemCatalogue
) -> dict[str, ColumnSpec | str]:
    """The columns of the table that a model was trained with. Some may be missing, but not all."""
    before = {spec.name: spec for spec in like.specs}
    if parent in labels and like.parent and like.parent.name not in labels:
        before.setdefault(str(parent), before.pop(like.parent.name))
    others = {plain(own): spec for own, spec in before.items() if own not in labels}
    specs: dict[str, ColumnSpec | str] = {}
    for label in labels:
        specs[label] = before.get(label) or others.pop(plain(label), "the model was trained without it")
    if all(isinstance(spec, str) for spec in specs.values()):
        raise InputError(
            f"{name} has none of the columns that the model was trained with: "
            f"{', '.join(spec.name for spec in like.specs)}. Beside its ids it has: "
            f"{', '.join(label[:40] for label in list(specs)[:20]) or 'none'}."
        )
    return specs
