"""What an item table's columns hold, told by their names and their cells; and the cells as that kind."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from gpan.ingest.names import plain
from gpan.ingest.table import (
    BadCell,
    Column,
    as_text,
    encode,
    is_filled,
    is_list,
    is_missing,
    list_lengths,
    matches,
    parse_numbers,
    tidy,
    without_thousands_points,
)
from gpan.ingest.times import time_kind
from gpan.items.table import CATEGORY, NUMBER, TEXT, TRUTHS, VECTOR, ColumnSpec, folded, labels

SAMPLE_CELLS, MAX_CHARACTERS, MAX_VECTOR = 2000, 2000, 8192
MIN_VECTOR = 8
"""Fewer whole numbers in a cell are a list of categories, and fewer numbered columns are each their own."""
_PRICE = r"price|preis|prix|precio|cost"
_NAMES = {
    VECTOR: r"^(emb|vec)|(embeddings?|vectors?|emb|vec)$",
    CATEGORY: r"[ck]ategor|genre|brand|tags?$|colou?r|depart|label|class|group|taxonom|type$|(id|code)s?$",
    TEXT: r"title|titel|name$|descri|summary|text$|body|caption|abstract|overview|headline",
    NUMBER: rf"{_PRICE}|[wh]eight|width|length|year|^age|rating|count$|stock$|quantity",
}
"""Patterns of plain names. The first kind that matches is a column's usual one."""
_LISTS = r"[ck]ategor|genre|tags?$|labels|taxonom|path"
_NUMBER = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"
_NUMBERS = rf"^[\[({{\s]*{_NUMBER}([,;|\s]+{_NUMBER})+[,;|\s\])}}]*$"
_UNITS = (
    r"^([A-Z]{0,2}\p{Sc}|[A-Z]{3}\s|(?i:rs|kr)\.?)\s*"
    r"|\s*(\p{Sc}|%|\s[A-Z]{3}|[円元원]|(?i:kr|zł|kč|руб)\.?)$"  # noqa: RUF001
)
_THOUSANDS = r"^((?:US)?[$£¥￥₩]\s*\d{1,3}),(\d{3})$|^(\d{1,3}),(\d{3}\s*[円元원])$"
"""Prices in currencies whose comma never marks decimals."""
UNIQUE = "it is unique to each row"


def with_joined_vectors(columns: Mapping[str, Column]) -> dict[str, Column]:
    """Numbered columns of numbers, such as `emb_0` to `emb_63`, as one column of vectors."""
    groups: dict[str, list[str]] = {}
    for name, cells in columns.items():
        if (found := re.fullmatch(r"(.*?)[\s_.-]*\d+", name)) and _share_of_numbers(_sample(cells)) == 1:
            groups.setdefault(found[1] or VECTOR, []).append(name)
    joined = dict(columns)
    for stem, names in groups.items():
        if len(names) >= (2 if _usual_kind(stem) == VECTOR else MIN_VECTOR) and stem not in columns:
            names.sort(key=lambda name: int(re.findall(r"\d+", name)[-1]))
            values = np.stack([_floats(joined.pop(name)) for name in names], 1)
            empty = pa.array(np.isnan(values).all(1))
            joined[stem] = pa.FixedSizeListArray.from_arrays(values.ravel(), len(names), mask=empty)
    return joined


