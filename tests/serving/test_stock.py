"""Stock lists as shops write them, for the server, the command line and Python."""

import gzip
import json

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpan
from gpan.core.dataset import Vocabulary
from gpan.ingest.stock import read_stock
from gpan.recommender import Recommender
from gpan.recommender.stock import IdSource
from gpan.serving.server.served_model import ServedModel
from gpan.serving.server.settings import ServerSettings
from gpan.serving.server.state import ServerState
from tests.stored import FORMAT_2

SOLD_OUT = ["A00-S", "A00-M", "A01-L"]
KNOWN = Vocabulary([*SOLD_OUT, "B", "0", "1", "2", "503", "0041", "Heat, The", "Up", "sku"])
ERROR_PAGE = "<html>\n<head><title>503 Service Unavailable</title></head>\n<body> 503 </body>\n</html>\n"


def lines(head, row):
    return head + "".join(row.format(item, n) + "\n" for n, item in enumerate(SOLD_OUT))


def read(folder, content, known=KNOWN):
    (file := folder / "stock").write_bytes(content.encode() if isinstance(content, str) else content)
    return read_stock(str(file), known)


SPELLINGS = {
    "plain": lines("", "{}"),
    "spaces, empty lines and a BOM": lines("\ufeff\n", " {} \r\n"),
    "a header": lines("Product ID\n", "{}"),
    "a header in German": lines("Artikelnummer;Bestand\n", "{};0"),
    "quoted": lines('"item"\n', '"{}"'),
    "quoted without a header": lines("", '"{}"'),
    "two columns": lines("sku,qty\n", "{},0"),
    "two columns without a header": lines("", "{},0"),
    "a title and semicolons": lines("Sold out today\n\nName;SKU;Price\n", "Shirt, red;{};9,90"),
    "numbered rows": lines("id\tsku\n", "{1}\t{0}"),
    "an index": pd.DataFrame({"sku": SOLD_OUT}).to_csv(),
    "UTF-16": lines("", "{}").encode("utf-16"),
    "gzip": gzip.compress(lines("sku,qty\n", "{},0").encode()),
    "Parquet": pd.DataFrame({"qty": 0, "sku": SOLD_OUT}).to_parquet(),
    "a JSON array": json.dumps(SOLD_OUT),
    "JSON records": json.dumps([{"sku": item, "qty": 0} for item in SOLD_OUT]),
    "a JSON object": json.dumps({"sold_out": SOLD_OUT}),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_gives_the_same_ids(tmp_path, spelling):
    assert read(tmp_path, SPELLINGS[spelling], Vocabulary(KNOWN.ids[:-1])) == SOLD_OUT


@pytest.mark.parametrize(
    ("content", "ids"),
    [
        ("", []),
        ("[]", []),
        ("sku,qty\n", []),
        ("item\n", []),
        ("Heat, The\nUp\nnew\n", ["Heat, The", "Up", "new"]),
        ('"Heat, The"\nUp\n', ["Heat, The", "Up"]),
        ("sku\nB\n", ["sku", "B"]),
        ("item\n1.0\n503.0\n", ["1", "503"]),
        ("sku,qty\nB,1\nnew,2\n", ["B", "new"]),
        ("sku,qty\nB,0\nUp,n/a\nA00-S,#REF!\n", ["B", "Up", "A00-S"]),
        ("sku,status\nB,sold out\nUp,discontinued\n", ["B", "Up"]),
    ],
)
def test_empty_lists_and_odd_ids(tmp_path, content, ids):
    assert read(tmp_path, content) == ids


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (ERROR_PAGE, "web page"),
        ("503 Service Unavailable\n", "No one column"),
        ('{"status": 503}', "No one column"),
        ("Forbidden\n", "No id in"),
        ("a00-s\na00-m\n", "the list has 'a00-s'"),
        ("41\n503\n", "leading zeros"),
        ("A00-S,A00-M,A01-L\n", "No one column"),
        ("sku,in_stock\nA00-S,0\nA00-M,1\n", "in stock and items that are not"),
        ("sku,in_stock\nA00-S,ja\nA00-M,nein\n", "in stock and items that are not"),
        ("sku,status\nA00-S,In stock\nA00-M,Out of stock\n", "in stock and items that are not"),
        ("Artikelnummer;Bestand\nA00-S;0\nA00-M;7\n", "in stock and items that are not"),
        ("sku,units\nA00-S,0\nA00-M,7\n", "in stock and items that are not"),
        ("A00-S,0\nA00-M,7\n", "in stock and items that are not"),
        ("sku,qty\nA00-S,0\nA00-M,0,0\n", "line 3"),
        ("sku,qty\n,0\n,0\n", "no id in its column"),
        (gzip.compress(b"A00-S\n" * 99, mtime=0)[:-9], "cut off"),
    ],
    ids=lambda text: repr(text)[:30],
)
def test_what_is_no_list_of_the_models_items_is_refused(tmp_path, content, cause):
    with pytest.raises(gpan.InputError, match=cause):
        read(tmp_path, content)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.text('ab1 ,;|:#"{<', min_size=1).map(str.strip).filter(bool), min_size=1, unique=True))
