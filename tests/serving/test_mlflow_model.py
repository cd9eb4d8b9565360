"""`mlflow models serve` on a champion, where neither Ray nor the installed gpan can be imported."""

import json
import os
import shutil

import pandas as pd
import pytest
import requests

import gpan
from gpan.core.dataset import Vocabulary
from gpan.recommender import Recommender
from gpan.tracking.connection import tracking_uri
from gpan.tracking.models import save_mlflow_model
from tests.commands import BIN, QUICK, background, free_port, listens, until
from tests.items.shop import with_table
from tests.stored import FORMAT_2

ABSENT = "import sys\nsys.modules.update(ray=None, optuna=None, typer=None, python_calamine=None)\n"


@pytest.mark.parametrize(
    ("model", "flags", "queries"),
    [
        ("gpan", [*QUICK, "--set=train.lr=0.02"], [["3", "4"], [27, "nope"], ["nope"], []]),
        ("bias", [], None),
    ],
)
def test_the_server_answers_as_recommend_does(cli, tmp_path, model, flags, queries):
    assert cli.json("retrain", f"served-{model}", "--model", model, "--cpus=1", *flags)["promoted"]
    ref, port = f"models:/served-{model}@champion", free_port()
    local = gpan.load(ref)
    queries = queries or [*local.vocabularies["users"].ids[:2], "nobody"]
    (tmp_path / "sitecustomize.py").write_text(ABSENT + f"sys.path.remove({str(gpan.__path__[0])[:-5]!r})\n")
    environment = os.environ | {"PYTHONPATH": str(tmp_path), "MLFLOW_TRACKING_URI": tracking_uri()}
    environment["PATH"] = f"{BIN}{os.pathsep}{environment['PATH']}"
    command = [BIN / "mlflow", "models", "serve", "-m", ref, "--env-manager=local", f"--port={port}"]

    def post(body):
        return requests.post(f"http://127.0.0.1:{port}/invocations", json=body, timeout=60)

    def answer(rows, **params):
        reply = post({"dataframe_records": rows, "params": params})
        assert reply.status_code == 200, reply.text
        return reply.json()["predictions"]

    def expected(*arguments, **filters):
        return [pytest.approx(row) for row in local.recommend(*arguments, **filters).to_dict("records")]

    with background(command, tmp_path / "log", env=environment, cwd=tmp_path) as server:
        until(lambda: listens(port) or server.poll() is not None)
        assert server.poll() is None, (tmp_path / "log").read_text()
        rows = [{"query": query} for query in queries]
        assert answer(rows) == expected(queries)
        for seen in (True, False):
            assert answer(rows, k=3, exclude_seen=seen) == expected(queries, 3, exclude_seen=seen)
        best = local.recommend(queries[:1])["item"].tolist()
        filtered = answer(rows[:1], k=2, allow=best[:5], exclude=best[:1])
        assert [row["item"] for row in filtered] == best[1:3]
        assert answer(rows[:1], allow=[]) == []

        malformed = {
            "query": {"dataframe_records": [{"session": ["3"]}]},
            "k must be": {"dataframe_records": rows, "params": {"k": 0}},
            "Unknown key" if model == "gpan" else "a dict": {"dataframe_records": [{"query": {"a": 1}}]},
            "exclude": {"dataframe_records": rows, "params": {"exclude": "3"}},
            "at most": {"dataframe_records": rows * 1000, "params": {"k": 1000}},
        }
        for cause, body in malformed.items():
            reply = post(body)
            assert (reply.status_code, cause in reply.json()["message"]) == (400, True), reply.text


def test_an_mlflow_model_of_format_2_loads_where_this_gpan_is_imported(tmp_path):
    import mlflow.pyfunc

    stored = FORMAT_2 / "home/artifacts/e4b6a5244be342cf99c6c71163b3ef7b/model"
    (shutil.copytree(stored, tmp_path / "model") / "code").mkdir()
    answer = mlflow.pyfunc.load_model(str(tmp_path / "model")).predict(pd.DataFrame({"query": [["3", "4"]]}))
    assert answer.equals(gpan.load(stored).recommend([["3", "4"]]))


def test_a_user_is_text_in_csv_and_json_may_still_have_numbers_and_lists(tmp_path):
    import mlflow.pyfunc
    from mlflow.pyfunc.scoring_server import invocations

    trained = with_table("topn/gat")[0]
    users = Vocabulary(["00041", "41", *trained.vocabularies["users"].ids[2:]])
    model = Recommender(trained.model, {**trained.vocabularies, "users": users}, {}, items=trained.items)
    save_mlflow_model(model, tmp_path / "model")
    loaded = mlflow.pyfunc.load_model(str(tmp_path / "model"))

    def items(body, kind):
        reply = invocations(body, kind, loaded, loaded.metadata.get_input_schema())
        return [row["item"] for row in json.loads(reply.response)["predictions"]]

    expected = model.recommend(["00041"])["item"].tolist()
    assert items("query\n00041\n", "text/csv") == expected != model.recommend([41])["item"].tolist()
    for queries in ([41], [["i4", "i5"]], ["00041", ["i4"]]):
        body = json.dumps({"dataframe_records": [{"query": query} for query in queries]})
        assert items(body, "application/json") == model.recommend(queries)["item"].tolist()
