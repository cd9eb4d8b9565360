"""What features do to a model's scores."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge

from gpan.core import index
from gpan.core.dataset import Queries
from gpan.items import ridge
from gpan.ranking import content
from gpan.ranking import model as ranked
from gpan.ranking.arrivals import MAX_SEASON, season_offset
from gpan.training.trainer import fit
from tests.ddp import on_workers
from tests.items.shop import ITEMS, fitted, log, log_for, source_of, table, topic, with_table
from tests.toys import new_model


def unseen_items(recommender):
    return recommender.vocabularies["items"].ids[recommender.model.sizes["items"] :].tolist()


def test_features_that_carry_nothing_cost_nothing_and_leave_the_network_as_it_was():
    nonsense = table().assign(item=lambda rows: rows["item"].sample(frac=1, random_state=0).array)
    plain, data = fitted("gpan", None, log(2700))
    shuffled, own = fitted("gpan", nonsense, log(2700))
    assert shuffled.model.items.weight.equal(plain.model.items.weight)
    before, after = plain.model.evaluate(data.test).metrics, shuffled.model.evaluate(own.test).metrics
    assert after["hit_at_20"] == pytest.approx(before["hit_at_20"], abs=0.04)
    telling = fitted("gpan", table(), log(2700))[0]
    assert telling.model.evaluate(own.test).metrics["hit_at_20"] > before["hit_at_20"] + 0.1


def test_a_querys_profile_is_a_mean_that_favours_its_latest_items():
    model = with_table("gpan")[0].model
    features, numbers = model.item_features, [5, 9999, model.sizes["items"], 7]
    (chunk,) = model.ranking().chunks(Queries.of(np.array(numbers), [0, 4]))
    profiles = torch.from_numpy(chunk.profiles)
    weights, listed = torch.tensor([4, 2, 1]) ** -0.5, features.values[[5, model.sizes["items"], 7]].float()
    listed = (listed * content.LEVELS).round()
    expected = [
        torch.cat([part / part.norm() for part in vector.split(features.widths)])
        for vector in (weights @ listed, listed[-1])
    ]
    torch.testing.assert_close(profiles[1], torch.stack(expected), atol=1e-3, rtol=0)
    assert not profiles[0].any()


def test_a_long_table_and_a_long_tail_are_searched_in_an_index(monkeypatch):
    for module, name, value in [
        (index, "MIN_VALUES", 1000),
        (ranked, "MIN_SHORTLIST", 120),
        (ranked, "FREQUENT_EVENTS", 99),
    ]:
        monkeypatch.setattr(module, name, value)
    recommender, data = fitted("gpan", table(0, 600), log(2700))
    assert recommender.model.evaluate(data.test).metrics["hit_at_20"] > 0.3
    grown = recommender.with_items(table(600, 608))
    rows = grown.recommend([["i1", "i9"], ["i599"]], k=999, exclude_seen=False, explain=True)
    for query, own in (("i1", rows[rows["query"] == 0]), ("i599", rows[rows["query"] == 1])):
        assert (own["item"].nunique(), own["score"].is_monotonic_decreasing) == (608, True)
        assert set(own["item"][:10].map(topic)) == {topic(query)}
    assert "i601" in rows["item"][:40].tolist()


def test_more_new_items_get_less_room_each():
    recommender = with_table("gpan")[0]
    few, many = (recommender.with_items(table(ITEMS, ITEMS + count)) for count in (1, 2000))
    scores = [own.recommend([["i0"]], allow=[f"i{ITEMS}"])["score"].item() for own in (few, many)]
    assert scores[0] > scores[1] + 2


def test_a_model_that_only_counts_filters_by_the_table_and_passes_over_unseen_items():
    recommender, _ = fitted("itemknn", table())
    rows = recommender.recommend([[unseen_items(recommender)[0]], ["i0"]], where={"category": "kites"})
    assert set(rows["item"].map(topic)) == {"kite"}
    assert rows.groupby("query")["fallback"].all().tolist() == [True, False]
    assert set(recommender.similar(["i0"], k=5)["item"].map(topic)) == {"lego"}


def test_the_ridge_regression_is_scikit_learns_and_shrinks_noise_to_the_mean():
    rng = np.random.default_rng(0)
    x, weights, noise = rng.normal(size=(400, 6)), rng.random(400), rng.normal(size=(400, 1))
    y, (rows, shares) = x[:, :1] + noise + 3, (torch.tensor(own).float() for own in (x, weights))
    slow = [Ridge(penalty).fit(x, y, weights).predict(x).ravel() for penalty in ridge.PENALTIES.tolist()]
    fast = ridge.fit_ridge(rows, torch.tensor(y), shares)(rows)[:, 0].numpy()
    assert min(np.abs(own - fast).max() for own in slow[:6]) < 1e-4
    assert ridge.fit_ridge(rows, torch.tensor(noise))(rows).std() < 0.05


def test_an_unseen_items_rating_follows_those_of_items_like_it():
    events = log_for("gat")
    events["rating"] = np.where(events["item"].map(topic) == "kite", 1, events["rating"])
    model, _ = fitted("gat", table(0, ITEMS + 8), events, **{"model.ranking": False})
    lego, kite = model.predict(["nobody"] * 2, [f"i{ITEMS}", f"i{ITEMS + 4}"])
    assert kite < 2 < 3.5 < lego


def test_a_quiet_season_does_not_close_the_room():
    quiet = np.concatenate([np.arange(900) // 3, np.arange(100)])
    assert season_offset(quiet, 100) == pytest.approx(np.log(MAX_SEASON))
    assert season_offset(np.arange(1000) // 4, 100) == season_offset(quiet, 0) == 0


def fitted_weights(context):
    config, source = source_of("gpan", table(), **{"model.dropout": 0})
    data = source.split(config)
    *_, last = fit(model := new_model(config, data), data, context)
    return model.ranker.value.slopes, last.history.best.metrics["val/mrr_at_20"]


@pytest.mark.faults
def test_more_workers_give_the_same_model(tmp_path):
    (alone, metric), *_ = on_workers(fitted_weights, 1, tmp_path)
    (tmp_path / "two").mkdir()
    for weights, own in on_workers(fitted_weights, 2, tmp_path / "two"):
        torch.testing.assert_close(weights, alone, atol=0.03, rtol=0)
        assert own == pytest.approx(metric, abs=0.01)