def test_one_id_a_line_loses_no_item_whatever_the_ids_hold(tmp_path_factory, ids):
    found = read(tmp_path_factory.getbasetemp(), "\n".join([*ids, "new"]), Vocabulary(ids))
    assert set(ids) <= set(found)


@pytest.fixture(scope="module")
def model():
    return gpan.load(FORMAT_2 / "pop")


def test_the_command_line_and_python_read_a_table_and_say_what_matches_nothing(cli, model, tmp_path):
    folder = FORMAT_2 / "pop"
    best = model.recommend([["3"]])["item"].tolist()
    (file := tmp_path / "sold-out").write_text(f"sku,qty\n{best[0]},0\n{best[1]},0\nnew,0\n")
    answer = cli.json("recommend", folder, "3", "nope", "-k", "2", f"--exclude=@{file}")
    assert [row["item"] for row in answer["rows"]] == best[2:4]
    assert answer["unknown"] == {"queries": ["nope"], "exclude": ["new"]}
    assert model.recommend([["3"]], 2, exclude=file)["item"].tolist() == best[2:4]
    for command in ("recommend", "similar"):
        assert f"write @{file}" in cli.refusal(command, folder, "3", f"--exclude={file}")
    assert "write @gone.csv" in cli.refusal("recommend", folder, "3", "--allow=gone.csv")
    with pytest.warns(UserWarning, match="exclude: none of its ids"):
        model.recommend([["3"]], exclude=file.read_text().splitlines())


def exclusions(state):
    """Those of the items 1 to 9 that the server leaves out, once a change has settled."""
    for _ in range(2):
        state.refresh_stock()
    offered = state.current.recommender.recommend([[]], allow=range(1, 10))["item"]
    return sorted(set("123456789") - set(offered))


def test_the_last_good_list_stays_in_a_worker_and_in_one_that_replaces_it(model, tmp_path):
    (file := tmp_path / "ids").write_text("1\n\n2\n")
    settings = ServerSettings("toy", exclude=IdSource.of([7, f"@{file}"], "exclude"), shared=tmp_path)
    state = ServerState(ServedModel(model, 1, None), settings)
    assert exclusions(state) == ["1", "2", "7"]
    file.write_text("3")
    state.refresh_stock()
    assert state.stock_sizes == {"exclude": 3}  # the file may be half written
    file.write_text("3\n4")
    assert exclusions(state) == ["3", "4", "7"]
    for content, cause in ((None, "No such file"), (ERROR_PAGE, "web page"), ("x\ny", "No id in")):
        file.write_text(content) if content else file.unlink()
        for worker in (state, ServerState(ServedModel(model, 1, None), settings)):
            assert exclusions(worker) == ["3", "4", "7"]
            assert cause in worker.problems["stock"]
    file.write_text("5")
    for each in (state, worker):
        assert (exclusions(each), each.problems) == (["5", "7"], {})


def test_a_list_that_a_new_version_does_not_match_is_a_problem(model):
    state = ServerState(ServedModel(model, 1, None), ServerSettings("toy", exclude=IdSource(("3",))))
    renamed = {"items": Vocabulary("p" + model.vocabularies["items"].ids)}
    state.change_model(ServedModel(Recommender(model.model, renamed, {}), 2, None))
    state.refresh_stock()
    assert "No id in --exclude" in state.problems["stock"]
