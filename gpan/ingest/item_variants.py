"""Shops list sizes and colours as rows under a product. Each row gets its product's cells and its key."""

import re
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from gpan.core.dataset import UNKNOWN, Vocabulary
from gpan.ingest.item_rows import ItemRows, is_id_name
from gpan.ingest.lists import exploded
from gpan.ingest.names import plain
from gpan.ingest.table import Flags, as_text, is_filled, is_list
from gpan.items.catalogue import ItemCatalogue
from gpan.items.table import PRODUCTS, VARIANTS

Numbers = NDArray[np.int64]
HANDLES = ("handle", "urlhandle", "producthandle")
PRODUCT_KEYS = (*HANDLES, "itemgroupid", "parentsku", "parentasin", "parentproductid", "productid")
"""Plain names of a column that a product's variants share."""
REFERENCES = ("parent", "parentid", "postparent", "parentsku", "parentasin", "parentproductid")
"""Those of a column that may name another row."""
_OWN = r"^variant|compareat|saleprice|barcode"
"""Columns whose empty cell means "none", and not "as the product"."""
_STORE_VIEW, _CHILDREN = "storeviewcode", "configurablevariations"


def unnested(rows: ItemRows) -> ItemRows:
    """A row for each entry where records hold a list of products, or of variants, as an API's answers do."""
    own_ids = [label for label, cells in rows.columns.items() if is_id_name(label) and not is_list(cells)]
    for label, cells in rows.columns.items():
        path, _, last = label.rpartition(".")
        if not (path and is_list(cells) and is_id_name(last)):
            continue
        if own_ids and plain(path) not in ("variants", "variations"):
            continue
        inner = {name: own for name, own in rows.columns.items() if name.startswith(f"{path}.")}
        if is_list(cells.flatten()) or not all(map(is_list, inner.values())):
            continue
        entries, row = exploded(inner | {"item": cells})
        outer = {name: own for name, own in rows.columns.items() if own_ids and name not in inner}
        rows = replace(rows, columns=outer, parent=next(iter(own_ids), None))[row]
        short = {name: name.removeprefix(f"{path}.") for name in inner}
        columns = {name if short[name] in outer else short[name]: entries[name] for name in inner}
        return unnested(rows.with_columns(columns))
    return rows


def with_variants(rows: ItemRows, id_column: str, known: Vocabulary, like: ItemCatalogue | None) -> ItemRows:
    """The rows at the level that the `known` ids are at, products or variants, with inherited cells."""
    rows = _with_parents_of_children(_of_default_view(rows, id_column))
    keys = [*rows.named(PRODUCT_KEYS), *filter(None, [rows.parent])]
    has_skus = any(re.search("sku|variant", plain(label)) for label in rows.columns)
    if id_column in keys and (has_skus or plain(id_column) != "productid"):
        return _merged(replace(rows, parent=None), _groups(rows.ids(id_column)))
    for label in rows.named(REFERENCES):
        if label != id_column and ((parents := _parent_rows(rows, label)) != UNKNOWN).any():
            return _under_parent_rows(replace(rows, parent=label), id_column, parents, known, like)
    keys = [label for label in keys if label != id_column]
    return _among_siblings(rows, id_column, keys[0]) if keys else rows


def _among_siblings(rows: ItemRows, id_column: str, key: str) -> ItemRows:
    """Variants share a key, and one of them may hold the product's cells, as in Shopify's export."""
    groups = _groups(rows.ids(key))
    shared = [label for label in _inheritable(rows) if label != id_column]
    titles = rows.named(("title", "name"))
    has_title = is_filled(rows.columns[titles[0]]) if titles else np.zeros(len(rows), bool)
    rows = replace(rows, parent=key, products=frozenset(rows.ids(key)[has_title]))
    if plain(key) not in HANDLES:  # a row with a title is complete, as in a feed
        return _inherited(rows, shared, groups, takers=~has_title) if titles else rows
    # Shopify writes '007, so that a spreadsheet keeps the zeros.
    ids = pc.replace_substring_regex(as_text(rows.columns[id_column]), r"^'(\d)", r"\1")
    rows = _with_ids(_inherited(rows.with_columns({id_column: ids}), shared, groups), id_column)
    return _merged(rows, _groups(rows.ids(id_column) + "\n" + rows.ids(key)))  # sizes may share one SKU


def _under_parent_rows(
    rows: ItemRows, id_column: str, parents: Numbers, known: Vocabulary, like: ItemCatalogue | None
) -> ItemRows:
    """A product has a row of its own, which its variants name, as in WooCommerce's export."""
    ids, own = rows.ids(id_column), np.arange(len(rows))
    keys = _references(rows, str(rows.parent))
    is_variant = keys != ""
    is_parent = np.isin(own, parents)
    groups = np.where(parents == UNKNOWN, own, parents)
    shared = [label for label in _inheritable(rows) if not is_id_name(label)]
    rows = _inherited(rows, shared, groups, donors=is_parent)
    rows = _inherited(rows, [label for label in shared if "price" in plain(label)], groups, takers=is_parent)
    keys = np.where(is_parent[groups] & (ids[groups] != ""), ids[groups], keys)

    is_known = known.encode(ids) != UNKNOWN
    known_parents = (is_known & is_parent).sum()
    known_variants = (is_known & is_variant).sum()
    level = PRODUCTS if known_parents > known_variants else VARIANTS
    if like and (like.level or bool(known_parents) == bool(known_variants)):
        level = like.level
    is_other = {PRODUCTS: is_variant & ~is_parent, VARIANTS: is_parent & ~is_variant}.get(level, own < 0)
    rows = rows.with_columns({str(rows.parent): pa.array(keys, pa.string())})
    rows = replace(rows, level=level, products=frozenset(keys[is_parent[groups]]))
    return _with_ids(rows[np.flatnonzero(is_known | ~is_other)], id_column)


