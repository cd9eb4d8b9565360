"""Which task and model a log gets where the user names none."""

import numpy as np
import pandas as pd
import pytest
import yaml

import gpan
from gpan.core.errors import InputError
from gpan.training.progress import Progress
from gpan.workflows.request import Request
from tests.topn.toys import groceries, purchases, reviews

START, DAY = 1_700_000_007, 86_400


def histories(length=60, users=30):
    """Each user goes through the items in steps of 7, up or down, in rows without times."""
    user, step = np.divmod(np.arange(users * length), length)
    items = np.random.default_rng(0).permutation(200)
    return pd.DataFrame({"user": user, "item": items[(11 * user + 7 * step * (-1) ** user) % 200]})


def timed(gaps, table=None):
    """A user's events, with these seconds between them, over and over."""
    table = histories() if table is None else table
    since = pd.Series(np.resize(gaps, len(table))).groupby(table["user"]).cumsum()
    return table.assign(time=START + 613 * table["user"] + since)


def chosen(data, **options):
    """The model, and what is said of it."""
    said = []

    class Listener(Progress):
        message = said.append

    return Request("", data, **options).with_model(Listener()).model, said


VISITS = timed([DAY, 41, 73, 19])
LOGS = {
    "sessions": (VISITS.assign(session=VISITS.index // 4), "gpan", "clicks in sessions"),
    "sessions alone": (histories().rename(columns={"user": "session"}), "gpan", "clicks in sessions"),
    "visitors": (VISITS, "gpan", "within 30 minutes"),
    "ratings": (reviews(), "gat", "has ratings"),
    "repeats": (groceries(), "topn/gat", "return to items"),
    "pairs": (histories().sort_values(["user", "item"]), "topn/gat", "no order"),
    "orders": (timed([DAY, 0, 0, 0, 0, 0]), "topn/gat", "no order"),
    "numbered orders": (timed([DAY, 1, 1, 1]).assign(order_id=VISITS.index // 4), "topn/gat", "no order"),
    "short": (purchases(), "topn/gat", "short histories"),
    "long": (histories(), "topn/sasrec", "of 60 events"),
    "long with times": (timed([DAY + 5]), "topn/sasrec", "long histories"),
    "long with dates": (
        histories().assign(date=[f"2024-03-{1 + n % 60 // 3:02}" for n in range(1800)]),
        "topn/sasrec",
        "long histories",
    ),
}


@pytest.mark.parametrize(("table", "model", "reason"), LOGS.values(), ids=LOGS)
def test_the_data_decides_and_one_sentence_says_why(table, model, reason, tmp_path):
    table.to_csv(tmp_path / "log.csv", index=False)
    found, (sentence,) = chosen(table)
    assert found == model and reason in sentence
    assert chosen(tmp_path / "log.csv") == (found, [sentence])


def test_prepared_data_keeps_its_task():
    assert [chosen(name)[0] for name in ("demo", "tmall", "amazon-toys")] == ["gpan", "gpan", "gat"]


def test_what_the_user_says_goes_first(tmp_path):
    assert chosen(histories(), task_name="sessions")[0] == "gpan"
    assert chosen(VISITS, task_name="topn")[0] == "topn/sasrec"
    assert chosen(histories(), columns="session=user")[0] == "gpan"
    assert chosen(histories(), overrides={"data.split": "random"})[0] == "topn/gat"
    (config := tmp_path / "winner.yaml").write_text(yaml.safe_dump({"model": "itemknn", "task": "topn"}))
    assert chosen(histories(), config=config) == ("topn/itemknn", [])


def test_a_log_that_cannot_be_read_says_why():
    with pytest.raises(InputError, match="no item column"):
        gpan.train(data=histories().rename(columns={"item": "colour"}))


def test_train_and_retrain_need_no_model(cli, tmp_path):
    histories().to_csv(log := tmp_path / "log.csv", index=False)
    status, _, said = cli.run(
        "train", "--data", log, "--set=train.epochs=2", "--cpus=1", "--out", tmp_path / "m"
    )
    assert status == 0 and "Chose sasrec for the task topn, since users have long histories" in said
    items = histories()["item"].astype(str).tolist()
    assert items[20] in gpan.load(tmp_path / "m").recommend([items[:20]], k=10)["item"].tolist()
    assert gpan.retrain("unnamed", log, overrides={"train.epochs": 2}, cpus=1).promoted
    assert gpan.load("models:/unnamed@champion").model.config.qualified_name == "topn/sasrec"