def infer(name: str, cells: Column) -> ColumnSpec | str:
    """How to read a column, or why it is of no use."""
    sample, usual = _sample(cells), _usual_kind(name)
    if not len(sample):
        return "it is empty"
    if pa.types.is_fixed_size_list(cells.type) and pa.types.is_floating(cells.type.value_type):
        return ColumnSpec(name, VECTOR, length=cells.type.list_size)
    texts = pc.utf8_slice_codeunits(sample, 0, MAX_CHARACTERS).to_pylist()
    if pa.types.is_temporal(cells.type) or time_kind([text[:100] for text in texts]) == "date":
        return "it holds dates"
    if matches(sample, r"^(https?:)?//\S+$").mean() > 0.5:
        return "it holds web addresses"
    distinct = set(texts)
    is_unique = len(distinct) == len(texts) > 2
    is_key = is_unique and bool(re.search(r"(id|code|sku|ean|upc|gtin|isbn|index)$|^unnamed", plain(name)))
    if (
        not is_list(cells)
        and (usual != CATEGORY or matches(sample, r"\d\.\d*[1-9]").mean() > 0.5)  # `price_paid` is no id
        and _share_of_numbers(sample) > (0.5 if usual == NUMBER else 0.9)
    ):
        return _of_numbers(name, usual, _numbers(cells), is_key)
    if matches(sample, _NUMBERS).mean() > 0.5 and (usual != CATEGORY or matches(sample, r"\d\.\d").any()):
        lengths = list_lengths(_split_numbers(sample))
        length = int(np.bincount(lengths).argmax())
        is_regular = length >= MIN_VECTOR and (lengths == length).mean() > 0.9
        if usual == VECTOR or is_regular or matches(sample, r"\d\.\d*[1-9]|\d[eE]-").any():
            return ColumnSpec(name, VECTOR, length=length)
    is_one_word = all(text.isascii() and not re.search(r"[\s|;,>]", text) for text in texts)
    if is_key or (is_unique and is_one_word and usual not in (TEXT, CATEGORY)):
        return UNIQUE
    spec = ColumnSpec(name, CATEGORY, _separators(name, [*map(_without_brackets, distinct)]))
    if usual not in (TEXT, CATEGORY):
        found = [label for text in texts for label in labels(_without_brackets(text), spec.separators)]
        is_short = np.median([label.count(" ") for label in found or [""]]) < 6
        usual = CATEGORY if is_short and 2 * len(set(found)) <= len(found) else TEXT
    return spec if usual == CATEGORY else ColumnSpec(name, TEXT)


def refined(spec: ColumnSpec, cells: Column) -> ColumnSpec | str:
    """What `data.rules` 4 adds to `infer`, for the columns of RecBole's files and of shops' exports."""
    spec = replace(spec, name=re.sub(r":(token|float)(_seq)?$", "", spec.name))
    if spec.kind not in (TEXT, CATEGORY):
        return spec
    sample = _sample(cells)
    if matches(sample, r"^(https?://\S+\s*)+$").mean() > 0.5:
        return "it holds web addresses"
    if spec.kind == TEXT and plain(spec.name) in ("vendor", "manufacturer"):
        return ColumnSpec(spec.name, CATEGORY)
    if spec.kind == CATEGORY and "," not in spec.separators and _commas_part_paths(sample):
        return replace(spec, separators=spec.separators + ",")
    return spec


def respelt(label: str, spec: ColumnSpec, cells: Column) -> Column:
    """The cells of the column `label`, without the spellings that `converted` would misread."""
    if spec.kind == CATEGORY and label.endswith(":token_seq") and label != spec.name:
        text = _text(cells)
        return text if matches(text, "[,|>]").any() else pc.replace_substring_regex(text, r"\s+", "|")
    if "|" in spec.separators and "," not in spec.separators and _commas_part_paths(_sample(cells)):
        return pc.replace_substring_regex(_text(cells), r"([^\\]),\s*", r"\1|")  # lists new since training
    if spec.kind != NUMBER or _is_numeric(cells):
        return cells
    text = _text(cells)
    is_price = bool(re.search(_PRICE, plain(label)) or matches(text, r"\p{Sc}").any())
    text = without_thousands_points(_without_units(text), is_price)
    word = pc.index_in(pc.utf8_lower(text), pa.array(list(TRUTHS)))
    if word.null_count == (~is_filled(text)).sum():
        return pa.array([str(int(meaning)) for meaning in TRUTHS.values()]).take(word)
    return text


