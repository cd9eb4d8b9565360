"""What earlier releases stored, from generated data. If this fails, write a migration: never new files."""

import json

import pytest

import gpan
from gpan.core.checkpoint import Checkpoint
from gpan.core.trainer import fit
from tests.commands import ROOT
from tests.toys import new_model, toy_log

FORMAT_1 = ROOT / "tests/saved/format-1"
ANSWERS = {
    f"{path.parent.name}/{name}": answers
    for path in sorted(FORMAT_1.parent.glob("*/answers.json"))
    for name, answers in json.loads(path.read_text()).items()
}


@pytest.mark.parametrize("name", ANSWERS)
def test_a_stored_model_gives_the_answers_that_it_gave(name):
    then = ANSWERS[name]
    now = gpan.load(FORMAT_1.parent / name).recommend(then["queries"], k=3)
    assert now["item"].tolist() == then["items"]
    assert now["score"].tolist() == pytest.approx(then["scores"], abs=1e-4)


def test_a_stored_checkpoint_resumes():
    config = gpan.load(FORMAT_1 / "gpan").model.config.override({"model.dropout": 0})
    data = toy_log(150, 30).split(config)
    (last,) = fit(new_model(config, data), data, resume=Checkpoint.load(FORMAT_1 / "checkpoint.safetensors"))
    assert last.history.epochs[1].metrics["train/loss"] == pytest.approx(2.3265, rel=1e-3)
