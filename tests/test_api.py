"""The Python API, as a notebook or a user's program calls it."""

from __future__ import annotations

import inspect
import logging
import os
import subprocess
import sys
import threading
from contextlib import closing
from dataclasses import dataclass

import pandas as pd
import pytest
import yaml

import gpan
from gpan.cli.commands import app
from gpan.core.config import RunConfig, TrainConfig
from gpan.tasks.sessions.config import NeuralConfig, SessionDataConfig
from gpan.tracking.store import TrackingStore
from gpan.workflows.tune.space import read_space
from tests.toys import SMALL, recommender, small, walks

CLICKS = pd.DataFrame(
    [(s, item) for s, items in enumerate(walks(300, 60)) for item in items], columns=["visit", "code"]
)
COLUMNS = {"item": "code"}


@pytest.fixture(scope="module")
def result():
    return gpan.train("gpan", CLICKS, columns=COLUMNS, overrides=SMALL)


def test_every_command_is_a_function_with_typed_keywords_and_a_docstring():
    commands = {command.name or command.callback.__name__ for command in app.registered_commands}
    for function in (getattr(gpan, name) for name in commands - {"ui", "head"}):
        parameters = inspect.signature(function).parameters.values()
        assert function.__doc__
        assert all(p.annotation is not p.empty and p.kind is not p.VAR_KEYWORD for p in parameters)


def test_importing_gpan_and_asking_its_version_imports_nothing_heavy():
    heavy = "{'torch', 'pandas', 'ray', 'mlflow'} & set(sys.modules)"
    script = f"import sys, gpan.cli; print({heavy}); gpan.cli.main(['--version'])"
    assert (
        subprocess.check_output([sys.executable, "-c", script], text=True)
        == f"set()\ngpan {gpan.__version__}\n"
    )


def test_results_have_short_reprs(result):
    shown = [
        result,
        gpan.load(result.model),
        gpan.data(CLICKS, columns=COLUMNS),
        gpan.retrain("short", model="bias"),
    ]
    assert all(len(repr(each)) < 200 for each in shown)
    assert f"test/mrr@20 {result.metrics['test/mrr_at_20']:.4f}" in repr(result)
    assert gpan.promote("short").version == 1


@pytest.mark.parametrize("kind", ["int64", "str", "float64", "category"])
def test_a_frame_of_events_gets_its_own_session_ids_back(result, kind):
    model, events = gpan.load(result.model), CLICKS.tail(40).astype({"visit": kind})
    answer = model.recommend(events, k=3, columns=COLUMNS)
    sessions = events.groupby("visit", sort=False)["code"].apply(lambda items: tuple(items))
    assert answer["session"].dtype == events["visit"].dtype
    assert answer["session"].tolist() == sessions.index.repeat(3).tolist()
    assert answer["item"].tolist() == model.recommend(sessions.tolist(), k=3)["item"].tolist()


def test_the_default_space_is_printed_and_taken_back(cli):
    assert yaml.safe_load(cli.text("space", "gpan")) == gpan.space("GPAN")
    assert read_space(gpan.space("gpan"), small()) == read_space(None, small())
    assert "nothing to tune" in cli.refusal("space", "pop")


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"epochs": 1}, r"overrides=\{'train.epochs'"),
        ({"worker": 1}, "Did you mean 'workers'"),
        ({"overrides": ["train.epochs=1"]}, "must be a dict"),
        ({"columns": ["visit", "code"]}, "text or a dict"),
        ({"data": [["a", "b"]]}, "pandas DataFrame"),
    ],
)
def test_a_wrong_keyword_is_an_input_error(keywords, message):
    with pytest.raises(gpan.InputError, match=message):
        gpan.train("gpan", **keywords)


def test_a_config_class_with_postponed_annotations_works():
    @dataclass(frozen=True)
    class Mine(NeuralConfig):
        rate: float = 0.5
        sizes: tuple[int, ...] = ()

    config = RunConfig("mine", Mine(), TrainConfig(), SessionDataConfig())
    assert config.override({"model.rate": "0.25"}).model.rate == 0.25
    with pytest.raises(gpan.InputError, match="A setting is a bool"):
        config.override({"model.sizes": "3"})


def test_a_model_too_large_for_memory_is_refused_with_an_estimate(monkeypatch):
    monkeypatch.setattr("gpan.distributed.plan.memory_limit", lambda: 2**26)
    with pytest.raises(gpan.InputError, match=r"takes about 0.1 GiB.*lower model.dim"):
        gpan.train("gpan", overrides={"model.dim": 4096}, name="too-wide")
    with closing(TrackingStore()) as store:
        assert not store.find(name="too-wide")


@pytest.mark.parametrize("name", ["topn/gat", "topn/gcn", "gat"])
def test_a_default_graph_network_is_refused_a_catalogue_whose_vectors_do_not_fit(name, monkeypatch):
    events = pd.DataFrame({"user": [n % 500 for n in range(4000)], "item": [n % 1999 for n in range(4000)]})
    events["rating"] = 1 + events.index % 5
    monkeypatch.setattr("gpan.distributed.plan.memory_limit", lambda: 2**23)  # enough for all but the vectors
    with pytest.raises(gpan.InputError, match="GiB, and this process may use"):
        gpan.train(name, events, cpus=1)
    assert gpan.train("topn/pop", events, cpus=1).model


def test_a_name_of_100_chinese_characters_works():
    assert gpan.train("pop", name="店" * 100).name == "店" * 100


def test_loading_and_training_change_nothing_of_their_host(result, monkeypatch):
    for name in [name for name in os.environ if name.startswith("MLFLOW_")]:
        monkeypatch.delenv(name)
    before = dict(os.environ), logging.getLogger("mlflow").level
    gpan.load(result.run_id)
    gpan.train("pop")
    assert (dict(os.environ), logging.getLogger("mlflow").level) == before
    assert before[1] != logging.CRITICAL


def test_a_load_during_saves_gets_the_old_model_or_the_new(tmp_path):
    models, done = [recommender(small(seed=seed, train__epochs=1)) for seed in (0, 1)], threading.Event()

    def save():
        while not done.is_set():
            for model in models:
                model.save(tmp_path)

    models[0].save(tmp_path)
    (saver := threading.Thread(target=save)).start()
    try:
        loaded = [gpan.load(tmp_path).model for _ in range(60)]
    finally:
        done.set()
        saver.join()
    assert all(model.items.weight.equal(models[model.config.seed].model.items.weight) for model in loaded)


def test_a_notebook_shows_progress_and_a_script_does_not(capsys, monkeypatch):
    gpan.train("gpan", overrides=SMALL | {"train.epochs": 1})
    assert tuple(capsys.readouterr()) == ("", "")
    monkeypatch.setattr("rich.console._is_jupyter", lambda: True)
    gpan.train("gpan", overrides=SMALL | {"train.epochs": 1})
    assert "Epoch 1: train/loss" in capsys.readouterr().out
