"""Turns the columns of an item table into unit vectors. It is fitted once, and then takes any new item."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpan.core.dataset import hash_ids, splitmix64
from gpan.items.table import CATEGORY, NUMBER, PATH_MARKS, TEXT, VECTOR, ColumnSpec, ItemTable, label_keys

Floats = NDArray[np.float32]
WIDTHS = {TEXT: 256, CATEGORY: 128, NUMBER: 8, VECTOR: 256}
"""The most that a column of each kind gets."""
MIN_WIDTH = SPARE_WIDTH = 8
"""A column with few categories has spare dimensions, for those that come later."""
WIDE, NARROW, MAX_WIDE_ITEMS = 512, 128, 200_000
"""About the most for all columns together. Each query is multiplied by them, so a long table is narrow."""
KIND_NAMES = ("categor", "kategor", "type", "class", "commodity", "aisle", "department", "genre")
SAMPLE_ROWS, CHUNK_ROWS, MAX_TOKENS = 100_000, 50_000, 30_000
_UNSPACED = r"([\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}ー])"
"""Scripts that put no spaces between words, or join endings to them. Each character is a token."""


@dataclass(frozen=True)
class Featurizer:
    """For each column, the arrays that map a cell to a vector."""

    id_column: str
    arrays: Mapping[ColumnSpec, Mapping[str, NDArray[Any]]]
    """Each has a `projection`, [inputs, width]. Its inputs are `tokens`, `knots` or those of a `mean`."""

    @classmethod
    def fit(cls, table: ItemTable) -> Self:
        """On the table's first rows, which are a random sample."""
        columns = {spec: cells for spec, cells in table.columns.items() if not spec.is_parent}
        wanted = {spec: _wanted_width(spec, cells) for spec, cells in columns.items()}
        scale = min(1, (WIDE if len(table.ids) <= MAX_WIDE_ITEMS else NARROW) / sum(wanted.values()))
        arrays = {}
        for spec, cells in columns.items():
            width = max(MIN_WIDTH, int(scale * wanted[spec]))
            fit, _ = _METHODS[spec.kind]
            arrays[spec] = fit(spec, cells[:SAMPLE_ROWS], width)
        return cls(table.id_column, arrays)

    @property
    def widths(self) -> tuple[int, ...]:
        return tuple(own["projection"].shape[1] for own in self.arrays.values())

    @property
    def kinds(self) -> tuple[int, ...]:
        """The categories that are paths or have one of the KIND_NAMES; or else all of them."""
        categories = {place: spec for place, spec in enumerate(self.arrays) if spec.kind == CATEGORY}
        named = (
            place
            for place, spec in categories.items()
            if set(spec.separators) & set(PATH_MARKS) or any(word in spec.name.lower() for word in KIND_NAMES)
        )
        return tuple(named) or tuple(categories)

    def places(self) -> Iterator[tuple[ColumnSpec, slice]]:
        """Each column, and where its vector stands among the features."""
        ends = np.cumsum(self.widths).tolist()
        return zip(self.arrays, map(slice, [0, *ends], ends), strict=False)

    def transform(self, table: ItemTable) -> Tensor:
        """fp16 [items, width]. A column that the table lacks is left at 0."""
        features = torch.zeros(len(table.ids), sum(self.widths), dtype=torch.half)
        for spec, place in self.places():
            arrays = {**self.arrays[spec], "projection": self.arrays[spec]["projection"].astype(np.float32)}
            _, embed = _METHODS[spec.kind]
            for first in range(0, len(features) * (spec in table.columns), CHUNK_ROWS):
                rows = slice(first, first + CHUNK_ROWS)
                vectors = torch.from_numpy(embed(spec, table.columns[spec][rows], arrays))
                features[rows, place] = torch.nn.functional.normalize(vectors, dim=1)
        return features


def _wanted_width(spec: ColumnSpec, cells: Any) -> int:
    if spec.kind == CATEGORY and len(cells.categories) < WIDTHS[CATEGORY]:
        count = len(np.unique(label_keys(cells.categories.tolist(), spec.separators)[1]))
        return min(WIDTHS[CATEGORY], count + SPARE_WIDTH)
    return min(WIDTHS[spec.kind], spec.length or WIDE)


def _fit_tokens(spec: ColumnSpec, cells: Any, width: int) -> dict[str, NDArray[Any]]:
    """TF-IDF, and a projection that is one power iteration away from a random one.

    A full SVD would keep only the frequent tokens, and a series or a small category is told by a rare one.
    """
    row, key, cell = _tokens(spec, cells)
    keys, column = np.unique(key, return_inverse=True)
    matrix = _incidence(row, column, (cell.max() + 1, len(keys)))[cell]
    counts = matrix.sum(0)
    kept = np.sort(np.argsort(-counts, kind="stable")[:MAX_TOKENS])
    kept = kept[counts[kept] >= (2 if spec.kind == TEXT and (counts > 1).any() else 1)]
    idf = np.log((len(cell) + 1) / counts[kept]).astype(np.float32)
    basis = np.eye(len(kept), min(width, len(kept) + SPARE_WIDTH), dtype=np.float32)
    if len(kept) > width:
        matrix = matrix[:, kept].multiply(idf).tocsr()
        matrix = matrix.multiply((matrix.power(2).sum(1)[:, None] + np.float32(1e-9)) ** -0.5).tocsr()
        start = np.random.default_rng(0).standard_normal((len(kept), width), np.float32)
        basis = torch.linalg.qr(torch.from_numpy(matrix.T @ (matrix @ start)))[0].numpy()
    return {"tokens": keys[kept], "projection": (basis * idf[:, None]).astype(np.float16)}


