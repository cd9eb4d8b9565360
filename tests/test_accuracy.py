"""Each task's default on its generated data. The limits lie about 2% from what it reaches."""

import pytest

import gpan


@pytest.mark.parametrize(
    ("model", "task", "floors"),
    [
        ("gpan", "sessions", {"test/mrr_at_20": 0.468, "val/network_mrr_at_20": 0.372}),
        ("gat", "topn", {"test/ndcg_at_20": 0.45, "val/network_ndcg_at_20": 0.358}),
    ],
)
def test_lists_stay_accurate_and_so_does_the_network_that_the_ranker_could_cover_for(model, task, floors):
    metrics = gpan.train(model, "demo", task=task, cpus=1).metrics
    assert not {name: metrics[name] for name, floor in floors.items() if metrics[name] < floor}


def test_ratings_stay_accurate():
    result = gpan.train("gat", "demo", task="ratings", cpus=1, overrides={"model.ranking": False})
    assert result.metrics["test/rmse"] < 0.713
