"""Item tables as users save them."""

import json

import numpy as np
import pandas as pd
import pytest
import torch

from gpan.core.dataset import Vocabulary
from gpan.core.errors import InputError
from gpan.ingest import item_rows
from gpan.ingest.item_table import read_item_table
from tests.items.shop import log, table

TABLE = table(0, 40)
KNOWN = Vocabulary(TABLE["item"][:30])
VECTORS = np.random.default_rng(0).integers(-99, 99, (40, 12)) / 8


def read(data, columns=None, known=KNOWN):
    return read_item_table(data, known, columns)


def kinds(frame):
    return {spec.name: spec.kind for spec in read(frame).columns}


def column(frame, name):
    found = read(frame)
    cells = next(cells for spec, cells in found.columns.items() if spec.name == name)
    return cells[Vocabulary(found.ids).encode(TABLE["item"])]


def with_title_and_gaps(frame, path):
    head, *rows = frame.to_csv(index=False).splitlines()
    path.write_text(
        "\n".join(
            ["Products,,,", "Exported,today,,", "", head, *rows[:9], ",,,", head, *rows[9:], "Total,,,9"]
        )
    )


FORMS = {
    "a.csv": lambda frame, path: frame.to_csv(path, index=False),
    "semicolons.csv": lambda frame, path: frame.to_csv(path, index=False, sep=";", decimal=","),
    "utf16.txt": lambda frame, path: frame.to_csv(path, index=False, sep="\t", encoding="utf-16"),
    "titled.csv": with_title_and_gaps,
    "reversed.csv.gz": lambda frame, path: frame.iloc[::-1, ::-1].to_csv(path, index=False),
    "twice.csv": lambda frame, path: pd.concat([frame, frame[:3]]).to_csv(path, index=False),
    "dollars.csv": lambda frame, path: frame.assign(price=frame["price"].map("${}".format)).to_csv(path),
    "a.parquet": lambda frame, path: frame.astype({"category": "category", "price": "float32"}).to_parquet(
        path
    ),
    "a.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "a.xlsx": lambda frame, path: frame.to_excel(path, index=False),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_of_a_table_reads_the_same(name, tmp_path):
    FORMS[name](TABLE, tmp_path / name)
    assert read(tmp_path / name).digest() == read(TABLE).digest()


def test_a_changed_cell_changes_the_digest():
    changed = [
        TABLE.assign(**{name: TABLE[name].shift(1).bfill()}) for name in ("title", "category", "price")
    ]
    assert len({read(frame).digest() for frame in (TABLE, *changed)}) == 4


def test_columns_are_told_apart_without_usual_names():
    frame = TABLE.set_axis(["Artikel", "a", "b", "c"], axis=1).assign(
        d=[7, 9] * 20, e=["x|y", "y|z"] * 20, f=list(VECTORS), g=[True, False] * 20, h=[[1, 2], [2]] * 20
    )
    others = dict.fromkeys("bdegh", "category")
    assert kinds(frame) == {"a": "text", "c": "number", "f": "vector", **others}


def test_columns_that_say_nothing_are_named_and_left_out():
    unused = {
        "ean": 4_000_000_000_000 + 17 * np.arange(40),
        "row": range(40),
        "slug": [f"p-{number}" for number in range(40)],
        "image": "https://shop.example/a.png",
        "listed": "2024-03-01",
        "note": None,
    }
    notes = read(TABLE.assign(**unused)).notes
    assert [key for key, note in notes.items() if note.startswith("not used")] == [
        f"column {n}" for n in unused
    ]
    assert notes["column slug"] == "not used: it is unique to each row"
    with pytest.raises(InputError, match=r"has 0 columns.*slug: not used: it is unique"):
        read(TABLE[["item"]].assign(slug=unused["slug"]))


@pytest.mark.parametrize(
    "cells",
    [
        {"embedding": list(VECTORS)},
        {"embedding": [row.astype(np.float32) if n % 2 else list(row) for n, row in enumerate(VECTORS)]},
        {"embedding": [json.dumps(list(row)) for row in VECTORS]},
        {"embedding": list(map(str, VECTORS))},
        {f"embedding_{n}": VECTORS[:, n] for n in reversed(range(12))},
    ],
)
def test_every_spelling_of_vectors_reads_the_same(cells):
    np.testing.assert_array_equal(column(TABLE.assign(**cells), "embedding"), VECTORS)


@pytest.mark.parametrize("cell", [["a", "b c"], "['a', 'b c']", '["a","b c"]', '{a,"b c"}', "a|b c"])
def test_every_spelling_of_a_list_reads_the_same(cell):
    assert set(column(TABLE.assign(tags=[cell] * 40), "tags")) == {"a|b c"}


@pytest.mark.parametrize("cell", [[["a", "b"], ["c"]], "[['a', 'b'], ['c']]"])
def test_lists_in_a_list_are_paths(cell):
    assert set(column(TABLE.assign(tags=[cell] * 40), "tags")) == {"a > b|c"}


def test_empty_cells_are_counted():
    frame = TABLE.assign(vec=list(VECTORS)).astype(object)
    frame.iloc[:3, 1:], frame.loc[3, "price"], frame.loc[4, "title"] = None, "on request", "NULL"
    notes = read(frame).notes
    assert [notes[f"column {name}"].partition("; ")[2] for name in ("title", "category", "price", "vec")] == [
        "4 empty",
        "3 empty",
        "3 empty; 1 not a number",
        "3 empty",
    ]


def test_a_title_of_a_megabyte_is_cut(tmp_path):
    TABLE.assign(title=["word " * 200_000, *TABLE["title"][1:]]).to_csv(tmp_path / "a.csv", index=False)
    assert read(tmp_path / "a.csv").notes["column title"] == "text; 1 cut to 2,000 characters"


def test_the_id_column_is_the_one_that_has_the_logs_ids():
    frame = TABLE.rename(columns={"item": "sku"}).assign(product_id=range(40))
    assert read(frame).id_column == "sku"
    assert read(frame, known=Vocabulary(["3", "4"])).id_column == "product_id"
    assert read(frame.rename(columns={"sku": "x"}), "session=a,item=x").id_column == "x"


def test_a_log_describes_its_own_items():
    events = log(300).merge(table()).assign(quantity=lambda rows: rows.index % 7, country="UK")
    events.loc[0, "title"], events.loc[::50, "country"] = "damaged", "FR"
    found = read_item_table(events, KNOWN, is_the_log=True)
    assert found.digest() == read(table()[table()["item"].isin(events["item"])]).digest()
    assert "differs between the events" in found.notes["column quantity"]


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (
            pd.concat([TABLE, TABLE[2:3].assign(price=1)]),
            "'i2' is listed twice, with another price: .*3 and .*41",
        ),
        (TABLE.assign(item="x" + TABLE["item"]), "the table has 'xi0', and the log has 'i0'"),
        (TABLE.assign(vec=[*VECTORS[:-1], VECTORS[0, :5]]), "row 40: vec of item 'i39' has 5 numbers.* 12"),
        (
            TABLE.assign(vec=[*VECTORS[:-1], np.append(VECTORS[0, 1:], np.nan)]),
            "'i39' has an entry that is no finite",
        ),
        (TABLE.assign(price="1,299"), "comma that may mark thousands"),
        (
            TABLE.assign(item=[None] * 9 + [*TABLE["item"][9:]]),
            "9 rows cannot be used.*row 1, which has no id",
        ),
        (TABLE.set_axis(["item", "a", "a", "b"], axis=1), "two columns named 'a'"),
        (TABLE.assign(**{f"c{n}x": ["a", "b"] * 20 for n in range(62)}), "65 columns.* 1 to 64"),
        (TABLE[:0], "no rows"),
    ],
)
def test_a_bad_table_is_refused_with_its_cause(frame, message):
    with pytest.raises(InputError, match=message):
        read(frame)