def _of_tokens(spec: ColumnSpec, cells: Any, arrays: Mapping[str, NDArray[Any]]) -> Floats:
    (row, key, cell), projection = _tokens(spec, cells), arrays["projection"]
    column = pd.Index(arrays["tokens"]).get_indexer(pd.Index(key))
    known, count = column >= 0, cell.max() + 1
    vectors: Floats = _incidence(row[known], column[known], (count, len(projection))) @ projection
    # A cell of nothing but new tokens, such as a new category, gets a direction from their hashes.
    if (lost := ~np.asarray(vectors.any(1))[row]).any():
        bits = splitmix64(key[lost, None] + np.arange(-(-vectors.shape[1] // 64), dtype=np.uint64))
        signs = np.unpackbits(bits.view(np.uint8), axis=1)[:, : vectors.shape[1]] - np.float32(0.5)
        vectors += _incidence(row[lost], np.arange(len(signs)), (count, len(signs))) @ signs
    return vectors[cell]


def _tokens(spec: ColumnSpec, cells: Any) -> tuple[NDArray[np.int64], NDArray[np.uint64], NDArray[np.int64]]:
    """The distinct cells' tokens, each as its cell and its hash; and each row's cell."""
    if spec.kind == TEXT:
        return *_word_keys(cells), np.arange(len(cells))
    used, cell = np.unique(cells.codes, return_inverse=True)
    names = np.append(cells.categories.to_numpy(object), "")[used].tolist()  # -1 is an empty cell
    return *label_keys(names, spec.separators), cell


def _word_keys(text: Any) -> tuple[NDArray[np.int64], NDArray[np.uint64]]:
    """For each word of an Arrow array, and each pair of neighbouring words: its row, and its hash."""
    if pc.all(pc.string_is_ascii(text)).as_py():
        text, between = pc.ascii_lower(text), r"[^a-z0-9]+"
    else:
        text, between = pc.utf8_lower(pc.utf8_normalize(text, "NFKC")), r"[^\pL\pN\pM]+"
        text = pc.replace_substring_regex(text, _UNSPACED, r" \1 ")
    lists = pc.split_pattern_regex(text, between)
    words = pc.dictionary_encode(lists.flatten())
    codes, distinct = words.indices.to_numpy(), words.dictionary.to_numpy(zero_copy_only=False)
    filled = (distinct != "")[codes]
    row, key = pc.list_parent_indices(lists).to_numpy()[filled], hash_ids(distinct)[codes[filled]]
    paired = row[1:] == row[:-1]
    pairs = splitmix64(key[:-1][paired]) ^ key[1:][paired]
    return np.concatenate([row, row[1:][paired]]), np.concatenate([key, pairs])


def _incidence(row: NDArray[np.int64], column: NDArray[Any], shape: tuple[int, int]) -> Any:
    from scipy.sparse import csr_array  # loading a model does not need SciPy

    matrix = csr_array((np.ones(len(row), np.float32), (row, column)), shape=shape)
    matrix.data[:] = 1
    return matrix


def _fit_numbers(spec: ColumnSpec, cells: NDArray[np.float64], width: int) -> dict[str, NDArray[Any]]:
    """Overlapping bins of equal shares of the items, so that neither the unit nor an outlier matters."""
    filled = cells[np.isfinite(cells)]
    knots = np.unique(np.quantile(filled, np.linspace(0, 1, width))) if len(filled) else np.zeros(1)
    distances = np.subtract.outer(*[np.linspace(0, width - 1, len(knots))] * 2)
    return {"knots": knots, "projection": np.exp(-(distances**2)).astype(np.float16)}


def _of_numbers(spec: ColumnSpec, cells: NDArray[np.float64], arrays: Mapping[str, NDArray[Any]]) -> Floats:
    bins = np.stack([np.interp(cells, arrays["knots"], own) for own in arrays["projection"].T], 1)
    return np.where(np.isfinite(cells)[:, None], bins, 0).astype(np.float32)


def _fit_vectors(spec: ColumnSpec, cells: Floats, width: int) -> dict[str, NDArray[Any]]:
    """The leading principal components. Many encoders put all vectors in one cone, so the mean goes."""
    filled = _unit(cells[cells.any(1)][: SAMPLE_ROWS // 5])
    mean = filled.sum(0) / (len(filled) + 1)
    basis = np.eye(spec.length, min(width, spec.length))
    if spec.length > width:
        basis = np.linalg.eigh((filled - mean).T @ (filled - mean))[1][:, -width:]
    return {"mean": mean, "projection": basis.astype(np.float16)}


def _of_vectors(spec: ColumnSpec, cells: Floats, arrays: Mapping[str, NDArray[Any]]) -> Floats:
    return np.asarray((_unit(cells) - arrays["mean"]) @ arrays["projection"] * cells.any(1, keepdims=True))


def _unit(vectors: Floats) -> Floats:
    scaled = vectors / np.abs(vectors).max(1, keepdims=True, initial=1e-30)  # so that no square overflows
    return np.asarray(scaled / np.linalg.norm(scaled, axis=1, keepdims=True).clip(min=1e-30))


_METHODS: dict[str, tuple[Callable[..., dict[str, NDArray[Any]]], Callable[..., Floats]]] = {
    TEXT: (_fit_tokens, _of_tokens),
    CATEGORY: (_fit_tokens, _of_tokens),
    NUMBER: (_fit_numbers, _of_numbers),
    VECTOR: (_fit_vectors, _of_vectors),
}
"""By kind of column: the function that fits its arrays, and the one that embeds cells with them."""