def _references(rows: ItemRows, label: str) -> NDArray[np.object_]:
    keys = rows.ids(label)
    return np.where(keys == "0", "", keys)  # WordPress's "no parent"


def _parent_rows(rows: ItemRows, label: str) -> Numbers:
    """For each row, the row that its cell in `label` names, or UNKNOWN. A parent has no other parent."""
    keys = _references(rows, label)
    found = []
    for column in rows.columns:
        if is_id_name(column) and column != label:
            ids = rows.ids(column)
            tops = np.flatnonzero((ids != "") & ((keys == "") | (keys == ids)))
            places = {ids[row]: row for row in tops}
            if plain(column) == "id":  # WooCommerce names a parent without a SKU as id:7
                places |= {f"id:{key}": row for key, row in places.items()}
            found.append(np.array([places.get(key, UNKNOWN) for key in keys], np.int64))
    parents = np.full(len(rows), UNKNOWN)
    for own in sorted(found, key=lambda own: (own != UNKNOWN).sum()):  # the best column has the last word
        parents = np.where(own == UNKNOWN, parents, own)
    return parents


def _of_default_view(rows: ItemRows, id_column: str) -> ItemRows:
    """Magento lists a product again for each store view, with the cells that are translated there."""
    for label in rows.named([_STORE_VIEW]):
        ids, is_view = pd.Series(rows.ids(id_column)), is_filled(rows.columns[label])
        rows = rows[np.flatnonzero(~(is_view & ids.isin(ids[~is_view])))]
    return rows


def _with_parents_of_children(rows: ItemRows) -> ItemRows:
    """Magento's product names its variants, as in `sku=A-S,size=S|sku=A-M,size=M`. This turns it round."""
    if not (labels := rows.named([_CHILDREN])) or not rows.named(["sku"]):
        return rows
    skus = rows.ids(rows.named(["sku"])[0])
    parents = {
        child.strip(): sku
        for sku, cell in zip(skus, as_text(rows.columns.pop(labels[0])).to_pylist(), strict=True)
        for child in re.findall(r"(?:^|[,|])\s*sku=([^,|]+)", cell)
    }
    return rows.with_columns({"parent": pa.array([parents.get(sku, "") for sku in skus])})


def _groups(keys: NDArray[np.object_]) -> Numbers:
    """A number for each key. A row without one is alone."""
    return np.where(keys == "", len(keys) + np.arange(len(keys)), pd.factorize(keys)[0])


def _inheritable(rows: ItemRows) -> list[str]:
    return [label for label in rows.columns if not re.search(_OWN, plain(label))]


def _fullest_first(rows: ItemRows) -> Numbers:
    """An order in which a product's main row comes before its others, however the file is sorted."""
    return np.argsort(-np.sum([is_filled(cells) for cells in rows.columns.values()], 0), kind="stable")


def _inherited(
    rows: ItemRows,
    labels: Iterable[str],
    groups: Numbers,
    *,
    donors: Flags | bool = True,
    takers: Flags | bool = True,
) -> ItemRows:
    """The empty cells of the `takers`, filled from the fullest of the `donors` in their group."""
    order, columns = _fullest_first(rows), {}
    for label in labels:
        filled = is_filled(rows.columns[label])
        offered = order[(filled & donors)[order]]
        group, first = np.unique(groups[offered], return_index=True)
        donor = np.full(groups.max() + 1, UNKNOWN)
        donor[group] = offered[first]
        takes = ~filled & takers & (donor[groups] != UNKNOWN)
        columns[label] = rows.columns[label].take(np.where(takes, donor[groups], np.arange(len(rows))))
    return rows.with_columns(columns)


def _merged(rows: ItemRows, groups: Numbers) -> ItemRows:
    """One row for each group: its fullest, with the gaps filled from the others."""
    if len(np.unique(groups)) == len(groups):
        return rows
    order = _fullest_first(rows)
    kept = np.sort(order[np.unique(groups[order], return_index=True)[1]])
    note = {"item rows merged": f"{len(rows) - len(kept):,} are further rows of a listed product"}
    return replace(_inherited(rows, _inheritable(rows), groups)[kept], notes={**rows.notes, **note})


def _with_ids(rows: ItemRows, id_column: str) -> ItemRows:
    """In a shop's export a row without an id is no damage: it holds an image, or a variant has no SKU."""
    has_id = rows.ids(id_column) != ""
    if has_id.all() or not has_id.any():
        return rows
    note = {"item rows passed over": f"{(~has_id).sum():,} have no {id_column}"}
    return replace(rows[np.flatnonzero(has_id)], notes={**rows.notes, **note})
