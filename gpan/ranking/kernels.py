"""The ranker's inner loops, compiled by Numba and cached on disk.

Lists of any length lie end to end: list q is `start[q]:start[q + 1]`. A `scratch` is zero before and after
a call, and the kernels hold the interpreter's lock, so threads may share one. `rows` are `Counts.rows`, and a
`rarity` is the `parts` of a `Patched`.
"""

from typing import Any

import numpy as np
from numba import njit
from numpy.typing import NDArray

from gpan.ranking.events import ITEM_BITS

Array = NDArray[Any]

NEAR, NEAR_LATELY, AFTER, AFTER_LATELY, BEFORE, SHARED, WALK = range(CHANNELS := 7)
"""What is counted for an item and its partner. `Counts` describes each."""
NEAR_REACH, SHARED_REACH = 10, 128
"""In events of one history. The second keeps the work linear, since pairs grow with a history's square."""

kernel = njit(cache=True, fastmath={"reassoc", "contract"}, error_model="numpy")


@kernel
def _largest(values: Array, count: int) -> Array:
    """The places of the `count` largest float32 `values`, ascending. A NaN is largest, so that it is found.

    It bisects for the threshold: a count is vectorised, where a heap mispredicts its branches.
    """
    if count >= len(values):
        return np.arange(len(values))
    bits, keys = values.view(np.int32), np.empty(len(values), np.int32)
    for place in range(len(keys)):  # integers in the same order
        key = bits[place] ^ (bits[place] >> 31 & 0x7FFFFFFF)
        keys[place] = key if values[place] == values[place] else 0x7FFFFFFF
    low, high, above = np.int64(-(2**31)), np.int64(2**31 - 1), np.int64(0)
    while low < high and above < count:  # `above` exceed `high`, and at least `count` reach `low`
        middle, exceeding = np.int32((low + high) >> 1), np.int32(0)
        for place in range(len(keys)):
            exceeding = np.int32(exceeding + (keys[place] > middle))
        if exceeding > count:
            low = np.int64(middle) + 1
        else:
            high, above = np.int64(middle), np.int64(exceeding)
    found, size, ties = np.empty(count + 1, np.int64), np.uint64(0), count - above
    for place in range(len(keys)):
        is_tie = (keys[place] == high) & (ties > 0)
        found[size], ties = place, ties - is_tie
        size += np.uint64((keys[place] > high) | is_tie)
    return found[:count]


@kernel
def _place_of(ascending: Array, value: int) -> int:
    """Or -1."""
    place = int(np.searchsorted(ascending, value))
    return place if place < len(ascending) and ascending[place] == value else -1


