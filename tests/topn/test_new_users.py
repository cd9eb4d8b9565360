"""Asking for users whom training never met, as a shop does: with rows of its log."""

import pandas as pd
import pytest

from gpan.catalog.models import configure
from gpan.core.errors import InputError
from gpan.serving.bulk import recommend_file
from gpan.training.progress import Progress
from tests.topn.toys import config_of, fitted, purchases, reviews

ROWS = pd.DataFrame(
    {"user": ["new", "u3", "new", "idle"], "item": ["i52", None, "i51", None], "time": [9, 5, 2, 3]}
).assign(time=lambda table: table["time"] + 1_700_000_000)


@pytest.fixture(scope="module")
def shop():
    return fitted(config_of("gat", data__event_types="buy"), purchases().assign(event_type="buy"))[0]


def lists(answer, key):
    return answer.groupby(key, sort=False)["item"].agg(list).tolist()


def test_a_table_gives_a_new_user_the_list_of_their_items_in_order(shop, tmp_path):
    expected = shop.recommend([["i51", "i52"], "u3", "idle"], k=5)
    answer = shop.recommend(ROWS, k=5)
    same = ["rank", "item", "fallback"]  # a table's times move the scores
    assert answer[same].equals(expected[same])
    viewed = ROWS[:1].assign(item="i150", event_type="view")
    pd.concat([ROWS.assign(event_type="buy"), viewed]).to_csv(tmp_path / "in.csv", index=False)
    recommend_file(shop, tmp_path / "in.csv", tmp_path / "out.csv", Progress(), k=5)
    assert lists(pd.read_csv(tmp_path / "out.csv"), "user") == lists(expected, "query")


def test_a_table_of_users_alone_needs_no_event_types(shop):
    assert shop.recommend(ROWS[["user"]], k=1)["fallback"].tolist() == [True, False, True]


def test_a_model_that_takes_no_items_falls_back():
    assert fitted(configure("bias"), reviews())[0].recommend(ROWS, k=1)["fallback"].sum() == 2


def test_a_repeat_counts_once_where_training_dropped_repeats(shop):
    assert shop.recommend([["i51", "i51", "i52", "i51"]]).equals(shop.recommend([["i51", "i52"]]))


def test_several_users_on_a_command_line_are_not_taken_for_items(shop):
    with pytest.raises(InputError, match="--input"):
        shop.model.task.parse_query(shop.vocabularies, ["u3", "u4"])


def test_an_update_learns_the_events_that_calibration_would_hold_out():
    recommender, data = fitted(config_of("gat", train__epochs=1), purchases())
    model = recommender.model
    assert model.is_held_out(data.train).any()
    assert len(model.update_indices(data.train, data.train.position[:1]).unique()) == len(data.train)
