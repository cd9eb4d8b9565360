"""Outputs, models and settings at URLs. The fault suite has the same on a real S3 store."""

import fsspec
import pandas as pd
import pytest

import gpan
from tests.logs import days

PASSWORD = "hunter2"


def test_a_model_and_its_answers_are_written_where_the_url_says(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store, base = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    store.pipe(f"{base}/day 1.csv", days(1).to_csv(index=False).encode())
    store.pipe(f"{base}/config.yaml", b"data.test: 0.2")
    store.pipe(f"{base}/stock.txt", b"3\n4\n")
    result = cli.json(
        "train", "recent", f"--data={base}/day ?.csv", f"--config={base}/config.yaml", f"--out={base}/model"
    )
    assert (result["model"], gpan.load(result["model"]).model.config.data.test) == (f"{base}/model", 0.2)
    flags = [f"--input={base}/day 1.csv", f"--output={base}/out/next.csv", f"--allow=@{base}/stock.txt"]
    cli.text("recommend", result["model"], *flags)
    assert set(pd.read_csv(f"{base}/out/next.csv")["item"]) == {3, 4}
    assert not list(tmp_path.iterdir())
    assert not [name for name in store.find(base) if "probe" in name]

    store.pipe(f"{base}/other/manifest.json", b"{}")
    assert f"{base}/other has a manifest.json" in cli.refusal("train", "pop", f"--out={base}/other")
    assert "only read" in cli.refusal("train", "pop", "--out=https://127.0.0.1:1/model")


@pytest.mark.parametrize(
    "command",
    [
        "recommend {url} 3",
        "evaluate {url}",
        "train pop --config {url}",
        "tune gpan --space {url}",
        "train pop --out {url}",
        "recommend {model} 3 --allow @{url}",
        "recommend {model} --input {url} --output {url}.csv",
        "recommend {model} --input in.csv --output {url}",
    ],
)
def test_a_password_in_a_url_reaches_no_message(cli, command):
    url = f"http://ann:{PASSWORD}@127.0.0.1:1/place?token={PASSWORD}"
    message = cli.refusal(*command.format(url=url, model="tests/saved/format-2/pop").split())
    assert (PASSWORD in message, "127.0.0.1:1/place" in message) == (False, True)
