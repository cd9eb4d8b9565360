"""Each compiled loop against its obvious twin. That of `count_pairs` is in test_counts.py."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpan.ranking import kernels

ITEMS, QUERIES = 30, 4
RNGS = st.integers(0, 1000).map(np.random.default_rng)
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def lists(rng, *, distinct=False):
    """The starts, queries and items of some lists, of which some are empty."""
    lengths = rng.integers(6, size=QUERIES)
    item = np.concatenate([rng.choice(ITEMS, length, replace=not distinct) for length in lengths])
    return np.append(0, lengths.cumsum()), np.arange(QUERIES).repeat(lengths), item


def pair_table(rng, items):
    """The rows of `items`, which lie in any order in two pools; and all as [items, partners, channels]."""
    dense = rng.random((ITEMS, ITEMS, kernels.CHANNELS), np.float32) * (rng.random((ITEMS, ITEMS, 1)) < 0.2)
    offset, size, partners, values = np.zeros(ITEMS, np.int64), np.zeros(ITEMS, np.int32), [], []
    for item in rng.permutation(ITEMS):
        own = rng.permutation(np.flatnonzero(dense[item].any(1)))
        offset[item], size[item] = len(partners), len(own)
        partners += [*own]
        values += [*dense[item, own]]
    partners, values, edge = np.array(partners, np.int32), np.array(values), rng.choice(offset)
    return (offset[items], size[items], partners[:edge], values[:edge], partners[edge:], values[edge:]), dense


@given(RNGS, st.integers(1, 2000), st.integers(1, 40), st.sampled_from([1, 3, 10**6]))
def test_top_columns_are_those_of_a_sort(rng, width, count, levels):
    scores, count = rng.integers(levels, size=(3, width)).astype(np.float32), min(count, width)
    scores[rng.random(scores.shape) < rng.random()] = -np.inf
    for row, columns in zip(scores, kernels.top_columns(scores, count), strict=True):
        assert len(set(columns)) == count
        assert sorted(row[columns]) == sorted(row)[-count:]


def keys_of(rng):
    """Distinct (query, item) keys, ascending."""
    _, row, item = lists(rng, distinct=True)
    return np.sort((row << 32) + item)


@given(RNGS, st.integers(1, 12))
def test_best_others_are_the_best_once_the_own_items_are_struck_out(rng, count):
    scores, own = rng.normal(size=(QUERIES, 12)).astype(np.float32), keys_of(rng)
    items = rng.choice(ITEMS - 1, 12, replace=False)
    columns = np.full(ITEMS, -1)
    columns[items] = range(12)
    before = scores.copy()
    slow = np.where(np.isin((np.arange(QUERIES)[:, None] << 32) + items, own), -np.inf, scores)
    best, found = kernels.best_others(scores, columns, own, count)
    np.testing.assert_array_equal(np.sort(found), np.sort(slow)[:, -count:])
    np.testing.assert_array_equal(found, np.take_along_axis(slow, best, 1))
    np.testing.assert_array_equal(scores, before)


@given(RNGS, st.integers(1, 8))
def test_best_lists_are_those_of_a_sort_by_score_and_item(rng, k):
    keys = keys_of(rng)
    scores, allowed = rng.integers(3, size=len(keys)).astype(np.float32), rng.random(len(keys)) < 0.8
    best, items, shortest = kernels.best_lists(keys, scores, allowed, QUERIES, k)
    lengths = []
    for query in range(QUERIES):
        own = allowed & (keys >> 32 == query)
        slow, found = sorted(zip(-scores[own], keys[own] % 2**32, strict=True)), best[query] > -np.inf
        assert list(zip(-best[query, found], items[query, found], strict=True)) == slow[:k]
        lengths.append(len(slow))
    assert shortest == min(lengths)


@given(RNGS)
def test_laid_out_and_places_find_each_event_among_the_keys(rng):
    keys, (_, own_row, own_item) = keys_of(rng), lists(rng)
    own = (own_row << 32) + own_item
    row, item, start, places, latest = kernels.laid_out(keys, own, QUERIES)
    assert ((row << 32) + item).tolist() == keys.tolist()
    assert start.tolist() == [(row < query).sum() for query in range(QUERIES + 1)]
    assert places.tolist() == [[*keys, key].index(key) for key in own]
    assert kernels.places(own, keys).tolist() == [-1 if place == len(keys) else place for place in places]
    assert latest.tolist() == [max(np.flatnonzero(own == key), default=-1) for key in keys]


@given(RNGS)
def test_logits_are_a_dense_product_with_the_bonus_and_0_past_the_table(rng):
    table, vectors = (rng.normal(size=(rows, 5)).astype(np.float32) for rows in (ITEMS - 3, QUERIES))
    scales, biases = rng.random((2, ITEMS - 3), np.float32)
    keys, rewarded = keys_of(rng), keys_of(rng)
    amounts = rng.random(len(rewarded), np.float32)
    slow = np.pad(vectors @ table.T * scales + biases, [(0, 0), (0, 3)])
    slow[rewarded >> 32, rewarded % 2**32] += amounts
    fast = kernels.logits(table, scales, biases, vectors, (rewarded, amounts), keys)
    np.testing.assert_allclose(fast, slow[keys >> 32, keys % 2**32], **CLOSE)


@given(RNGS)
def test_first_occurrences(rng):
    start, _, item = lists(rng)
    item %= 4
    slow = [item[at] not in item[first:at] for first, end in pairwise(start) for at in range(first, end)]
    assert kernels.first_occurrences(start, item, 4).tolist() == slow


@given(RNGS, st.integers(1, ITEMS))
def test_best_partners_are_the_best_of_a_dense_product(rng, count):
    start, row, item = lists(rng)
    table, dense = pair_table(rng, item)
    weights = rng.random((len(item), kernels.CHANNELS), np.float32) * (rng.random((len(item), 1)) < 0.8)
    rarity, scratch = rng.random(ITEMS, np.float32), np.zeros(ITEMS, np.int32)
    changed = np.flatnonzero(rng.random(ITEMS) < 0.3)
    parts = np.where(np.isin(range(ITEMS), changed), 9, rarity), changed, rarity[changed]
    best, strengths = kernels.best_partners((start, item, weights), table, parts, count, scratch)
    for query in range(QUERIES):
        slow = np.einsum("ec,epc->p", weights[row == query], dense[item[row == query]]) * rarity
        slow[item[row == query]] = 0
        np.testing.assert_allclose(strengths[query, ::-1], np.sort(slow)[-count:], **CLOSE)
        found = strengths[query] > 0
        np.testing.assert_allclose(strengths[query, found], slow[best[query, found]], **CLOSE)
    assert not scratch.any()


@given(RNGS)
def test_pair_sums_are_those_of_a_dense_table(rng):
    start, row, item = lists(rng)
    table, dense = pair_table(rng, item)
    first, asked, candidate = lists(rng, distinct=True)
    channels, scratch = rng.integers(kernels.CHANNELS, size=3), np.zeros(ITEMS + 1, np.int32)
    weights = rng.random((len(item), 3), np.float32)
    sums = kernels.pair_sums((start, weights), table, channels, (first, candidate), scratch)
    for query, own, fast in zip(asked, candidate, sums.T, strict=True):
        slow = (weights * dense[item, own][:, channels])[row == query].sum(0)
        np.testing.assert_allclose(fast, slow, **CLOSE)
    assert not scratch.any()


@pytest.mark.parametrize("kind", [np.float32, np.int8])
@given(RNGS)
def test_products_are_those_of_each_block(kind, rng):
    table, edges = rng.normal(0, 5, (ITEMS, 20)).astype(kind), np.array([0, 3, 4, 20])
    vectors, (_, row, item) = rng.normal(size=(QUERIES, 2, 20)).astype(np.float32), lists(rng)
    terms = table[item, None] * vectors[row]
    slow = np.stack([terms[..., first:end].sum(2).T for first, end in pairwise(edges)], 1)
    np.testing.assert_allclose(kernels.products(table, edges, vectors, row, item), slow, **CLOSE)


@pytest.mark.parametrize("kind", [np.float32, np.int8])
@given(RNGS)
def test_likeness_is_the_last_the_mean_and_the_largest_positive_product(kind, rng):
    table = rng.normal(0, 5, (ITEMS, 9)).astype(kind)
    (start, _, own), (_, row, item) = lists(rng, distinct=True), lists(rng)
    is_used = rng.random(len(own)) < 0.7
    scales = rng.random(ITEMS, np.float32) if kind is np.float32 else None
    found, nearest = kernels.likeness(table, scales, (start, own, is_used), row, item)
    table = table if scales is None else table * scales[:, None]
    for query, candidate, fast, which in zip(row, item, found.T, nearest, strict=True):
        events = [event for event in range(start[query], start[query + 1]) if is_used[event]]
        products = {own[event]: table[own[event]].astype(float) @ table[candidate] for event in events}
        last = products[own[events[-1]]] if start[query + 1] - 1 in events else 0
        mean = sum(products.values()) / max(1, len(events))
        products = {-1: 0} | products
        np.testing.assert_allclose(fast, [last, mean, max(products.values())], **CLOSE)
        assert which == max(products, key=products.get)