@kernel
def _dot(left: Array, right: Array) -> np.float32:
    total = np.float32(0)
    for column in range(len(left)):
        total += np.float32(left[column]) * right[column]
    return total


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
        at = _place_of(changed, int(item[place])) if len(changed) else -1
        values[place] *= rows[at] if at >= 0 else base[min(item[place], len(base) - 1)]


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

    The columns are dealt into lanes, and the best lie in the `count` lanes with the largest maxima.
    """
    best = np.zeros((len(scores), count), np.int64)
    lanes = min(12 * count, scores.shape[1])
    whole = scores.shape[1] // max(1, lanes) * lanes
    columns, values = np.empty(scores.shape[1], np.int64), np.empty(scores.shape[1], np.float32)
    for number in range(len(scores)):
        row = scores[number]
        maxima = row[:lanes].copy()
        for first in range(lanes, whole, max(1, lanes)):
            part = row[first : first + lanes]
            for lane in range(lanes):
                maxima[lane] = part[lane] if part[lane] > maxima[lane] else maxima[lane]
        size = 0
        for lane in _largest(maxima, count):
            for column in range(lane, whole, lanes):
                columns[size], values[size] = column, row[column]
                size += 1
        for column in range(whole, len(row)):
            columns[size], values[size] = column, row[column]
            size += 1
        for rank, place in enumerate(_largest(values[:size], count)):
            best[number, rank] = columns[place]
    return best


@kernel
def best_others(scores: Array, columns: Array, own: Array, count: int) -> tuple[Array, Array]:
    """`top_columns` and their scores, where each row's `own` items count as -inf.

    Those are (row, item) keys, and `columns` has each item's column or a negative number.
    """
    kept = np.empty(len(own), np.float32)
    for number, key in enumerate(own):
        column = columns[min(key & ITEM_BITS, len(columns) - 1)]
        if column >= 0:
            kept[number], scores[key >> 32, column] = scores[key >> 32, column], -np.inf
    best = top_columns(scores, count)
    found = np.empty(best.shape, np.float32)
    for row in range(len(best)):
        for rank in range(count):
            found[row, rank] = scores[row, best[row, rank]]
    for number, key in enumerate(own):
        column = columns[min(key & ITEM_BITS, len(columns) - 1)]
        if column >= 0:
            scores[key >> 32, column] = kept[number]
    return best, found


@kernel
def best_lists(
    keys: Array, scores: Array, is_allowed: Array, queries: int, k: int
) -> tuple[Array, Array, int]:
    """Ascending (query, item) keys -> each query's best `k` scores, padded with -inf, and their items.

    Ties go to the lower item. Also returns the length of the shortest list.
    """
    lengths = np.bincount(keys[is_allowed] >> 32, minlength=queries)
    k = min(k, max(1, lengths.max()))
    best, items = np.full((queries, k), -np.inf, np.float32), np.zeros((queries, k), np.int64)
    places, negated = np.empty(len(keys), np.int64), np.empty(len(keys), np.float32)
    place = 0
    for query in range(queries):
        size = 0
        while place < len(keys) and keys[place] >> 32 == query:
            if is_allowed[place]:
                places[size], negated[size] = place, -scores[place]
                size += 1
            place += 1
        for rank, at in enumerate(np.argsort(negated[:size], kind="mergesort")[:k]):
            best[query, rank], items[query, rank] = -negated[at], keys[places[at]] & ITEM_BITS
    return best, items, lengths.min()


@kernel
def laid_out(keys: Array, own_keys: Array, queries: int) -> tuple[Array, Array, Array, Array, Array]:
    """For ascending (query, item) keys: their queries, their items, and where each query's begin.

    Then the place of each of the `own_keys`, or the one past the last; and for each key the last of those
    that equals it, or -1.
    """
    row, item, start = np.empty_like(keys), np.empty_like(keys), np.zeros(queries + 1, np.int64)
    for place, key in enumerate(keys):
        row[place], item[place] = key >> 32, key & ITEM_BITS
        start[row[place] + 1] = place + 1
    for query in range(queries):
        start[query + 1] = max(start[query], start[query + 1])
    places, latest = np.full(len(own_keys), len(keys)), np.full(len(keys), -1)
    for event, key in enumerate(own_keys):
        place = _place_of(keys, key)
        if place >= 0:
            places[event], latest[place] = place, event
    return row, item, start, places, latest


@kernel
def places(keys: Array, ascending: Array) -> Array:
    """The place of each of the `keys` among the `ascending` ones, or -1."""
    found = np.empty(keys.size, np.int64)
    for number, key in enumerate(keys.flat):
        found[number] = _place_of(ascending, key)
    return found.reshape(keys.shape)


@kernel
def logits(
    table: Array, scales: Array | None, biases: Array, vectors: Array, bonus: tuple[Array, Array], keys: Array
) -> Array:
    """Of ascending (query, item) keys, from the items' scaled rows. An item past the `table` gets 0."""
    found = np.zeros(len(keys), np.float32)
    for place, key in enumerate(keys):
        item = key & ITEM_BITS
        if item < len(table):
            product = _dot(table[item], vectors[key >> 32])
            found[place] = (product if scales is None else product * scales[item]) + biases[item]
    for number, key in enumerate(bonus[0]):
        place = _place_of(keys, key)
        if place >= 0:
            found[place] += bonus[1][number]
    return found


