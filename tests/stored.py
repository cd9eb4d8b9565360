"""What earlier releases stored, from generated data: models, half-done runs and champions.

MLflow's records are kept as JSON, since its database holds absolute paths and belongs to one MLflow version.
"""

import json
import re
import tarfile
from contextlib import closing
from functools import cache
from itertools import compress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
from mlflow.entities import Metric, Param, RunTag

from gpan.core.files import home
from gpan.core.reasons import REPEAT
from gpan.tracking.store import TrackingStore
from tests.commands import ROOT

FORMAT_2 = ROOT / "tests/saved/format-2"
CLICKS, RATINGS = FORMAT_2 / "clicks.csv", FORMAT_2 / "ratings.csv"
SETTINGS = {
    "model.dim": 4,
    "model.heads": 2,
    "train.epochs": 2,
    "train.batch_size": 64,
    "train.negatives": 20,
    "train.precision": "fp32",
}
FORMAT_3 = ROOT / "tests/saved/format-3"
ANSWERS_3 = json.loads((FORMAT_3 / "answers.json").read_text())
"""By folder or `models:/` address: what 0.3.0 answered. A folder's `trained` has the keywords of `train`."""
MODELS_3 = [name for name, then in ANSWERS_3.items() if "trained" in then]


@cache
def _unpacked():
    folder = TemporaryDirectory()
    with tarfile.open(FORMAT_3 / "stored.tar.xz") as archive:
        archive.extractall(folder.name, filter="data")
    return folder


def format_3(name):
    """A folder that 0.3.0 stored: one of MODELS_3, or `home`. Tests share it, so copy it to change it."""
    return Path(_unpacked().name, name)


def assert_same_answers(model, then):
    """Compare a model's lists, similar items, ratings and reasons with an entry of ANSWERS_3.

    They are exact, but for a model that had a reranker or an item table: nine in ten of its items stay.
    """
    now = model.recommend(then["queries"], then["k"])
    assert [(now["query"] == query).sum() for query in range(len(then["queries"]))] == then["lengths"]
    assert sorted(set(now["query"][now["fallback"]])) == then["fallback"]
    similar = model.similar(then["similar"]["of"], then["similar"]["k"])
    before = list(zip(now["query"], then["items"], strict=True))
    after = list(zip(now["query"], now["item"], strict=True))
    if model.items or getattr(model.model.config.model, "rerank", False) or _has_inner_ranker(model):
        assert len(set(before) & set(after)) >= 0.9 * len(before)
        assert similar["score"].tolist() == pytest.approx(then["similar"]["scores"], abs=2e-3)
        assert (similar["item"] == then["similar"]["items"]).mean() >= 0.9
    else:
        # A GRU's score for the only, unknown item of a session depended on the other sessions of the batch.
        scored = ~(now["fallback"] & (now["score"] > 1))
        assert after == before
        assert now["score"][scored].tolist() == pytest.approx(np.array(then["scores"])[scored], abs=1e-4)
        assert similar["item"].tolist() == then["similar"]["items"]
        assert similar["score"].tolist() == pytest.approx(then["similar"]["scores"], abs=1e-4)
    if "ratings" in then:
        ratings = dict(zip(before, then["ratings"], strict=True))
        kept = {pair: rating for pair, rating in zip(after, now["rating"], strict=True) if pair in ratings}
        assert kept == pytest.approx({pair: ratings[pair] for pair in kept}, abs=1e-4)
    if pairs := then.get("predict"):
        assert model.predict(pairs["users"], pairs["items"]) == pytest.approx(pairs["ratings"], abs=1e-4)
    if reasons := then.get("explain"):  # the ranker's own, so only a repeat is sure to keep its reason
        explained = model.recommend(then["queries"], reasons["k"], explain=True)
        first = now.groupby("query").cumcount() < reasons["k"]
        assert explained["item"].tolist() == now["item"][first].tolist()
        old = dict(zip(compress(before, first), reasons["reason"], strict=True))
        for pair, reason in zip(compress(after, first), explained["reason"], strict=True):
            assert (reason == REPEAT) == (old.get(pair, reason) == REPEAT)


def _has_inner_ranker(model):
    return "ranker.ranker.names" in model.model.state_dict()


def restore(stored=FORMAT_2 / "home"):
    """Put a stored home in GPAN_HOME. MLflow chooses new run ids, so every mention is rewritten."""
    records = json.loads((stored / "mlflow.json").read_text())
    with closing(TrackingStore()) as store:
        client = store.client
        ids = {
            run["id"]: client.create_run(store.experiment_id, start, run_name=run["tags"]["mlflow.runName"])
            for start, run in enumerate(records["runs"], 1)
        }

    def renamed(text):
        return re.sub("|".join(ids), lambda old: ids[old[0]].info.run_id, text)

    records = json.loads(renamed(json.dumps(records)))
    for run in records["runs"]:
        client.log_batch(
            run["id"],
            [Metric(key, value, 0, step) for key, value, step in run["metrics"]],
            [Param(*param) for param in run["params"].items()],
            [RunTag(*tag) for tag in run["tags"].items()],
        )
        client.update_run(run["id"], run["status"])
    for path in (path for path in stored.glob("*/*/**/*") if path.is_file()):
        kind, run_id, *rest = renamed(str(path.relative_to(stored))).split("/")
        copy = home().joinpath(kind, run_id, *["artifacts"] * (kind == "artifacts"), *rest)
        copy.parent.mkdir(parents=True, exist_ok=True)
        content = path.read_bytes()
        if path.name in ("manifest.json", "result.json"):
            text = renamed(content.decode()).replace("GPAN_HOME", str(home()))
            content = text.encode()
        copy.write_bytes(content)
    for version in records["versions"]:
        name, run_id = version["name"], version["run_id"]
        client.create_registered_model(name)
        source = f"{client.get_run(run_id).info.artifact_uri}/model"
        made = client.create_model_version(name, source, run_id, version["tags"])
        for alias in version["aliases"]:
            client.set_registered_model_alias(name, alias, made.version)
    return {run["tags"]["mlflow.runName"]: run["id"] for run in records["runs"]}
