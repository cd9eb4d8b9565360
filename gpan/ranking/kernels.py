"""The ranker's inner loops, compiled by Numba and cached on disk.

Lists of any length lie end to end: list q is `start[q]:start[q + 1]`. A `scratch` is zero before and after
a call, and the kernels hold the interpreter's lock, so threads may share one. `rows` are `Counts.rows`, and a
`rarity` is the `parts` of a `Patched`.
"""

from typing import Any

import numpy as np
from numba import njit
from numpy.typing import NDArray

Array = NDArray[Any]

NEAR, NEAR_LATELY, AFTER, AFTER_LATELY, BEFORE, SHARED, WALK = range(CHANNELS := 7)
"""What is counted for an item and its partner. `Counts` describes each."""
NEAR_REACH, SHARED_REACH = 10, 128
"""In events of one history. The second keeps the work linear, since pairs grow with a history's square."""

kernel = njit(cache=True, fastmath={"reassoc", "contract"}, error_model="numpy")


@kernel
def _sift_down(heap: Array, values: Array, node: Any) -> None:
    while 2 * node + 1 < len(heap):
        child = 2 * node + 1
        if child + 1 < len(heap) and values[heap[child + 1]] < values[heap[child]]:
            child += 1
        if values[heap[child]] >= values[heap[node]]:
            break
        heap[node], heap[child] = heap[child], heap[node]
        node = child