@kernel
def largest_by_query(keys: Array, values: Array, columns: Array, queries: int) -> Array:
    """[queries]: among the `values` of those (query, item) keys whose items have a column; or -inf."""
    found = np.full(queries, -np.inf, np.float32)
    for place, key in enumerate(keys):
        if columns[min(key & ITEM_BITS, len(columns) - 1)] >= 0:
            found[key >> 32] = max(found[key >> 32], values[place])
    return found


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
            scratch[min(item[event], len(scratch) - 1)] = -1
            most += rows[1][event]
        found = np.empty(most + 1, np.int32)
        sums = np.zeros(most + 1, np.float32)  # the first takes the query's own items
        size = 0
        for event in range(start[query], start[query + 1]):
            if weights[event, WALK] == 0:
                continue
            partners, values = _row(rows, event)
            for pair in range(len(partners)):  # without a branch, which would be mispredicted
                partner, total = np.uint32(partners[pair]), np.float32(0)
                for channel in range(CHANNELS):
                    total += weights[event, channel] * values[pair, channel]
                found[size] = partner
                is_new = scratch[partner] == 0
                size += is_new
                scratch[partner] += is_new * size
                sums[max(scratch[partner], 0)] += total
        sums = sums[1:]
        _scale_by_item(sums[:size], found, rarity)
        for place in range(size):
            scratch[found[place]] = 0
        for event in range(start[query], start[query + 1]):
            scratch[min(item[event], len(scratch) - 1)] = 0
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
    """-> [n, candidates]: for each of the n `channels`, its weighted sum over the candidate's query's items.

    `sources` are the queries' starts, and the [n] weights of each of their items' `rows`. The last place of
    the `scratch` stands for all items past it, and is no partner.
    """
    start, weights = sources
    candidate_start, candidate = candidates
    sums, last = np.zeros((len(channels), len(candidate)), np.float32), len(scratch) - 1
    pairs, places = np.empty((2, 1 + (rows[1].max() if len(weights) else 0)), np.uint32)
    for query in range(len(start) - 1):
        for place in range(candidate_start[query], candidate_start[query + 1]):
            scratch[min(candidate[place], last)] = place + 1
        for event in range(start[query], start[query + 1]):
            partners, values = _row(rows, event)
            size = np.uint64(0)
            for pair in range(len(partners)):  # without a branch, which would be mispredicted
                place = scratch[np.uint32(partners[pair])]
                pairs[size], places[size] = pair, place - 1
                size += np.uint64(place > 0)
            for n in range(len(channels)):
                weight, channel = weights[event, n], np.uint64(channels[n])
                if weight:
                    for hit in range(size):
                        sums[n, places[hit]] += weight * values[pairs[hit], channel]
        for place in range(candidate_start[query], candidate_start[query + 1]):
            scratch[min(candidate[place], last)] = 0
    return sums


@kernel
def products(table: Array, edges: Array, vectors: Array, row: Array, item: Array) -> Array:
    """[items, width], [queries, n, width] -> [n, blocks, pairs]: the products of each (row, item).

    Block b is the columns `edges[b]:edges[b + 1]`. The table's last row stands for all items past it.
    """
    found = np.empty((vectors.shape[1], len(edges) - 1, len(item)), np.float32)
    for pair in range(len(item)):
        for block in range(len(edges) - 1):
            own = table[min(item[pair], len(table) - 1), edges[block] : edges[block + 1]]
            for n in range(vectors.shape[1]):
                found[n, block, pair] = _dot(own, vectors[row[pair], n, edges[block] : edges[block + 1]])
    return found


@kernel
def likeness(
    table: Array, scales: Array | None, sources: tuple[Array, Array, Array], row: Array, item: Array
) -> tuple[Array, Array]:
    """Compare each (row, item) with that query's items, by products of the `table`'s scaled rows.

    `sources` are the queries' starts, their items, and which of those to use. Returns [3, pairs]: the product
    with the query's last item, the mean product, and the largest if it is positive, else 0; and the item that
    has that one, or -1. `row` is ascending. An item past the table is like none.
    """
    start, own, is_used = sources
    found = np.zeros((3, len(item)), np.float32)
    nearest = np.full(len(item), -1)
    events, vectors = np.empty(len(own), np.int64), np.empty((0, table.shape[1]), np.float32)
    vector, used, is_last = np.empty(table.shape[1], np.float32), 0, False
    for pair in range(len(item)):
        if pair == 0 or row[pair] != row[pair - 1]:
            used = 0
            for event in range(start[row[pair]], start[row[pair] + 1]):
                events[used], is_last = event, is_used[event]
                used += is_last
            vectors = np.empty((used, table.shape[1]), np.float32)
            for place in range(used):
                _scaled_row(table, scales, own[events[place]], vectors[place])
        _scaled_row(table, scales, item[pair], vector)
        product = total = largest = np.float32(0)
        best = -1
        for place in range(used):
            product = np.float32(0)
            for column in range(len(vector)):
                product += vector[column] * vectors[place, column]
            total += product
            best = own[events[place]] if product > largest else best
            largest = max(largest, product)
        found[0, pair], found[1, pair], found[2, pair] = product * is_last, total / max(used, 1), largest
        nearest[pair] = best
    return found, nearest


@kernel
def _scaled_row(table: Array, scales: Array | None, item: int, out: Array) -> None:
    at = min(item, len(table) - 1)
    scale = np.float32((item == at) * (1 if scales is None else scales[at]))
    for column in range(len(out)):
        out[column] = np.float32(table[at, column]) * scale