def converted(spec: ColumnSpec, cells: Column) -> tuple[Any, str]:
    """The cells as an `ItemTable` holds them, and what they are in words."""
    if spec.kind == VECTOR:
        vectors = _vectors(cells, spec.length)
        return vectors, _described(f"vectors of {spec.length:,} numbers", empty=~np.asarray(vectors.any(1)))
    text = _text(cells)
    empty = np.asarray(pc.equal(text, ""))
    if spec.kind == NUMBER:
        numbers = _numbers(cells)
        filled = numbers[~np.isnan(numbers)]
        if not len(filled) and (~empty).sum() > 2:  # one or two may be "on request"
            raise BadCell(~empty, "is no number, and nor is any other cell there. The model has numbers.")
        what = f"numbers from {filled.min():g} to {filled.max():g}" if len(filled) else "numbers"
        return numbers, _described(what, empty=empty, not_a_number=np.isnan(numbers) & ~empty)
    cut = {f"cut to {MAX_CHARACTERS:,} characters": np.asarray(pc.utf8_length(text)) > MAX_CHARACTERS}
    text = pc.utf8_slice_codeunits(text, 0, MAX_CHARACTERS)
    if spec.kind == TEXT:
        return text, _described("text", empty=empty, **cut)
    # pandas writes whole numbers with a point where a column has gaps.
    codes, distinct = encode(pc.replace_substring_regex(text, r"^(-?\d+)\.0$", r"\1"))
    cleaned = pd.array([_without_brackets(cell) or None for cell in distinct.to_pylist()], dtype="str")
    categories = pd.Categorical(cleaned)[codes]
    what = "the product of each variant" if spec.is_parent else "categories"
    return categories, _described(f"{what}, {len(categories.categories):,} distinct", empty=empty, **cut)


def as_shown(cells: Column) -> NDArray[np.object_]:
    """The cells of a column that gives no features, as text."""
    return np.asarray(pc.utf8_slice_codeunits(_text(cells), 0, MAX_CHARACTERS), object)


def _described(what: str, **counted: NDArray[np.bool_]) -> str:
    parts = (f"{rows.sum():,} {name.replace('_', ' ')}" for name, rows in counted.items() if rows.any())
    return "; ".join([what, *parts])


def _usual_kind(name: str) -> str | None:
    return next((kind for kind, pattern in _NAMES.items() if re.search(pattern, plain(name))), None)


def _of_numbers(name: str, usual: str | None, numbers: NDArray[np.float64], is_key: bool) -> ColumnSpec | str:
    """Whole numbers that repeat are codes, and ones that count the rows or are long are keys."""
    filled = numbers[~np.isnan(numbers)]
    if usual != NUMBER and (filled == filled.round()).all():
        distinct = len(np.unique(filled))
        if distinct == len(filled) > 2 and (is_key or np.ptp(filled) < 1.01 * distinct or filled.min() > 1e7):
            return UNIQUE
        if 2 * distinct <= len(filled):
            return ColumnSpec(name, CATEGORY)
    return ColumnSpec(name, NUMBER)


def _separators(name: str, cells: Sequence[str]) -> str:
    """A comma or a slash is often part of a name, so it separates only where nothing else does."""

    def share(pattern: str) -> float:
        return sum(bool(re.search(pattern, cell)) for cell in cells) / len(cells)

    least, marks = 0.0 if re.search(_LISTS, plain(name)) else 0.3, "|>»"
    marks += ";" * (share(";") > least and not share(r"&#?\w+;"))
    is_plain = share(f"[{marks}]") < 0.1
    return marks + "".join(mark for mark in ",/" if is_plain and share(mark) > least)


def _commas_part_paths(sample: Column) -> bool:
    """Tells `Shop > Hats, Offers > Sale` from `Shop > Hats, Caps > Wool`.

    A list's entry also comes alone or beside other entries. Half of a name always has the same other half.
    """
    if not matches(sample, "[>»]").any():
        return False
    cells = [re.split(r"(?<!\\),", folded(cell)) for cell in set(sample.to_pylist()) if "|" not in cell]
    neighbours: dict[str, set[tuple[str, str]]] = {}
    for pieces in cells:
        for before, piece, after in zip(["", *pieces], pieces, [*pieces[1:], ""], strict=False):
            levels = re.split("[>»]", before)[-1].strip(), re.split("[>»]", after)[0].strip()
            neighbours.setdefault(piece.strip(), set()).add(levels)
    moves = [any(len(neighbours[piece.strip()]) > 1 for piece in own) for own in cells if len(own) > 1]
    return 2 * sum(moves) > len(moves)


