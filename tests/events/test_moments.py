from collections import Counter

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpan.catalog.data import load
from gpan.catalog.models import configure
from gpan.core.dataset import hash_ids, splitmix64
from gpan.events import moments
from gpan.events.holdout import hold_out
from gpan.events.learned import LearnedEvents
from gpan.events.moments import as_set, set_order
from gpan.recommender import Recommender
from gpan.recommender.record import TrainingRecord
from gpan.workflows.retrain.champion import Champion
from tests.logs import DAY, START
from tests.toys import recommender, small, trained

LAYOUTS = {
    "orders": ["order_id", "item"],
    "orders at exact times": ["order_id", "item", "time"],
    "customers' orders": ["user", "order_id", "item"],
    "customers at exact times": ["user", "item", "time"],
    "customers in whole minutes": ["user", "item", "created_at"],
    "customers' orders by day": ["user", "order_id", "item", "date"],
}
CASES = [("sessions", layout) for layout in LAYOUTS] + [("topn", layout) for layout in [*LAYOUTS][2:]]


def orders(count=400, users=40, items=200):
    """Random baskets with sorted lines. Two orders share each time."""
    rng = np.random.default_rng(0)
    user = rng.integers(users, size=count)
    rows = [
        (user[order], order, item, START + 7207 * (order // 2))
        for order in range(count)
        for item in np.sort(rng.choice(items, rng.integers(3, 10), replace=False))
    ]
    table = pd.DataFrame(rows, columns=["user", "order_id", "item", "time"])
    when = pd.to_datetime(table["time"], unit="s")
    return table.assign(created_at=when.dt.floor("min"), date=when.dt.strftime("%Y-%m-%d"))


def rearranged(table):
    """Each order's lines sorted, reversed and shuffled."""
    others = table[::-1], table.sample(frac=1, random_state=0)
    return [table, *(other.sort_values("order_id", kind="stable") for other in others)]


def sessions_of(table, **settings):
    config = configure("pop", {"data.test": 0, "data.validation": 0} | settings)
    data = load(table, config).split(config)
    whole, ids = data.train.whole(), data.vocabularies["items"].ids
    return [ids[whole.values[a:b]].tolist() for a, b in zip(whole.start, whole.end, strict=True)]


@given(st.lists(st.lists(st.sampled_from("abcdefg"), min_size=1, max_size=6), min_size=1, max_size=5))
def test_the_order_of_sets_is_that_of_a_plain_sort_by_salted_hashes(sets):
    expected = []
    for ids in sets:
        salt, seen, keys = hash_ids(np.array(ids, object)).sum(), Counter(), []
        for item in ids:
            keys.append(splitmix64(splitmix64(hash_ids(np.array([item], object)) + seen[item]) ^ salt)[0])
            seen[item] += 1
        expected += [item for _, item in sorted(zip(keys, ids, strict=True))]
    flat = np.array([item for ids in sets for item in ids], object)
    order = set_order(np.repeat(np.arange(len(sets)), [*map(len, sets)]), hash_ids(flat))
    assert flat[order].tolist() == expected == [item for ids in sets for item in as_set(ids[::-1])]


def test_no_item_comes_before_another_in_all_sets():
    sets = [as_set(["a", "b", str(other)]) for other in range(400)]
    assert 0.4 < np.mean([ids.index("a") < ids.index("b") for ids in sets]) < 0.6


@pytest.mark.parametrize(("task", "layout"), CASES)
def test_no_figure_or_answer_depends_on_the_order_of_an_orders_lines(task, layout):
    config, found = configure("itemknn", {"task": task}), []
    for table in rearranged(orders()):
        table = table[LAYOUTS[layout]]
        before, log = table.copy(), load(table, config)
        model, data, _ = trained(config, log)
        saved, basket = Recommender(model, data.vocabularies, {}), table["item"][:3].sort_index().tolist()
        strangers = table[table.index.isin(range(40))].astype({table.columns[0]: int}).copy()
        strangers[table.columns[0]] += 1000
        answer = saved.recommend(strangers).sort_values([*saved.recommend(strangers)][:2])
        found.append(
            (log.fingerprint, log.events.digest, model.evaluate(data.test).metrics, [*answer["item"]])
        )
        assert saved.recommend([basket]).equals(saved.recommend([basket[::-1]])) and model.sizes["sets"]
        assert table.equals(before)
    assert found[0] == found[1] == found[2]


@pytest.mark.parametrize("task", ["sessions", "topn", "ratings"])
def test_with_exact_times_the_whole_files_order_is_ignored_in_chunks_of_any_size(task, monkeypatch):
    table = orders()[["user", "item", "time"]]
    table = pd.concat([table.assign(kind=1), table[::7].assign(kind=2)])
    table = table.rename(columns={"kind": "rating" if task == "ratings" else "type"})
    config = configure("pop", {"task": task})
    expected = load(table, config).fingerprint
    monkeypatch.setattr(moments, "CHUNK_SIZE", 16)
    monkeypatch.setattr("gpan.core.sorting.CHUNK_SIZE", 16)
    assert load(table.sample(frac=1, random_state=1), config).fingerprint == expected


def test_a_model_cannot_learn_that_an_export_sorts_its_baskets():
    table, hits = orders(3000, items=400)[["order_id", "item", "time"]], {}
    for rules in (3, 4):
        config = small(data__rules=rules, train__epochs=1, train__batch_size=256, train__min_steps=0)
        model, data, _ = trained(config, load(table, config))
        hits[rules] = model.evaluate(data.test).metrics["hit_at_20"]
    assert hits[4] < 0.065 < 0.1 < hits[3]  # chance is 0.05


def test_a_query_has_the_order_that_its_basket_has_in_training():
    assert all(ids == as_set(sorted(ids)) for ids in sessions_of(orders()[["order_id", "item"]]))


def test_lines_that_were_written_one_after_another_are_one_moment():
    table = orders()[["order_id", "item", "time"]]
    assert sessions_of(
        table.assign(time=table["time"] + table.groupby("order_id").cumcount())
    ) == sessions_of(table)


@pytest.mark.parametrize("time", [[], ["date"]])
def test_clicks_without_exact_times_keep_their_rows_order_unless_it_follows_the_ids(time):
    tables = [table.rename(columns={"order_id": "session"}) for table in rearranged(orders())]
    up, down, shuffled = (sessions_of(table[["session", "item", *time]]) for table in tables)
    assert up == down and all(ids == as_set(ids) for ids in up)
    assert shuffled == [[*map(str, ids)] for _, ids in tables[2].groupby("session")["item"]]


def test_clicks_in_whole_minutes_keep_their_rows_order():
    table = rearranged(orders())[2]
    seconds = table["time"] + 25 * table.groupby("order_id").cumcount()
    clicks = pd.DataFrame({"session": table["order_id"], "item": table["item"], "time": seconds // 60 * 60})
    assert sessions_of(clicks) == sessions_of(clicks, **{"data.rules": 3})


def test_a_model_of_clicks_reads_a_list_in_its_order():
    table = orders()
    config = configure("recent")
    saved = recommender(
        config, load(table.assign(time=table["time"] + table.index)[["user", "item", "time"]], config)
    )
    ids = saved.vocabularies["items"].ids[:3].tolist()
    assert saved.recommend([ids, ids[::-1]], 1)["item"].tolist() == [ids[-1], ids[0]]


@pytest.mark.parametrize("split", ["time", "user", "last", "random"])
def test_lists_hold_out_whole_orders(split):
    table = orders()[["user", "order_id", "item", "time"]]
    table = table.assign(item=np.arange(len(table)))  # so an item tells its order
    config = configure("pop", {"task": "topn", "data.split": split})
    log = load(table, config)
    for cut in (log, hold_out(log, None, 101, None).log):
        data = cut.split(config, table["item"].astype(str).tolist())
        ids = data.vocabularies["items"].ids.astype(int)
        parts = [set(table["order_id"][ids[part.item]]) for part in (data.train, data.val, data.test)]
        assert all(parts) and sum(map(len, parts)) == len(set.union(*parts)) == 400


@pytest.mark.parametrize("task", ["sessions", "topn"])
def test_a_champion_of_the_older_rules_knows_its_events_in_a_log_with_ties(task):
    table = orders(800)[["user", "item", "time"]]
    table["time"] += np.where(table.index % 9 == 0, 0, table.index)  # a few ties, so that most keys stay
    table.loc[table.index % 9 == 0, "time"] = table["time"].shift(-1).ffill().astype(int)
    old = table[table["time"] < START + 25 * DAY]
    config = configure("pop", {"task": task, "data.rules": 3})
    saved = recommender(config, log := load(old, config))
    saved.record = TrainingRecord(LearnedEvents.of(log.events, with_test=True))
    events = load(table, configure("pop", {"task": task})).events
    learned = Champion(None, saved, None).learned(events).contains(events)
    assert (learned == (events.timestamps <= old["time"].max() * 10**9)).all()
