"""What earlier releases stored, from generated data. If this fails, write a migration: never new files."""

import json

import numpy as np
import pytest
import torch

import gpan
from gpan.core.dataset import UNKNOWN, Queries
from gpan.core.histories import Histories
from gpan.ranking.events import FlatEvents
from gpan.training.checkpoint import Checkpoint
from gpan.training.trainer import fit
from tests.commands import ROOT
from tests.stored import ANSWERS_3, FORMAT_2, MODELS_3, assert_same_answers, format_3
from tests.toys import new_model, toy_log

FORMAT_1 = ROOT / "tests/saved/format-1"
ANSWERS = {
    f"{path.parent.name}/{name}": answers
    for path in (FORMAT_1 / "answers.json", FORMAT_2 / "answers.json")
    for name, answers in json.loads(path.read_text()).items()
}


@pytest.mark.parametrize("name", ANSWERS)
def test_a_stored_model_gives_the_answers_that_it_gave(name):
    then = ANSWERS[name]
    now = gpan.load(FORMAT_1.parent / name).recommend(then["queries"], k=3)
    assert now["item"].tolist() == then["items"]
    assert now["score"].tolist() == pytest.approx(then["scores"], abs=1e-4)


@pytest.mark.filterwarnings("ignore:The model does not know")
@pytest.mark.parametrize("name", MODELS_3)
def test_a_model_of_format_3_gives_the_answers_that_it_gave_and_keeps_them_when_saved(name, tmp_path):
    model = gpan.load(format_3(name))
    assert_same_answers(model, ANSWERS_3[name])
    model.save(tmp_path)
    assert_same_answers(gpan.load(tmp_path), ANSWERS_3[name])


@pytest.mark.parametrize("name", ["sessions-gpan", "topn-gat"])
def test_the_counts_of_a_model_of_format_3_follow_new_events(name):
    model = gpan.load(format_3(name)).model
    before, frozen = model.counts.value, model.ranking()
    query = Queries.of(np.array([0]), [1])
    if name == "topn-gat":
        query = Histories(query.values, query.start, query.end, torch.tensor([True]), torch.tensor([UNKNOWN]))

    def top(ranking, k):
        return next(ranking(query)).best(k)[1][0].tolist()

    unrelated = top(frozen, 100)[-1]
    pairs = FlatEvents.of(Queries.of(np.tile([0, unrelated], 30), [2] * 30))
    after = before.add(pairs, np.arange(60)[::-1])
    assert unrelated in top(model.live(frozen, after), 10)


def test_a_stored_checkpoint_resumes():
    config = gpan.load(FORMAT_1 / "gpan").model.config.override({"model.dropout": 0})
    data = toy_log(150, 30).split(config)
    (last,) = fit(new_model(config, data), data, resume=Checkpoint.load(FORMAT_1 / "checkpoint.safetensors"))
    assert last.history.epochs[1].metrics["train/loss"] == pytest.approx(2.3265, rel=1e-3)
