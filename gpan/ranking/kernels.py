"""The ranker's inner loops, compiled by Numba and cached on disk.

Lists of any length lie end to end: list q is `start[q]:start[q + 1]`. A `scratch` is zero before and after
a call, and the kernels hold the interpreter's lock, so threads may share one.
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
    table: tuple[Array, Array, Array, Array, Array],
    decay: Array,
    rarity: Array,
    kept: int,
    free: int,
) -> int:
    """Add the pairs that a new event takes part in, and write each changed row anew from place `free` on.

    `fading`, [events, 2], weighs an event in the two channels that favour late ones, and `by_item` sorts the
    events. `decay`, [items, channels], ages what a row holds. Returns the next free place.
    """
    start, history, item, step, is_first, is_new = events
    row_offset, row_size, partners, values, totals = table
    slot = np.full(len(rarity), -1, np.int32)
    found = np.empty(len(rarity), np.int32)
    sums = np.zeros((len(rarity), CHANNELS), np.float32)
    at = 0
    while at < len(by_item):
        own = item[by_item[at]]
        size = row_size[own]
        for place in range(size):
            found[place] = partners[row_offset[own] + place]
            slot[found[place]] = place
            for channel in range(CHANNELS):
                sums[place, channel] = values[row_offset[own] + place, channel] * decay[own, channel]
        for channel in range(CHANNELS):
            totals[own, channel] *= decay[own, channel]
            for place in range(size):
                totals[own, channel] -= sums[place, channel]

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
                place = slot[item[other]]
                if place < 0:
                    place = slot[item[other]] = size
                    found[size] = item[other]
                    size += 1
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
                totals[own, channel] += sums[place, channel]
        for place in range(size):
            for channel in (NEAR_LATELY, AFTER, AFTER_LATELY, WALK, SHARED):
                strength[place] += sums[place, channel] / (totals[own, channel] + 1)
            strength[place] *= rarity[found[place]]
        row_offset[own] = free
        row_size[own] = min(size, kept)
        for place in _largest(strength, kept):
            partners[free] = found[place]
            for channel in range(CHANNELS):
                values[free, channel] = sums[place, channel]
            free += 1
        for place in range(size):
            slot[found[place]] = -1
            for channel in range(CHANNELS):
                sums[place, channel] = 0
    return free


@kernel
def best_partners(
    sources: tuple[Array, Array, Array], table: tuple[Array, ...], rarity: Array, count: int, scratch: Array
) -> tuple[Array, Array]:
    """For each query, the `count` other items most strongly paired with its own, and how strongly.

    `sources` are the queries' starts, their items, and each item's [channels] weights. Both results are
    [queries, count], strongest first, and a spare place has the strength 0.
    """
    start, item, weights = sources
    row_offset, row_size, partners, values = table
    best = np.zeros((len(start) - 1, count), np.int64)
    strengths = np.zeros((len(start) - 1, count), np.float32)
    for query in range(len(start) - 1):
        most = 0
        for event in range(start[query], start[query + 1]):
            scratch[item[event]] = -1
            most += row_size[item[event]]
        found = np.empty(most, np.int32)
        sums = np.zeros(most, np.float32)
        size = 0
        for event in range(start[query], start[query + 1]):
            if weights[event, WALK] == 0:
                continue
            for pair in range(row_offset[item[event]], row_offset[item[event]] + row_size[item[event]]):
                if scratch[partners[pair]] == 0:
                    found[size] = partners[pair]
                    size += 1
                    scratch[partners[pair]] = size
                if scratch[partners[pair]] > 0:
                    total = np.float32(0)
                    for channel in range(CHANNELS):
                        total += weights[event, channel] * values[pair, channel]
                    sums[scratch[partners[pair]] - 1] += total
        for place in range(size):
            sums[place] *= rarity[found[place]]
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
    sources: tuple[Array, Array, Array],
    table: tuple[Array, ...],
    channels: Array,
    candidates: tuple[Array, Array],
    scratch: Array,
) -> Array:
    """-> [candidates, n]: for each of the n `channels`, its weighted sum over the candidate's query's items.

    `sources` are the queries' starts, their items, and each item's [n] weights.
    """
    start, item, weights = sources
    row_offset, row_size, partners, values = table
    candidate_start, candidate = candidates
    sums = np.zeros((len(candidate), len(channels)), np.float32)
    for query in range(len(start) - 1):
        for place in range(candidate_start[query], candidate_start[query + 1]):
            scratch[candidate[place]] = place + 1
        for event in range(start[query], start[query + 1]):
            for pair in range(row_offset[item[event]], row_offset[item[event]] + row_size[item[event]]):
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
    table: Array, sources: tuple[Array, Array, Array], row: Array, item: Array
) -> tuple[Array, Array]:
    """Compare each (row, item) with that query's items, by products of the `table`'s rows.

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
        vector = table[item[pair]]
        for place, event in enumerate(events):
            product = np.float32(0)
            for column in range(len(vector)):
                product += np.float32(vector[column]) * vectors[place, column]
            found[1, pair] += product / len(events)
            if event == end - 1:
                found[0, pair] = product
            if product > found[2, pair]:
                found[2, pair] = product
                nearest[pair] = own[event]
    return found, nearest
