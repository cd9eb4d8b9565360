"""`--items` through the commands, the saved model and the server."""

from contextlib import closing

import mlflow.pyfunc
import pandas as pd
import pytest

import gpan
from gpan.serving.server.served_model import ServedModel
from gpan.serving.server.settings import ServerSettings
from gpan.serving.server.state import ServerState
from tests.commands import until
from tests.items.shop import ITEMS, log, table, topic, with_table
from tests.servers import rows_of, serving
from tests.streams import lines
from tests.toys import SMALL

NEW = table(ITEMS + 20, ITEMS + 21)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    log().to_csv(folder / "log.csv", index=False)
    table(3, ITEMS + 10).to_csv(folder / "items.csv", index=False)
    NEW.to_csv(folder / "new.csv", index=False)
    return folder


@pytest.fixture(scope="module")
def result(files):
    return gpan.train(
        "gpan", files / "log.csv", items=files / "items.csv", overrides=SMALL, name="shop-items", cpus=1
    )


def test_data_says_how_each_column_was_taken(cli, files):
    notes = cli.json("data", files / "log.csv", "--items", files / "items.csv")["notes"]
    assert [notes[f"column {name}"][:4] for name in ("title", "category", "price")] == [
        "text",
        "cate",
        "numb",
    ]
    assert notes["items without a row"].startswith("3 of the")


def test_the_saved_model_has_learned_the_rest_of_the_log_and_still_lists_the_others(result, files):
    model = gpan.load(result.model)
    assert result.update["shipped"] != "nothing"
    assert (model.model.sizes["items"], model.model.catalogue_size) == (log()["item"].nunique(), ITEMS + 10)
    assert result.metrics["test/unseen_hit_at_20"] > result.baselines["recent"]["test/unseen_hit_at_20"]
    later = log(60).assign(time=lambda rows: rows["time"] + 10**6)
    later.loc[later.index % 32 == 19, "item"] = NEW[
        "item"
    ].item()  # a kite, at the end of each visit to kites
    hits = [
        gpan.evaluate(result.model, later, items=given).metrics["test/unseen_hit_at_20"]
        for given in (None, NEW)
    ]
    assert hits[0] == 0 < hits[1]


def test_a_name_does_not_resume_with_another_table(result, files):
    options = {"overrides": SMALL, "name": "shop-items", "cpus": 1}
    assert (
        gpan.train("gpan", files / "log.csv", items=table(3, ITEMS + 10)[::-1], **options).run_id
        == result.run_id
    )
    with pytest.raises(gpan.InputError, match="other data"):
        gpan.train("gpan", files / "log.csv", items=table(), **options)


def test_the_command_line_filters_explains_and_exports(cli, result, files):
    model, where = gpan.load(result.model), {"category": ["kites", "dolls"], "price": {"min": 5, "max": 30}}
    flags = ["--where", "category=kites,dolls", "--where", "price<=30", "--where", '{"price": {"min": 5}}']
    rows = cli.json("recommend", result.model, "i4", "--explain", *flags)["rows"]
    assert rows == rows_of(model, [["i4"]], where=where, explain=True)
    assert "--where takes" in cli.refusal("recommend", result.model, "i4", "--where", "price<30")
    similar = cli.json("similar", result.model, "i260", "-k", 3, "--items", files / "new.csv")["rows"]
    assert [topic(row["item"]) for row in similar] == ["kite"] * 3
    assert cli.json("export", result.model, "--output", files / "vectors.parquet") == {"rows": ITEMS + 10}
    pd.testing.assert_frame_equal(pd.read_parquet(files / "vectors.parquet"), model.vectors())
    assert ".parquet" in cli.refusal("export", result.model, "--output", files / "vectors.csv")


