"""How users' events are read and split."""

import numpy as np
import pandas as pd
import pytest

import gpan
from gpan.catalog.data import load, model_for
from gpan.catalog.models import configure, in_task
from gpan.core.errors import InputError
from gpan.tasks.demos import generated_ratings
from gpan.tasks.ratings.log import RatingLog
from gpan.tasks.topn.task import TOPN
from tests.topn.toys import config_of, groceries, purchases, reviews


def pairs(rows):
    return set(zip(rows.owner_texts()[rows.owners], rows.item_ids[rows.items], strict=True))


def test_a_name_means_its_first_task_unless_the_data_lacks_ratings():
    assert model_for("gat", purchases(), None, None) == "topn/gat"
    assert model_for("gat", reviews(), None, None) == "gat"
    assert model_for("gat", reviews(), "rating=none", None) == "topn/gat"
    assert model_for("gat", reviews(), None, "topn") == "topn/gat"
    assert model_for("gpan", purchases(), None, None) == "gpan"
    assert model_for("pop", "amazon-music", None, None) == "ratings/pop"
    with pytest.raises(InputError, match="narm is a model for sessions, and not for topn"):
        in_task("narm", "topn")


def test_only_a_config_of_a_later_task_names_it():
    assert "task" not in configure("gat").flat() | configure("ease").flat() | configure("gpan").flat()
    stored = configure("topn/gat", {"model.dim": 8}).flat()
    assert (stored["model"], stored["task"]) == ("gat", "topn")
    assert configure(stored["model"], stored) == configure("topn/gat", {"model.dim": 8})


@pytest.mark.parametrize("split", ["time", "user", "last", "random"])
def test_the_parts_are_disjoint_and_hold_every_event(split):
    table, config = purchases(), config_of("pop", data__split=split)
    log = load(table, config)
    data = log.split(config)
    assert not pairs(log.past) & pairs(log.test)
    assert sum(data.report.examples.values()) == len(table) == data.report.rows
    seen = set(zip(data.train.user.tolist(), data.train.item.tolist(), strict=True))
    assert not seen & set(zip(data.val.user.tolist(), data.val.item.tolist(), strict=True))


def test_last_holds_out_each_users_last_event_and_validates_on_the_one_before():
    table, config = purchases(), config_of("pop", data__split="last")
    log = load(table, config)
    returning = table[table.duplicated("user", keep=False)]
    assert pairs(log.test) == set(returning.groupby("user").tail(1)[["user", "item"]].itertuples(index=False))
    data = log.split(config)
    assert data.val.unit.unique().numel() == len(data.val) == (table["user"].value_counts() > 2).sum()
    user, history = data.vocabularies["users"].ids[data.test.user[-1]], data.test.earlier[-1:].entries()[1]
    assert (
        data.vocabularies["items"].ids[history].tolist() == table[table["user"] == user]["item"][:-1].tolist()
    )


def test_rows_without_times_are_in_order_unless_they_are_sorted_by_item():
    table = purchases().drop(columns="time")
    assert "each user's latest" in gpan.data(table, task="topn").notes["split"]
    for keys in (["user", "item"], ["item"]):
        assert "at random" in gpan.data(table.sort_values(keys), task="topn").notes["split"]
    with pytest.raises(InputError, match=r"data\.split=time needs times"):
        gpan.data(table, task="topn", overrides={"data.split": "time"})


def test_repeats_are_kept_only_where_users_often_return():
    assert load(groceries(), config_of("pop")).repeats
    rare = pd.concat([purchases(), purchases()[:20].assign(time=lambda t: t["time"] + 999)])
    assert gpan.data(rare, task="topn").dropped == {"the user has the item already": 20}
    assert load(rare, config_of("pop", data__repeats="keep")).repeats
    assert not load(groceries(), config_of("pop", data__repeats="drop")).repeats


def test_a_rating_benchmark_has_the_same_parts_in_both_tasks():
    ratings = RatingLog.of("generated", generated_ratings(3000, 150, 60), order="random")
    lists, config = TOPN.convert(ratings, config_of("pop").data), config_of("pop")
    ours, theirs = lists.split(config), ratings.split(configure("mean"))
    assert pairs(lists.test) == pairs(ratings.test)
    assert np.array_equal(np.sort(ours.val.user), np.sort(theirs.val.user))
    assert ours.test.earlier is None


def test_a_log_of_one_click_sessions_points_to_histories():
    assert "--task topn" in gpan.data(purchases()).notes["hint"]
    with pytest.raises(InputError, match="--task topn"):
        gpan.data(purchases().assign(time=lambda t: t["time"] + 3600 * t.index))


@pytest.mark.parametrize(
    ("part", "start", "end"), [("training", 0, 1), ("validation", 0.75, 0.95), ("test", 0.88, 1)]
)
def test_a_part_without_a_like_is_refused(part, start, end):
    table, config = reviews(), config_of("pop", data__split="time", data__liked=4)
    table.loc[table.index[int(start * len(table)) : int(end * len(table))], "rating"] = 1
    with pytest.raises(InputError, match=f"no {part} rating is 4 or more"):
        load(table, config).split(config)


def test_a_test_file_of_repeats_alone_is_refused_for_that():
    with pytest.raises(InputError, match="Every event of the test file repeats"):
        load(purchases(), config_of("pop"), test=purchases()[:50])