def _without_brackets(cell: str) -> str:
    """`['a', 'b']` as `a|b`, and `[['a', 'b'], ['c']]` as `a > b|c`."""
    if not re.fullmatch(r"\[.*\]|\{.*\}|\(.*,.*\)", cell, re.DOTALL):
        return cell
    groups: list[list[str]] = [[]]
    for single, double, bare, end in re.findall(
        r"""'([^']*)'|"([^"]*)"|([^\s\[\](){},|][^\[\](){},|]*)|(\])""", cell
    ):
        groups.append([]) if end else groups[-1].append((single or double or bare).strip())
    groups = [group for group in groups if group]
    is_nested = len(groups) > 1 or cell.startswith("[[")
    return "|".join(map(" > ".join, groups) if is_nested else groups[0] if groups else ())


def _text(cells: Column, marks: Iterable[str] = ("|", " > ")) -> Column:
    """Any cells as text, with "" for an empty one. A list is joined, and an inner list is a path."""
    if is_list(cells):
        mark, *inner = marks
        ends = np.append(0, list_lengths(cells).cumsum())
        entries = _text(cells.flatten(), inner or [mark])
        cells = pc.binary_join(pa.LargeListArray.from_arrays(ends, entries), mark)
    text = tidy(cells)
    return pc.if_else(is_missing(text) | np.asarray(pc.equal(text, "[]")), "", text)


def _sample(cells: Column) -> Column:
    """The first filled cells as text. The rows are in a random order."""
    for rows in (SAMPLE_CELLS // 10 if is_list(cells) else SAMPLE_CELLS, len(cells)):
        text = _text(cells[:rows])
        if len(text := text.filter(pc.not_equal(text, ""))) > 2:
            break
    return text[:SAMPLE_CELLS]


def _share_of_numbers(sample: Column) -> float:
    with suppress(BadCell):  # numbers whose commas are in doubt, as `converted` will say
        return float((~np.isnan(_numbers(sample))).sum() / max(1, len(sample)))
    return 1.0


def _numbers(cells: Column) -> NDArray[np.float64]:
    """NaN where a cell is no finite number. A currency or a percent sign goes."""
    if not _is_numeric(cells):
        text = _without_units(_text(cells))
        cells = pc.if_else(pc.equal(text, ""), "nan", text)
    numbers = parse_numbers(cells)
    return np.where(np.isfinite(numbers), numbers, np.nan)


def _is_numeric(cells: Column) -> bool:
    return bool(pa.types.is_floating(cells.type) or pa.types.is_integer(cells.type))


def _without_units(text: Column) -> Column:
    text = pc.replace_substring_regex(pc.utf8_slice_codeunits(text, 0, 100), _THOUSANDS, r"\1\2\3\4")
    return pc.replace_substring_regex(text, _UNITS, "")


def _floats(cells: Column) -> NDArray[np.float32]:
    with np.errstate(over="ignore"):
        return np.asarray(cells if pa.types.is_floating(cells.type) else _numbers(cells)).astype(np.float32)


def _split_numbers(text: Column) -> Column:
    text = pc.utf8_trim(text, " \t\r\n[](){},;|")
    return pc.split_pattern_regex(pc.if_else(pc.equal(text, ""), None, text), r"[,;|\s]+")


def _vectors(cells: Column, length: int) -> NDArray[np.float32]:
    lists = cells if is_list(cells) else _split_numbers(_text(cells))
    lengths = list_lengths(lists)
    if (odd := (lengths > 0) & (lengths != length)).any():
        raise BadCell(
            odd, f"has {lengths[odd][0]:,} numbers, and other vectors have {length:,}. Make them alike."
        )
    if length > MAX_VECTOR:
        raise BadCell(lengths > 0, f"has {length:,} numbers, and a vector may have {MAX_VECTOR:,}.")
    values, vectors = lists.flatten(), np.zeros((len(lengths), length), np.float32)
    is_float = pa.types.is_floating(values.type)
    try:
        numbers = values.to_numpy(zero_copy_only=False) if is_float else as_text(values).cast(pa.float64())
    except pa.ArrowInvalid:
        numbers = pd.to_numeric(as_text(values).to_pandas(), errors="coerce").fillna(np.inf)
    with np.errstate(over="ignore"):
        vectors[lengths > 0] = np.asarray(numbers).reshape(-1, length)
    vectors[np.isnan(vectors).all(1)] = 0
    if (odd := ~np.asarray(np.isfinite(vectors).all(1))).any():
        raise BadCell(odd, "has an entry that is no finite number. Correct it, or leave the cell empty.")
    return vectors