@kernel
def _largest(values: Array, count: int) -> Array:
    """The places of the `count` largest `values`, in no order."""
    heap = np.arange(min(count, len(values)))  # its root is the smallest value kept
    if count < len(values):
        for node in range(count // 2, -1, -1):
            _sift_down(heap, values, node)
        for place in range(count, len(values)):
            if values[place] > values[heap[0]]:
                heap[0] = place
                _sift_down(heap, values, np.int64(0))
    return heap


@kernel
def _row(rows: tuple[Array, ...], number: int) -> tuple[Array, Array]:
    """The partners and the [partners, channels] values of one of the `rows`."""
    offset, size = rows[0][number], rows[1][number]
    partners, values = rows[2], rows[3]
    if offset >= len(partners):
        offset, partners, values = offset - len(partners), rows[4], rows[5]
    return partners[offset : offset + size], values[offset : offset + size]


@kernel
def _scale_by_item(values: Array, item: Array, rarity: tuple[Array, Array, Array]) -> None:
    base, changed, rows = rarity
    for place in range(len(values)):
        at = np.searchsorted(changed, item[place]) if len(changed) else 0
        is_changed = at < len(changed) and changed[at] == item[place]
        values[place] *= rows[at] if is_changed else base[min(item[place], len(base) - 1)]


@kernel
def copy_rows(rows: tuple[Array, ...], partners: Array, values: Array) -> None:
    """Write them end to end."""
    end = 0
    for number in range(len(rows[0])):
        own_partners, own_values = _row(rows, number)
        for pair in range(len(own_partners)):
            partners[end] = own_partners[pair]
            for channel in range(CHANNELS):
                values[end, channel] = own_values[pair, channel]
            end += 1


@kernel
def top_columns(scores: Array, count: int) -> Array:
    """[rows, columns] -> [rows, count]: the columns of each row's largest scores, in no order.

    At least `count` scores reach the `count`-th largest of some disjoint maxima, and few others do.
    """
    best = np.zeros((len(scores), count), np.int64)
    lanes = min(12 * count, scores.shape[1])
    columns = np.empty(scores.shape[1], np.int64)
    for number in range(len(scores)):
        row = scores[number]
        maxima = row[:lanes].copy()
        for first in range(lanes, len(row) - lanes + 1, lanes):
            part = row[first : first + lanes]
            for lane in range(lanes):
                maxima[lane] = part[lane] if part[lane] > maxima[lane] else maxima[lane]
        threshold = maxima[_largest(maxima, count)].min()
        size = 0
        for lane in range(lanes):
            skipped = (len(row) // lanes * lanes) if maxima[lane] < threshold else 0
            for column in range(lane + skipped, len(row), lanes):
                if not row[column] < threshold:  # a NaN is taken, so that it is found
                    columns[size] = column
                    size += 1
        for rank, place in enumerate(_largest(row[columns[:size]], count)):
            best[number, rank] = columns[place]
    return best


@kernel
def first_occurrences(start: Array, item: Array, items: int) -> Array:
    """For each event, whether it is its history's first on that item."""
    last_history = np.full(items, -1, np.int32)
    is_first = np.empty(len(item), np.bool_)
    for history in range(len(start) - 1):
        for event in range(start[history], start[history + 1]):
            is_first[event] = last_history[item[event]] != history
            last_history[item[event]] = history
    return is_first


@kernel
def count_pairs(
    events: tuple[Array, Array, Array, Array, Array, Array],
    fading: Array,
    by_item: Array,
    rows: tuple[Array, ...],
    totals: Array,
    decay: Array,
    rarity: tuple[Array, Array, Array],
    kept: int,
    free: int,
    scratch: Array,
) -> int:
    """Add the pairs that a new event takes part in, and append each of the `rows` anew from place `free` on.

    `fading`, [events, 2], weighs an event in the two channels that favour late ones, and `by_item` sorts the
    events. The `rows`, their `totals` and the `decay` that ages them are those of the events' items,
    ascending. Returns the next free place.
    """
    start, history, item, step, is_first, is_new = events
    row_offset, row_size, base_partners, _, partners, values = rows
    found = np.empty(min(len(scratch), len(item) + row_size.max()), np.int32)
    sums = np.zeros((len(found), CHANNELS), np.float32)
    at = 0
    for row in range(len(row_size)):
        own = item[by_item[at]]
        size = row_size[row]
        old_partners, old_values = _row(rows, row)
        for place in range(size):
            found[place] = old_partners[place]
            scratch[found[place]] = place + 1
            for channel in range(CHANNELS):
                sums[place, channel] = old_values[place, channel] * decay[row, channel]
        for channel in range(CHANNELS):
            totals[row, channel] *= decay[row, channel]
            for place in range(size):
                totals[row, channel] -= sums[place, channel]

        while at < len(by_item) and item[by_item[at]] == own:
            event = by_item[at]
            first = start[history[event]]
            end = start[history[event] + 1]
            reach = SHARED_REACH if is_first[event] else NEAR_REACH
            for other in range(max(first, event - reach), min(end, event + reach + 1)):
                distance = abs(other - event)
                is_shared = is_first[event] and is_first[other]
                later = max(event, other)
                if item[other] == own or not is_new[later] or not (is_shared or distance <= NEAR_REACH):
                    continue
                place = scratch[item[other]] - 1
                if place < 0:
                    place, found[size] = size, item[other]
                    size += 1
                    scratch[item[other]] = size
                if is_shared:
                    sums[place, SHARED] += 1
                    sums[place, WALK] += 1 / min(end - first, 2 * SHARED_REACH)
                if distance <= NEAR_REACH:
                    sums[place, NEAR] += 1 / np.sqrt(distance)
                    sums[place, NEAR_LATELY] += fading[later, 0] / np.sqrt(distance)
                    if step[other] != step[event]:
                        sums[place, AFTER if other > event else BEFORE] += 1 / distance
                        sums[place, AFTER_LATELY] += (other > event) * fading[later, 1] / distance
            at += 1

        strength = np.zeros(size, np.float32)
        for place in range(size):
            for channel in range(CHANNELS):
                totals[row, channel] += sums[place, channel]
        for place in range(size):
            for channel in (NEAR_LATELY, AFTER, AFTER_LATELY, WALK, SHARED):
                strength[place] += sums[place, channel] / (totals[row, channel] + 1)
        _scale_by_item(strength, found, rarity)
        row_offset[row] = len(base_partners) + free
        row_size[row] = min(size, kept)
        for place in _largest(strength, kept):
            partners[free] = found[place]
            for channel in range(CHANNELS):
                values[free, channel] = sums[place, channel]
            free += 1
        for place in range(size):
            scratch[found[place]] = 0
            for channel in range(CHANNELS):
                sums[place, channel] = 0
    return free


@kernel
def best_partners(
    sources: tuple[Array, Array, Array],
    rows: tuple[Array, ...],
    rarity: tuple[Array, Array, Array],
    count: int,
    scratch: Array,
) -> tuple[Array, Array]:
    """For each query, the `count` other items most strongly paired with its own, and how strongly.

    `sources` are the queries' starts, their items, and each item's [channels] weights. Both results are
    [queries, count], strongest first, and a spare place has the strength 0.
    """
    start, item, weights = sources
    best = np.zeros((len(start) - 1, count), np.int64)
    strengths = np.zeros((len(start) - 1, count), np.float32)
    for query in range(len(start) - 1):
        most = 0
        for event in range(start[query], start[query + 1]):
            scratch[item[event]] = -1
            most += rows[1][event]
        found = np.empty(most, np.int32)
        sums = np.zeros(most, np.float32)
        size = 0
        for event in range(start[query], start[query + 1]):
            if weights[event, WALK] == 0:
                continue
            partners, values = _row(rows, event)
            for pair in range(len(partners)):
                if scratch[partners[pair]] == 0:
                    found[size] = partners[pair]
                    size += 1
                    scratch[partners[pair]] = size
                if scratch[partners[pair]] > 0:
                    total = np.float32(0)
                    for channel in range(CHANNELS):
                        total += weights[event, channel] * values[pair, channel]
                    sums[scratch[partners[pair]] - 1] += total
        _scale_by_item(sums[:size], found, rarity)
        for place in range(size):
            scratch[found[place]] = 0
        for event in range(start[query], start[query + 1]):
            scratch[item[event]] = 0
        for taken, place in enumerate(_largest(sums[:size], count)):
            rank = taken
            while rank and strengths[query, rank - 1] < sums[place]:
                best[query, rank] = best[query, rank - 1]
                strengths[query, rank] = strengths[query, rank - 1]
                rank -= 1
            best[query, rank] = found[place]
            strengths[query, rank] = sums[place]
    return best, strengths


@kernel
def pair_sums(
    sources: tuple[Array, Array],
    rows: tuple[Array, ...],
    channels: Array,
    candidates: tuple[Array, Array],
    scratch: Array,
) -> Array:
    """-> [candidates, n]: for each of the n `channels`, its weighted sum over the candidate's query's items.

    `sources` are the queries' starts, and the [n] weights of each of their items' `rows`.
    """
    start, weights = sources
    candidate_start, candidate = candidates
    sums = np.zeros((len(candidate), len(channels)), np.float32)
    for query in range(len(start) - 1):
        for place in range(candidate_start[query], candidate_start[query + 1]):
            scratch[candidate[place]] = place + 1
        for event in range(start[query], start[query + 1]):
            partners, values = _row(rows, event)
            for pair in range(len(partners)):
                place = scratch[partners[pair]] - 1
                if place >= 0:
                    for n in range(len(channels)):
                        sums[place, n] += weights[event, n] * values[pair, channels[n]]
        for place in range(candidate_start[query], candidate_start[query + 1]):
            scratch[candidate[place]] = 0
    return sums


@kernel
def products(table: Array, edges: Array, vectors: Array, row: Array, item: Array) -> Array:
    """[items, width], [queries, n, width] -> [n, blocks, pairs]: the products of each (row, item).

    Block b is the columns `edges[b]:edges[b + 1]`.
    """
    found = np.empty((vectors.shape[1], len(edges) - 1, len(item)), np.float32)
    for pair in range(len(item)):
        for block in range(len(edges) - 1):
            own = table[item[pair], edges[block] : edges[block + 1]]
            for n in range(vectors.shape[1]):
                vector = vectors[row[pair], n, edges[block] : edges[block + 1]]
                total = np.float32(0)
                for column in range(len(own)):
                    total += np.float32(own[column]) * vector[column]
                found[n, block, pair] = total
    return found


@kernel
def likeness(
    table: Array, scales: Array | None, sources: tuple[Array, Array, Array], row: Array, item: Array
) -> tuple[Array, Array]:
    """Compare each (row, item) with that query's items, by products of the `table`'s scaled rows.

    `sources` are the queries' starts, their items, and which of those to use. Returns [3, pairs]: the product
    with the query's last item, the mean product, and the largest if it is positive, else 0; and the item that
    has that one, or -1. `row` is ascending.
    """
    start, own, is_used = sources
    found = np.zeros((3, len(item)), np.float32)
    nearest = np.full(len(item), -1)
    events, vectors = np.empty(0, np.int64), np.empty((0, table.shape[1]), np.float32)
    for pair in range(len(item)):
        first, end = start[row[pair]], start[row[pair] + 1]
        if pair == 0 or row[pair] != row[pair - 1]:
            events = first + np.flatnonzero(is_used[first:end])
            vectors = table[own[events]].astype(np.float32)
            if scales is not None:
                for place, event in enumerate(events):
                    for column in range(table.shape[1]):
                        vectors[place, column] *= scales[own[event]]
        vector = table[min(item[pair], len(table) - 1)]
        for place, event in enumerate(events):
            product = np.float32(0)
            for column in range(len(vector)):
                product += np.float32(vector[column]) * vectors[place, column]
            if scales is not None:
                product *= scales[item[pair]]
            found[1, pair] += product / len(events)
            if event == end - 1:
                found[0, pair] = product
            if product > found[2, pair]:
                found[2, pair] = product
                nearest[pair] = own[event]
    return found, nearest
