"""The users who are most likely to want an item."""

import pandas as pd
import pytest

import gpan
from gpan.core.errors import InputError, UnknownIdWarning
from gpan.ranking import audience
from tests.items.shop import TOPICS, table, with_table


def topics_of(users):
    return {int(user[1:]) % len(TOPICS) for user in users}


@pytest.mark.parametrize("name", ["topn/gat", "gat"])
def test_they_are_the_people_of_the_items_topic_also_for_a_new_item(name):
    model = with_table(name)[0].with_items(table(245, 246))
    rows = model.audience(["i1", "i2", "i245", "i1"], 8)
    assert list(rows) == ["query", "rank", "user", "score"]
    assert rows["rank"].tolist() == [*range(1, 9)] * 4
    assert rows.groupby("query")["user"].agg(topics_of).tolist() == [{1}, {2}, {5}, {1}]
    assert rows.groupby("query")["score"].is_monotonic_decreasing.all()


def test_a_shortlist_finds_what_scoring_everyone_does(monkeypatch):
    model = with_table("topn/gat")[0]
    everyone = model.audience("i3", 10**6, exclude_seen=False)
    assert sorted(everyone["user"]) == sorted(model.vocabularies["users"].ids)
    monkeypatch.setattr(audience, "MIN_SHORTLIST", 40)
    pd.testing.assert_frame_equal(
        model.audience(["i3", "i4"], 5, exclude_seen=False)[:5], everyone[:5], atol=1e-4
    )


def test_those_who_have_the_item_can_be_left_out():
    model, data = with_table("topn/gat")
    owners = data.train.user[data.train.item == model.vocabularies["items"].encode(["i3"])[0]].numpy()
    users = model.vocabularies["users"].ids
    assert len(owners)
    assert set(model.audience("i3", 10**6, exclude_seen=True)["user"]) == set(users) - set(users[owners])


def test_what_cannot_be_answered_is_named(tmp_path, cli):
    model = with_table("topn/gat")[0]
    with pytest.warns(UnknownIdWarning):
        assert model.audience(["tea", "i1"], 2)["query"].tolist() == [1, 1]
    with pytest.raises(InputError, match="k must be"):
        model.audience("i1", 0)
    with pytest.raises(InputError, match="--task topn"):
        with_table("gpan")[0].audience("i1")
    model.save(tmp_path)
    best = gpan.audience(tmp_path, "i1", 3)["user"].tolist()
    assert [row["user"] for row in cli.json("audience", tmp_path, "i1", "-k", 3)["rows"]] == best
    assert best[0] in cli.text("audience", tmp_path, "i1")
    assert "does not know the item 'tea'" in cli.refusal("audience", tmp_path, "tea")
