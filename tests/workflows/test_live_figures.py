"""The frozen, the live and the trending figure of a result."""

import numpy as np
import pandas as pd
import pytest

import gpan
from gpan.catalog.data import load
from gpan.cli.output import print_scores
from gpan.recommender import Recommender
from gpan.tracking.connection import open_client
from gpan.workflows.live_figures import live_figures
from tests.toys import SMALL, small, trained


def news(sessions=1200):
    """Readers click among the 30 latest articles, and every fourth reader comes with a new one."""
    rng, start = np.random.default_rng(0), pd.Timestamp("2024-03-01")
    rows = [
        (n, str(item), start + pd.Timedelta(seconds=60 * n + 7 * step + 1))
        for n in range(sessions)
        for step, item in enumerate(n // 4 + rng.choice(30, 3, replace=False))
    ]
    return pd.DataFrame(rows, columns=["session", "item", "time"])


def figures_of(ranks):
    return {"hit_at_20": np.isfinite(ranks).mean(), "mrr_at_20": (1 / np.array(ranks)).mean()}


def rank_in(items, target):
    return items.index(target) + 1 if target in items[:20] else np.inf


def test_the_figures_are_those_of_with_events_and_recommend():
    clicks, config = news(), small(data__validation=0)
    log = load(clicks, config)
    model, data, _ = trained(config, log)
    until = pd.Timestamp(int(log.past.times.max()))
    frozen = live = Recommender(model, data.vocabularies, {"until": until.isoformat()})
    found = live_figures(frozen, log, data.test)

    delay, done = pd.Timedelta(seconds=found["delay_seconds"]), until
    targets = clicks[(clicks["time"] > until) & clicks["session"].duplicated()]
    ranks = {"frozen": [], "live": [], "trending": []}
    for start, asked in targets.groupby(targets["time"].dt.floor(delay)):
        live = live.with_events(clicks[(clicks["time"] >= done) & (clicks["time"] < start)])
        done = max(done, start)
        prefixes = {
            n: clicks[:n][clicks["session"][:n] == session] for n, session in asked["session"].items()
        }
        queries = pd.concat(own.assign(session=-n) for n, own in prefixes.items())
        past = clicks[clicks["time"] < start]
        faded = 0.5 ** ((start - past["time"]).dt.total_seconds() / found["half_life_seconds"])
        trending = faded.groupby(past["item"]).sum().sort_values(ascending=False).index
        for name, own in (("frozen", frozen), ("live", live)):
            lists = own.recommend(queries).groupby("session")["item"].agg(list)
            ranks[name] += [rank_in(lists[-n], item) for n, item in asked["item"].items()]
        for n, item in asked["item"].items():
            ranks["trending"].append(rank_in(list(trending[~trending.isin(prefixes[n]["item"])]), item))
    assert found["examples"] == found["of_examples"] == len(targets)
    for name, own in ranks.items():
        assert found[name] == pytest.approx(figures_of(own)), name
    assert found["live"]["hit_at_20"] > found["frozen"]["hit_at_20"] + 0.2


def test_a_result_says_that_the_frozen_model_loses_to_trending(capsys):
    clicks = news()
    earlier = clicks[:3000]
    result = gpan.train("gpan", earlier, overrides=SMALL)
    assert result.live["frozen"]["hit_at_20"] == pytest.approx(result.metrics["test/hit_at_20"])
    logged = open_client().get_run(result.run_id).data.metrics
    assert logged["live/trending/mrr_at_20"] == result.live["trending"]["mrr_at_20"]
    assert gpan.evaluate(result.model, earlier).live == result.live
    later = gpan.evaluate(result.model, clicks)
    assert later.live["frozen_loses"] and later.live["of_examples"] == 400
    print_scores(later)
    assert "The frozen model loses to what is trending" in capsys.readouterr().out