def test_a_file_of_recommendations_keeps_the_item_behind_a_reason_as_text(result, tmp_path):
    pd.DataFrame({"session": [1], "item": ["=1+1"]}).to_csv(tmp_path / "in.csv", index=False)
    options = {"items": NEW.assign(item="=1+1"), "explain": True, "where": {"category": "kites"}}
    gpan.recommend_file(
        result.model, tmp_path / "in.csv", tmp_path / "out.csv", 3, exclude_seen=True, **options
    )
    assert pd.read_csv(tmp_path / "out.csv")["because"].tolist() == ["'=1+1"] * 3


def test_the_mlflow_model_filters_by_attribute(result):
    request, params = pd.DataFrame({"query": [["i1"]]}), {"where": '{"category": "kites"}'}
    assert set(mlflow.pyfunc.load_model(result.model).predict(request, params)["item"].map(topic)) == {"kite"}


def test_a_server_keeps_its_table_through_a_bad_file_and_a_change_of_model(tmp_path):
    def offered():
        for _ in range(2):
            state.refresh_items()
        return sorted(state.current.recommender.recommend([["i4"]], allow=["i260", "x"])["item"])

    NEW.to_csv(file := tmp_path / "items.csv", index=False)
    settings = ServerSettings("toy", items=str(file), shared=tmp_path, events=str(tmp_path / "events"))
    state = ServerState(ServedModel(with_table("gpan")[0], 1, None), settings)
    assert offered() == ["i260"]
    pd.concat([NEW, NEW.assign(price=0)]).to_csv(file, index=False)
    assert (offered(), "listed twice" in state.problems["items"]) == (["i260"], True)
    state = ServerState(ServedModel(with_table("gpan")[0], 1, None), settings)  # a worker that replaces it
    assert (offered(), "listed twice" in state.problems["items"]) == (["i260"], True)
    with closing(state.open_stream()) as stream:
        stream.append(lines({"session": "s", "item": "x"}))
        state.refresh_events(stream)
    NEW.assign(item="x").to_csv(file, index=False)
    assert (offered(), state.problems) == (["i260", "x"], {})
    assert not state.current.recommender.unknown_ids([{"session": "s"}])
    state = ServerState(ServedModel(with_table("gpan")[0], 1, None), settings)
    served = state.current
    file.write_text(file.read_text() + "\n")
    assert (offered(), state.current is served) == (["i260", "x"], True)
    state.change_model(ServedModel(with_table("topn/gat")[0], 2, None))
    assert (offered(), state.current.version) == (["x"], 2)


def test_an_item_added_to_a_running_servers_table_is_recommended(result, tmp_path):
    table().to_csv(file := tmp_path / "items.csv", index=False)
    with serving(tmp_path / "log", result.model, f"--items={file}") as server:
        model, keywords = (
            gpan.load(result.model, items=file),
            {"where": {"price": {"max": 30}}, "explain": True},
        )
        assert server.recommend([["i4"]], **keywords)["rows"] == rows_of(model, [["i4"]], **keywords)
        similar = server.post("/similar", json={"items": ["i4", "i5"], "k": 3}).json()["rows"]
        assert [row["item"] for row in similar] == model.similar(["i4", "i5"], 3)["item"].tolist()
        refused = server.post(json={"queries": [["i4"]], "where": {"colour": "red"}})
        assert (refused.status_code, "colour" in refused.text) == (400, True)
        NEW.to_csv(file, index=False, header=False, mode="a")
        until(lambda: "i260" in [row["item"] for row in server.recommend([["i4"]], k=40)["rows"]])


def test_a_retraining_notices_a_new_table_and_keeps_the_champions_without_one():
    def retrain(events, **options):
        decision = gpan.retrain("shop-of-items", events, overrides=SMALL, margin=0.5, cpus=1, **options)
        return decision.decision, gpan.load("models:/shop-of-items@champion").model.catalogue_size

    assert retrain(log()[:3000], items=table()) == ("promoted", ITEMS)
    assert retrain(log()[:3000], items=table()) == ("unchanged", ITEMS)
    assert retrain(log()[:3000], items=table(0, ITEMS + 5)) == ("promoted", ITEMS + 5)
    assert retrain(log(), warm=True) == ("promoted", ITEMS + 5)
