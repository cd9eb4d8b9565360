"""What the lists promise."""

import copy

import pandas as pd
import pytest
import torch

from gpan.catalog.data import load
from gpan.catalog.models import configure
from gpan.core.distributed_context import DistributedContext
from gpan.core.errors import InputError
from gpan.models.counting import lists
from gpan.training.trainer import fit
from tests.ddp import on_workers
from tests.topn.toys import config_of, fitted, groceries, is_bad, purchases, reviews
from tests.toys import new_model

RATING_GAT = configure("gat", {"train.epochs": 3})


@pytest.fixture(scope="module", params=["gat", "gpan"])
def shop(request):
    return fitted(config_of(request.param), purchases())


@pytest.fixture(scope="module")
def rating_gat():
    return fitted(RATING_GAT, reviews())


def history_of(recommender, user):
    numbers = recommender.model.histories.of_users(
        torch.from_numpy(recommender.vocabularies["users"].encode([user]))
    )
    return recommender.vocabularies["items"].ids[numbers.entries()[1]].tolist()


def test_what_is_served_is_what_was_measured(shop):
    recommender, data = shop
    users, items = (data.vocabularies[side].ids for side in ("users", "items"))
    lists = recommender.recommend([*users, "new"]).groupby("query")["item"].agg(set).tolist()
    events = zip(data.val.user.tolist(), data.val.item.tolist(), strict=True)
    hits = pd.Series([item >= 0 and items[item] in lists[user] for user, item in events])
    recall = hits.groupby(data.val.unit.numpy()).mean().mean()
    assert recommender.model.evaluate(data.val).metrics["recall_at_20"] == pytest.approx(recall)


def test_a_new_user_gets_the_list_of_a_known_one_with_the_same_events(shop):
    recommender = shop[0]
    history = history_of(recommender, "u3")
    answer = recommender.recommend(["u3", [*history, "unknown"], ["unknown"], [], "nobody"], k=5)
    lists = answer.groupby("query")["item"].agg(list)
    events = purchases().query("user == 'u3' and item in @history").assign(user="new")
    assert lists[0] == recommender.recommend(events, k=5)["item"].tolist() != lists[2] == lists[3] == lists[4]
    assert lists[1] == recommender.recommend([history], k=5)["item"].tolist() != lists[2]
    assert answer.groupby("query")["fallback"].all().tolist() == [False, False, True, True, True]
    topics = recommender.recommend([["i51", "i52"]], k=5)["item"].str[1:].astype(int) // 25
    assert (topics == 2).all()


def test_a_list_leaves_out_the_users_items_and_can_hold_all_the_others(shop):
    recommender, data = shop
    history, everything = set(history_of(recommender, "u3")), set(data.vocabularies["items"].ids)
    assert set(recommender.recommend(["u3"], k=1000)["item"]) == everything - history
    assert set(recommender.recommend(["u3"], exclude_seen=False)["item"]) & history


@pytest.mark.parametrize("name", ["gat", "gpan", "personal"])
def test_repeats_are_learned(name):
    recommender, data = fitted(config_of(name), groceries())
    popular = fitted(config_of("pop"), groceries())[0].model.evaluate(data.test).metrics
    assert recommender.model.evaluate(data.test).metrics["recall_at_10"] > 0.6 > 0.2 > popular["recall_at_10"]
    own = set(history_of(recommender, "7"))
    assert set(recommender.recommend(["7"], k=3)["item"]) <= own
    assert not set(recommender.recommend(["7"], exclude_seen=True)["item"]) & own


def test_a_dislike_counts_against_an_item(rating_gat):
    unrated = fitted(config_of("gat"), reviews().drop(columns="rating"))[0]
    shares = [
        is_bad(r.recommend(r.vocabularies["users"].ids, k=5)["item"]).mean() for r in (rating_gat[0], unrated)
    ]
    assert shares[0] < 0.02 < 0.1 < shares[1]


def test_the_ranker_changes_the_lists_and_no_rating(rating_gat):
    ranking, data = rating_gat
    plain = fitted(RATING_GAT.override({"model.ranking": False}), reviews())[0]
    ours, theirs = (each.model.evaluate(data.test).metrics for each in (ranking, plain))
    assert ours["rmse"] == theirs["rmse"]
    assert ours["ndcg_at_20"] > 2 * theirs["ndcg_at_20"]
    answer = ranking.recommend(["u3", ["i51", "i52"]], k=5)
    assert answer["rating"].tolist() == pytest.approx(
        ranking.predict(["u3"] * 5 + ["new"] * 5, answer["item"])
    )
    assert "rating" not in plain.recommend(["u3"])
    with pytest.raises(InputError, match="no list of items"):
        plain.recommend([["i51", "i52"]])


def test_the_ranker_shows_its_steps_and_is_not_trained_again_on_resume():
    config = RATING_GAT.override({"train.epochs": 2})
    data, planned = load(reviews(), config).split(config), []
    run = fit(whole := new_model(config, data), data, on_step=lambda done, total: planned.append(total))
    first = copy.deepcopy(next(run))
    assert list(dict.fromkeys(planned)) == [whole.ranker.config.train.min_steps, planned[-1]]
    list(run)
    resumed = new_model(config, data)
    resumed.ranker.register_forward_hook(lambda *_: pytest.fail("the ranker took a step"))
    list(fit(resumed, data, resume=first))
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_the_papers_preset_has_no_ranker():
    config = configure("gat", preset="paper")
    assert new_model(config, load(reviews(), config).split(config)).ranker is None


def test_ease_refuses_a_catalogue_that_it_cannot_hold(monkeypatch):
    monkeypatch.setattr(lists, "memory_limit", lambda: 10**5)
    with pytest.raises(InputError, match="a weight for each pair of items"):
        fitted(config_of("ease"), purchases())


def outcomes(context):
    found = {}
    for name in ("gat", "gcn", "gpan", "sasrec"):
        config = config_of(name, model__dropout=0, train__epochs=1, model__rerank=False)
        data = load(reviews(), config).split(config)
        with pytest.MonkeyPatch.context() as patch:  # `gcn` has one group, which leaves a worker no user
            patch.setattr("gpan.models.graph.batch.GROUP_USERS", 100 if name == "gat" else 999)
            *_, last = fit(model := new_model(config, data), data, context)
        found[name] = {"weights": model.state_dict(), "loss": last.history.best.metrics["train/loss"]}
    config = config_of("itemknn")
    *_, last = fit(new_model(config, data), data, context)
    return found | {"metrics": last.history.best.metrics}


def test_two_workers_end_where_one_does(tmp_path):
    alone = outcomes(DistributedContext())
    for result in on_workers(outcomes, 2, tmp_path):
        torch.testing.assert_close(result, alone, rtol=1e-3, atol=1e-3)
