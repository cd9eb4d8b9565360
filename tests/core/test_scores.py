import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gpan.core.dataset import Vocabulary
from gpan.core.scores import Entries, Scores, Shortlist
from gpan.recommender.item_filter import ItemFilter

ITEMS, UNKNOWN, ROWS = 12, 3, 3
PAIRS = st.sets(st.tuples(st.integers(0, ROWS - 1), st.integers(0, ITEMS + UNKNOWN - 1)), max_size=12)


def columns(pairs):
    return torch.tensor(sorted(pairs), dtype=torch.long).view(-1, 2).unbind(1)


@settings(max_examples=300)
@given(st.integers(0, 99), st.integers(1, ITEMS), st.integers(1, 20), PAIRS, st.none() | PAIRS, st.booleans())
def test_the_best_equal_a_plain_sort_with_the_rest_of_the_catalogue_last(seed, size, k, own, seen, filtered):
    rng = np.random.default_rng(seed)
    popularity = torch.from_numpy(rng.integers(4, size=ITEMS) / 8).float()
    full = torch.from_numpy(rng.integers(-3, 3, size=(ROWS, ITEMS + UNKNOWN))).float()
    excluded = torch.from_numpy(rng.random(ITEMS + UNKNOWN) < 0.4 * filtered)
    shortlist = Shortlist.of(popularity, size)
    scores = Scores(full[:, shortlist.items], shortlist).with_entries(
        Entries(*columns(own), full[columns(own)])
    )
    if filtered:
        ids = np.arange(ITEMS + UNKNOWN).astype(str).astype(object)
        scores = ItemFilter(Vocabulary(ids[:ITEMS]), None, ids[excluded.numpy()]).apply(scores, ids[ITEMS:])
    best, items = scores.best(k, None if seen is None else columns(seen))

    by_popularity = sorted(range(ITEMS), key=lambda item: -popularity[item])
    for row in range(ROWS):
        scored = sorted({*by_popularity[:size], *(item for r, item in own if r == row)})
        order = sorted(scored, key=lambda item: -full[row, item]) + [
            i for i in by_popularity if i not in scored
        ]
        expected = [item for item in order if not excluded[item] and (row, item) not in (seen or ())][:k]
        assert items[row][best[row] > -torch.inf].tolist() == expected
        assert best[row].tolist() == sorted(best[row].tolist(), reverse=True)
