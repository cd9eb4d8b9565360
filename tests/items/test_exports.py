"""Shops' exports: variants under products, lists of paths, prices and stock flags."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpan
from gpan.core.dataset import Vocabulary
from gpan.core.errors import InputError
from gpan.ingest.item_table import read_item_table, with_table
from gpan.items.catalogue import ItemCatalogue
from gpan.items.where import AttributeIndex
from tests.stored import FORMAT_3, MODELS_3, format_3

KINDS = ("Shirts", "Boots", "Hats")
PLAIN = pd.DataFrame(
    [
        (f"A{n}-{size}", f"p{n}", f"Model {n} of {KINDS[n % 3]}", KINDS[n % 3], size, 10.5 + 3 * n + place)
        for n in range(12)
        for place, size in enumerate("SML")
    ],
    columns=["sku", "product", "title", "category", "size", "price"],
)
SKUS, HANDLES = PLAIN["sku"].tolist(), PLAIN["product"].unique().tolist()
SHIRTS = set(PLAIN["sku"][PLAIN["category"] == "Shirts"])
FIRST = PLAIN["size"] == "S"
FLAT = PLAIN.drop(columns="product")


def shopify():
    rows = PLAIN.assign(title=PLAIN["title"].where(FIRST), category=PLAIN["category"].where(FIRST))
    rows = rows.rename(columns={"sku": "Variant SKU", "product": "Handle"})
    images = pd.DataFrame({"Handle": HANDLES, "Image Src": "https://shop.example/a.jpg"})
    return pd.concat([rows, images]).sort_values("Handle", kind="stable", ignore_index=True)


def woo(by_number=False):
    parents = PLAIN[FIRST].assign(sku=HANDLES, product=None, size="S, M, L", price=None)
    names = [f"id:{100 + n // 3}" for n in range(36)] if by_number else PLAIN["product"]
    rows = pd.concat([parents, PLAIN.assign(category=None, product=names)], ignore_index=True)
    return rows.assign(ID=rows.index + 100).rename(columns={"product": "Parent"})


def magento():
    children = ["|".join(f"sku=A{n}-{size},size={size}" for size in "SML") for n in range(12)]
    parents = FLAT[FIRST].assign(sku=HANDLES, size=None, price=None, configurable_variations=children)
    german = FLAT[["sku"]][::3].assign(store_view_code="de", title="Artikel")
    return pd.concat([german, FLAT.assign(category=None), parents], ignore_index=True)


def products():
    return [
        {
            "id": 9000 + n,
            "handle": handle,
            "title": rows["title"].iloc[0],
            "category": rows["category"].iloc[0],
            "variants": rows[["sku", "size", "price"]].assign(id=rows.index + 700).to_dict("records"),
        }
        for n, (handle, rows) in enumerate(PLAIN.groupby("product"))
    ]


EXPORTS = {
    "shopify": lambda: shopify().to_csv(index=False),
    "shopify reversed": lambda: shopify()[::-1].to_csv(index=False, sep=";"),
    "woo": lambda: woo().to_csv(index=False),
    "woo by number": lambda: woo(by_number=True)[::-1].to_csv(index=False),
    "magento": lambda: magento().to_csv(index=False),
    "feed": lambda: PLAIN.rename(columns={"sku": "id", "product": "item_group_id"}).to_csv(index=False),
    "json lines": lambda: "\n".join(map(json.dumps, products())),
    "json answer": lambda: json.dumps({"count": 12, "data": {"products": products()}}),
}


def catalogue(data, known=SKUS, **keywords):
    return ItemCatalogue.of(read_item_table(data, Vocabulary(known), **keywords))


def saved(items):
    about, tensors = items.stored()
    return ItemCatalogue.from_stored(json.loads(json.dumps(about)), tensors, items.items)


def meeting(items, **where):
    return set(items.items.ids[AttributeIndex(items).matching({name: [own] for name, own in where.items()})])


def cells(items, name):
    found = next(own for spec, own in items.attributes.items() if spec.name == name)
    return dict(zip(items.items.ids, found, strict=True))


@pytest.fixture(params=EXPORTS)
def export(request, tmp_path):
    (tmp_path / "export").write_text(EXPORTS[request.param]())
    return tmp_path / "export"


def test_variants_are_the_plain_table_and_a_parent_without_features(export):
    items = saved(catalogue(export))
    assert meeting(items, category="Shirts") == SHIRTS
    assert cells(items, items.parent.name) == dict(zip(SKUS, PLAIN["product"], strict=True))
    assert items.features.values.equal(catalogue(FLAT).features.values)
    assert with_table(items, export)[0].features.values.equal(items.features.values)


def test_a_log_of_products_gets_products(export):
    items = saved(catalogue(export, HANDLES[:9]))
    assert (set(items.listed), items.parent) == (set(HANDLES), None)
    assert meeting(items, category="Shirts") == {"p0", "p3", "p6", "p9"}
    assert cells(items, "price")["p1"] in (13.5, 14.5, 15.5)
    assert set(with_table(items, export)[0].listed) == set(HANDLES)


def test_a_parent_that_the_log_has_stays_with_its_variants():
    items = catalogue(woo(), [*SKUS, "p0"])
    assert set(items.listed) == {*SKUS, "p0"}
    assert meeting(items, Parent="p0") == {"p0", *SKUS[:3]}


@pytest.mark.parametrize("form", [shopify(), woo()], ids=["shopify", "woo"])
def test_a_sale_price_is_not_inherited(form):
    on_sale = form.isin(["A0-S"]).any(axis=1) | (form.index == 0)
    prices = cells(catalogue(form.assign(**{"Sale price": np.where(on_sale, 5, np.nan)})), "Sale price")
    assert np.isnan([prices["A0-M"], prices["A0-L"]]).all()


def test_shopifys_skus_may_be_quoted_shared_or_missing():
    rows = shopify().replace({"A0-S": "'007", "A0-M": "'007", "A0-L": None})
    assert meeting(catalogue(rows), Handle="p0") == {"007"}
    with pytest.raises(InputError, match="'A1-S' is listed twice"):
        catalogue(shopify().replace({"A0-S": "A1-S"}))


def test_a_vendor_is_a_category_and_a_list_of_images_is_no_feature():
    images = "https://shop.example/a.jpg, https://shop.example/b.jpg"
    items = catalogue(FLAT.assign(Vendor=[f"Maker {n}" for n in range(36)], Images=images))
    assert meeting(items, vendor="maker 1") == {"A0-M"}
    assert items.notes["column Images"] == "not used: it holds web addresses"


def test_a_parent_that_names_no_row_is_an_ordinary_category():
    items = catalogue(FLAT.rename(columns={"category": "parent"}))
    assert (items.parent, len(items.features.widths)) == (None, 4)


def test_a_log_that_describes_its_items_names_their_parent():
    events = pd.concat([PLAIN] * 3).rename(columns={"product": "item_group_id"}).assign(user="u")
    assert catalogue(events, is_the_log=True).parent.name == "item_group_id"


def test_a_new_product_comes_at_the_level_of_training():
    rows = woo()
    is_new = (rows["sku"] == "p0") | (rows["Parent"] == "p0")
    for known, added in ((SKUS, set(SKUS[:3])), (HANDLES, {"p0"})):
        before = saved(catalogue(rows[~is_new], known))
        after = with_table(before, rows[is_new])[0]
        assert meeting(after, category="Shirts") - set(before.listed) == added


@pytest.mark.parametrize(
    ("form", "sku", "parent"), [(shopify(), "Variant SKU", "Handle"), (woo(), "sku", "Parent")]
)
def test_later_variants_without_their_product_have_its_cells(form, sku, parent):
    later = pd.DataFrame({sku: ["A0-XL", "A0-S"], parent: "p0", "category": None, "price": 9})
    items = with_table(saved(catalogue(form)), later)[0]
    assert meeting(items, category="Shirts") == {*SHIRTS, "A0-XL"}
    assert "A0-XL" not in meeting(items, size="S") | meeting(items, size="M") | meeting(items, size="L")
    cleared = with_table(items, form.assign(category=form["category"].replace("Shirts", None)))[0]
    assert meeting(cleared, category="Shirts") == {"A0-XL"}


def test_later_products_are_refused_where_the_items_are_variants():
    with pytest.raises(InputError, match="Add the column Variant SKU"):
        with_table(catalogue(shopify()), pd.DataFrame({"Handle": HANDLES, "category": "Sale"}))


def test_format_3_reads_its_table_as_it_did_and_takes_a_new_one():
    rows = woo().rename(columns={"title": "title:token_seq"})
    items = saved(catalogue(rows, rules=3))
    assert items.digest == "80ea4faa9810b6aa"  # as 0.3.0 gives it
    assert meeting(with_table(items, rows)[0], category="Shirts") >= SHIRTS


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("Categories", "Shop > {}, Offers > Sale"),
        ("Categories", "Sale, Shop > {}"),
        ("Categories", "Default Category/{},Default Category/Sale"),
        ("class:token_seq", "{} Sale"),
    ],
)
def test_a_list_of_categories_has_each_entry(name, form):
    alone = form.replace(", Offers > Sale", "").replace("Sale, ", "").removesuffix(" Sale").split(",")[0]
    lists = [(form if n % 2 else alone).format(kind) for n, kind in enumerate(PLAIN["category"])]
    items, column = catalogue(PLAIN[["sku"]].assign(**{name: lists})), name.partition(":")[0]
    assert meeting(items, **{column: "Shirts"}) == SHIRTS
    assert meeting(items, **{column: "Sale"}) == set(SKUS[1::2])


def test_lists_of_paths_may_begin_in_a_later_table():
    paths = FLAT.assign(category="Shop > " + FLAT["category"])
    later = paths.assign(category=paths["category"] + ["", ", Offers > Sale"] * 18)
    items = with_table(catalogue(paths), later)[0]
    assert (meeting(items, category="Shirts"), meeting(items, category="Offers")) == (SHIRTS, set(SKUS[1::2]))


def test_a_comma_within_a_name_parts_nothing():
    items = catalogue(FLAT.assign(category="Clothing, Boots & Bags > " + FLAT["category"]))
    assert meeting(items, category="Clothing, Boots & Bags") == set(SKUS)
    assert not meeting(items, category="Clothing")
    escaped = catalogue(FLAT.assign(category=[r"Shop > Hats\, Caps, Sale", "Sale"] * 18))
    assert meeting(escaped, category="Hats, Caps") == set(SKUS[::2])


def numbers(texts, name="price"):
    found = cells(catalogue(FLAT[: len(texts)].drop(columns="price").assign(**{name: texts})), name)
    return [found[sku] for sku in SKUS[: len(texts)]]


@settings(max_examples=15, deadline=None)
@given(st.lists(st.integers(1, 3_000_000), max_size=5), st.sampled_from(["{} €", "{}", "kr {}", "${}"]))
def test_prices_with_points_for_thousands(prices, form):
    prices = [900, 1600, *prices]
    assert numbers([form.format(f"{price:,}".replace(",", ".")) for price in prices]) == prices


def test_a_point_is_read_as_the_other_cells_show():
    assert numbers(["1.299", "12,50"]) == [1299, 12.5]
    assert numbers(["1.299", "0.75"]) == [1.299, 0.75]
    assert numbers(["1.250", "2.500", "0"], "weight") == [1.25, 2.5, 0]
    with pytest.raises(InputError, match="point that may mark thousands"):
        numbers(["1.299 €", "1.659 €"])


FLAGS = [(False, True), (0, 1), ("FALSE", "TRUE"), ("no", "Yes"), ("out of stock", "in stock")]


@pytest.mark.parametrize("trained", [FLAGS[0], FLAGS[1], FLAGS[4]])
def test_yes_and_no_may_be_spelt_anew(trained):
    def table(flags, sold_out):
        return FLAT[["sku"]].assign(in_stock=[flags[n % sold_out > 0] for n in range(36)])

    before, expected = catalogue(table(trained, 2)), catalogue(table(trained, 4))
    for later in FLAGS:
        items = with_table(before, table(later, 4))[0]
        assert [len(meeting(items, in_stock=value)) for value in (True, "1", "no")] == [27, 27, 9]
        assert cells(items, "in_stock") == cells(expected, "in_stock")


def test_a_stock_level_is_a_yes_and_a_word_is_no_price():
    before = catalogue(FLAT.assign(in_stock=[True, False] * 18))
    items = with_table(before, FLAT[["sku"]].assign(in_stock=range(-1, 35)))[0]
    assert meeting(items, in_stock=False) == set(SKUS[:2])
    with pytest.raises(InputError, match=r"price of item .* is no number"):
        with_table(before, FLAT.assign(price="cheap"))


def test_details_that_few_items_have_or_that_differ_by_a_space(tmp_path):
    details = [
        {"Colour" + " " * (n % 2): KINDS[n % 2], f"fit {n} a": "x", f"care {n} a": "x"} for n in range(36)
    ]
    FLAT.assign(details=details).to_json(tmp_path / "meta", orient="records", lines=True)
    items = catalogue(tmp_path / "meta")
    assert [spec.name for spec in items.specs] == ["category", "details.Colour", "price", "size", "title"]
    assert meeting(items, **{"details.Colour": "Boots"}) == set(SKUS[1::2])
    assert "few items have it" in items.notes["column details.fit 3 a"]


def test_a_row_for_each_feature_is_refused_with_the_remedy():
    with pytest.raises(InputError, match=r"a row for each feature of an item\. Pivot it"):
        catalogue(FLAT[["sku", "category", "size"]].melt("sku", var_name="feature"))


def test_models_of_format_3_take_their_table_again_and_new_rows():
    rows = pd.read_csv(FORMAT_3 / "items.csv")
    new = rows[:1].assign(item="new", price="1.600,00 €", item_group_id="p")
    models = [model for name in MODELS_3 if (model := gpan.load(format_3(name))).items]
    assert models
    for model in models:
        grown = model.with_items(FORMAT_3 / "items.csv").with_items(new)
        assert grown.items.features.values[:-1].equal(model.items.features.values)
        assert meeting(grown.items, price=1600, category=rows["category"][0]) == {"new"}