def test_a_table_past_the_memory_is_refused(monkeypatch):
    monkeypatch.setattr(item_rows, "memory_limit", lambda: 5000)
    with pytest.raises(InputError, match="past the limit"):
        read(TABLE)


@pytest.mark.parametrize("form", ["${:,}", "¥{:,}", "{:,}円", "R$ {}.00", "{} kr", "US${}", "Rs. {}"])
def test_prices_are_numbers_in_any_currency(form):
    prices = np.arange(40) * 37 + 1000
    assert column(TABLE.assign(price=[form.format(price) for price in prices]), "price").tolist() == [*prices]


def test_columns_are_told_by_their_cells_where_the_name_misleads():
    flags = {f"tag_{n}": (np.arange(40) % 10 == n) * 1 for n in range(10)}
    found = kinds(TABLE.assign(price_paid=np.arange(40) + 0.25, emb=list(torch.tensor(VECTORS)), **flags))
    assert (found["price_paid"], found["emb"], found["tag"]) == ("number", "vector", "vector")


def test_category_ids_with_gaps_read_as_pandas_wrote_them(tmp_path):
    TABLE.assign(category=[None, 3, 4, 3] * 10).to_csv(tmp_path / "items.csv", index=False)
    assert column(tmp_path / "items.csv", "category").categories.tolist() == ["3", "4"]
