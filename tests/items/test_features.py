"""From cells to vectors, the index over them, and filters on the cells."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gpan.core.dataset import Vocabulary
from gpan.core.errors import InputError
from gpan.ingest.item_table import load_items, read_item_table, with_table
from gpan.items import featurizer
from gpan.items.catalogue import ItemCatalogue
from gpan.items.where import AttributeIndex
from tests.items.shop import TOPICS, table

TABLE = table()
TABLE.loc[:5, ["category", "price"]] = None


def catalogue(frame):
    items = Vocabulary(frame["item"])
    return ItemCatalogue.of(read_item_table(frame, items)).for_items(items)


def cosines(name, cells):
    values = catalogue(
        pd.DataFrame({"item": [f"i{n}" for n in range(len(cells))], name: cells})
    ).features.values
    return (values.float() @ values.float().T).numpy()


@pytest.mark.parametrize(
    "titles",
    [
        ("Red LEGO castle", "lego-Castle, blue", "Soft doll", "soft ball"),
        ("Большой Замок", "замок синий", "мягкая кукла", "мягкая сова"),
        ("红色积木城堡", "蓝色积木城堡", "柔软娃娃", "柔软的球"),
        ("あかいつみき", "あおいつみき", "人形ドレス", "人形の家"),
        ("लाल किला", "नीला किला", "नरम गुड़िया", "नरम गेंद"),
    ],
)
def test_titles_that_share_words_are_alike_in_any_script(titles):
    found = cosines("title", titles)
    assert min(found[0, 1], found[2, 3]) > 0.5 > found[:2, 2:].max()


def test_near_prices_and_near_paths_are_more_alike_than_far_ones():
    prices = cosines("price", [*np.arange(1.5, 40), 1e9])
    assert prices[0, 1] > prices[0, 8] > prices[0, 30] < prices[38, 39]
    paths = cosines("category", ["A > B > C", "A > B > D", "A > E > F", "G > H"])[0]
    assert paths[0] > paths[1] > paths[2] > paths[3] == 0


def test_the_projection_keeps_the_cosines_of_tf_idf(monkeypatch):
    rng = np.random.default_rng(0)
    cells = ["|".join(f"t{n}" for n in rng.zipf(1.2, 4) % 400) for _ in range(300)]
    projected = cosines("tags", cells)
    monkeypatch.setitem(featurizer.WIDTHS, "category", 500)
    assert np.corrcoef(projected.ravel(), cosines("tags", cells).ravel())[0, 1] > 0.85


def test_a_stored_featurizer_gives_a_new_item_the_features_of_its_twin():
    before = catalogue(TABLE.assign(vec=list(np.random.default_rng(0).normal(size=(len(TABLE), 9)))))
    loaded = ItemCatalogue.from_stored(*before.stored(), before.items)
    twin = TABLE[20:21].assign(item="twin", vec=[np.random.default_rng(0).normal(size=(21, 9))[20]])
    values = with_table(loaded, twin)[0].features.values
    torch.testing.assert_close(values, torch.cat([before.features.values, before.features.values[20:21]]))


def test_a_later_table_changes_only_the_cells_that_it_has():
    before = catalogue(TABLE)
    after = with_table(before, pd.DataFrame({"SKU": ["i9", "a", "b"], "Category": "Boats"}))[0]
    assert after.items.ids[AttributeIndex(after).matching({"category": ["boats"]})].tolist() == [
        "i9",
        *after.items.ids[-2:],
    ]
    assert not AttributeIndex(before).matching({"category": ["boats"]}).any()
    width, values = after.features.widths[0], after.features.values.float()
    assert values[9, width:].equal(before.features.values[9, width:].float())
    assert (values[-1] @ values[-2]).item() == pytest.approx(1, abs=0.01)  # of a category that is new itself
    assert after.features.added == 2


INDEX = AttributeIndex(catalogue(TABLE))
LEVELS = [*(f"{name}s" for name in TOPICS), "Indoor", "TOYS>outdoor", "Toys > Indoor > legos", "Toy"]


@given(st.lists(st.sampled_from(LEVELS), max_size=3), st.floats(0, 30), st.floats(30, 70))
def test_where_is_a_plain_filter_of_the_rows(wanted, low, high):
    def fits(row):
        path = [] if pd.isna(row.category) else row.category.lower().split(" > ")
        levels = [[level.strip() for level in name.lower().split(">")] for name in wanted]
        return low <= row.price <= high and any(
            own == path[: len(own)] or own[0] in path[1:] for own in levels
        )

    found = INDEX.matching({"Category": wanted, "price": {"min": low, "max": high}})
    assert found.tolist() == [fits(row) for row in TABLE.itertuples()]


def test_an_empty_category_has_no_features_also_in_a_later_table():
    found = cosines("category", ["a", "b", "a", "b", None, None])
    assert not found[4:].any()
    grown, _ = with_table(catalogue(TABLE), TABLE[6:7].assign(item="new", category=None))
    assert pd.isna(next(cells for spec, cells in grown.attributes.items() if spec.name == "category")[-1])


def test_a_later_table_is_read_in_the_encoding_that_training_was_given(tmp_path):
    frame = TABLE.assign(category="Игрушки")
    frame.to_csv(path := tmp_path / "items.csv", index=False, encoding="cp1251")
    first = load_items(
        path, SimpleNamespace(rows=SimpleNamespace(item_ids=frame["item"])), "log.csv", "encoding=cp1251"
    )
    grown, _ = with_table(ItemCatalogue.from_stored(*first.stored(), first.items), path)
    assert torch.equal(grown.features.values, first.features.values)


def test_a_later_table_that_lost_its_leading_zeros_is_refused():
    frame = TABLE.assign(item=[f"{number:05}" for number in range(len(TABLE))])
    with pytest.raises(InputError, match="the model has '00007'"):
        with_table(catalogue(frame), frame[7:8].assign(item=7))
