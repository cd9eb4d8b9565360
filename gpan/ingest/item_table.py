"""A user's table of items -> one row for each item, with its columns told apart."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow.compute as pc
from numpy.typing import NDArray

from gpan.core.dataset import UNKNOWN, Vocabulary
from gpan.core.errors import InputError
from gpan.ingest.events import MOST_BAD, Data, source_name
from gpan.ingest.ids import Ids
from gpan.ingest.item_columns import converted, infer, with_joined_vectors
from gpan.ingest.item_rows import ID_NAMES, ItemRows, read_rows
from gpan.ingest.names import Choice, plain, usual
from gpan.ingest.table import BadCell, Column, as_text, encode, is_list, is_missing, tidy
from gpan.items.featurizer import Featurizer
from gpan.items.table import ColumnSpec, ItemTable

MAX_COLUMNS = 64
DROPPED = "item rows dropped"
TOTALS = ("total", "totals", "grand total", "sum")
MIN_AGREEMENT = 0.5
"""A log's column describes the items if their rows agree this far from chance towards always."""


def read_item_table(
    data: Data,
    known: Vocabulary,
    columns: str | None = None,
    *,
    is_the_log: bool = False,
    like: Featurizer | None = None,
) -> ItemTable:
    """Read the table for a log that has the `known` items, or with the columns of the table `like`'s."""
    name, choice = source_name(data), Choice.parse(columns)
    rows = read_rows(data, choice, is_the_log=is_the_log)
    id_column = rows.log_item or _id_column(rows, known, like.id_column if like else choice.named.get("item"))
    try:
        ids = _ids(rows.columns.pop(id_column))
    except BadCell as bad:
        raise InputError(f"{rows.place(bad.row)}: the cell in {id_column} {bad}") from None
    has_id, notes = (ids != "") & (ids != id_column), _dropped_rows(name, rows, ids)
    if ids[-1].lower() in TOTALS and known.encode(ids[-1:])[0] == UNKNOWN:
        has_id[-1], notes["last item row"] = False, f"passed over as a sum: its id is {ids[-1]!r}"
    if not has_id.any():
        raise InputError(f"{name} has no id in its column {id_column}.")
    items = Vocabulary.shuffled(pd.unique(ids[has_id]))
    all_new = (known.encode(items.ids) == UNKNOWN).all()
    if like and all_new and (padded := _with_zeros(items, known)):
        raise InputError(
            f"{name} has the id {padded.lstrip('0')!r}, and the model has {padded!r}: the table seems to "
            "have lost its leading zeros. Read or export its ids as text."
        )
    if not like and all_new:
        raise InputError(
            f"None of the {len(items):,} ids in the column {id_column} of {name} is an item of the log: the "
            f"table has {ids[has_id][0][:60]!r}, and the log has {known.ids[0][:60]!r}. Spell them alike, or "
            "give the table's id column the name that the log's has."
        )
    rows, number = rows[np.flatnonzero(has_id)] if not has_id.all() else rows, items.encode(ids[has_id])
    rows, left_out = (_of_events if rows.log_item else _of_listing)(rows, number, items)
    cells, taken = with_joined_vectors(rows.columns), {}
    specs = _as_before(name, cells, like) if like else {}
    for label in list(cells):
        try:
            if isinstance(spec := specs.get(label) or infer(label, cells[label]), str):
                left_out[label] = spec
            else:
                taken[spec], notes[f"column {label}"] = converted(spec, cells.pop(label))
        except BadCell as bad:
            cell = f"{label} of item {items.ids[bad.row][:60]!r}"
            raise InputError(f"{rows.place(bad.row)}: {cell} {bad}") from None
    notes |= {f"column {label}": f"not used: {why}" for label, why in left_out.items()}
    if not 1 <= len(taken) <= MAX_COLUMNS:
        unused = "".join(f" {key}: {note}." for key, note in list(notes.items())[:9] if not taken)
        raise InputError(
            f"{name} has {len(taken)} columns of text, categories, numbers or vectors beside its ids in "
            f"{id_column}, and may have from 1 to {MAX_COLUMNS}.{unused}"
        )
    return ItemTable(
        name, id_column, items.ids, dict(sorted(taken.items(), key=lambda c: plain(c[0].name))), notes
    )


def _ids(cells: Column) -> NDArray[np.object_]:
    """As the log's are read, with "" for a missing one."""
    ids = Ids.parse(cells, marks_are_ids=False)[0].without_points()
    return np.asarray(as_text(ids.values).to_numpy(zero_copy_only=False)[ids.codes])


def _with_zeros(items: Vocabulary, known: Vocabulary) -> str | None:
    """A `known` id that is one of the `items` with zeros before it."""
    padded = (item.zfill(width) for item in items.ids[:100] if item.isdigit() for width in range(2, 21))
    return next((item for item in padded if known.encode([item])[0] != UNKNOWN), None)


def _id_column(rows: ItemRows, known: Vocabulary, given: str | None) -> str:
    """The one of the `given` name; else, of those named like an id, the one with most of the `known` ids."""
    labels = [label for label, cells in rows.columns.items() if not is_list(cells)] or list(rows.columns)
    if exact := [label for label in labels if given and plain(label) == plain(given)]:
        return exact[0]

    def shared(label: str) -> int:
        with suppress(BadCell):
            return int((known.encode(pd.unique(_ids(rows.columns[label]))) != UNKNOWN).sum())
        return 0

    named = [label for label in labels if usual(label)[0] == "item" or plain(label) in ID_NAMES]
    named.sort(key=lambda label: usual(label)[1])
    counts = {label: shared(label) for label in named or labels}
    if not any(counts.values()):  # a column of any name will do, if it is plainly the ids
        enough = min(len(known), len(rows)) / 2
        counts |= {
            label: n for label in labels if label not in counts and (n := shared(label)) > max(enough, 9)
        }
    return max(counts, key=counts.__getitem__)


def _dropped_rows(name: str, rows: ItemRows, ids: NDArray[np.object_]) -> dict[str, str]:
    """A note on the rows that are broken or have no id; an error if they are more than a few."""
    without = np.flatnonzero(ids == "") if not rows.log_item else np.zeros(0, int)
    filled = [~is_missing(tidy(cells.take(without))) for cells in rows.columns.values()]
    without = without[np.any(filled, 0)] if filled else without[:0]
    if not (count := len(rows.broken) + len(without)):
        return {}
    first = (
        f"{rows.broken[0]}, which is cut off or has a separator inside a value that needs quotes"
        if rows.broken
        else f"{rows.place(without[0])}, which has no id"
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


def _as_before(name: str, labels: Collection[str], like: Featurizer) -> dict[str, ColumnSpec | str]:
    """The columns of the table that a model was trained with. Some may be missing, but not all."""
    before, specs = {spec.name: spec for spec in like.arrays}, dict[str, ColumnSpec | str]()
    respelt = {plain(own): spec for own, spec in before.items() if own not in labels}
    for label in labels:
        specs[label] = before.get(label) or respelt.pop(plain(label), "the model was trained without it")
    if all(isinstance(spec, str) for spec in specs.values()):
        raise InputError(
            f"{name} has none of the columns that the model was trained with: "
            f"{', '.join(spec.name for spec in like.arrays)}. Beside its ids it has: "
            f"{', '.join(label[:40] for label in list(specs)[:20]) or 'none'}."
        )
    return specs
