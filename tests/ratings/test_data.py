from collections import Counter

import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gpan.catalog.data import load
from gpan.catalog.models import configure
from gpan.core.errors import InputError
from tests.ratings.toys import log_of, settings, table, triples

BIAS = settings("bias")


def parts(data):
    return [Counter(triples(data, part)) for part in (data.train, data.val, data.test)]


def pairs(rows):
    return set(zip(rows.owner_texts()[rows.owners], rows.item_ids[rows.items], strict=True))


@given(st.lists(st.tuples(*[st.integers(0, 7)] * 2, st.integers(1, 5), st.integers(0, 9)), max_size=60))
def test_a_pair_keeps_its_latest_rating_and_lands_in_one_part(extra):
    rows = [(8, item, 3, 0) for item in range(12)] + extra
    frame = pd.DataFrame(rows, columns=["user", "item", "rating", "time"]).astype({"user": str, "item": str})
    latest = {(str(u), str(i)): r for u, i, r, _ in sorted(rows, key=lambda row: row[3])}
    log = log_of(frame)
    kept = [
        ((side.owner_texts()[u], side.item_ids[i]), r)
        for side in (log.past, log.test)
        for u, i, r in zip(side.owners, side.items, side.ratings, strict=True)
    ]
    assert sorted(kept) == sorted(latest.items())
    report = log.split(BIAS).report
    assert report.rows == len(rows) == sum(report.examples.values()) + sum(report.dropped.values())
    assert report.dropped.get("pair rated again later", 0) == len(rows) - len(latest)


@pytest.mark.parametrize("timed", [True, False])
def test_row_order_changes_neither_the_split_nor_the_fingerprint(timed):
    frame = table().drop_duplicates(["user", "item"])
    frame = frame.assign(time=frame["time"] // 10**15) if timed else frame.drop(columns="time")  # many ties
    one, other = (log_of(rows).split(BIAS) for rows in (frame, frame.sample(frac=1, random_state=0)))
    assert parts(one) == parts(other)
    assert one.report == other.report
    assert ("by time" in one.report.notes["split"]) == timed
    assert log_of(frame.assign(rating=6 - frame["rating"])).fingerprint != one.report.fingerprint


def test_the_split_is_by_time_and_80_10_10():
    log = log_of(table())
    data = log.split(BIAS)
    assert log.past.times.max() <= log.test.times.min()
    assert data.train.day.max() <= data.val.day.min()
    assert len(data.val) == len(data.test) == round(0.1 * len(log.rows))


def test_a_refit_has_the_same_test_part_and_trains_on_validation_too():
    log = log_of(table(), order="random")
    tuned, refit = log.split(BIAS), log.split(settings("bias", data__validation=0, seed=5))
    assert refit.val is None
    assert len(refit.train) == len(tuned.train) + len(tuned.val)
    again = log.test_examples(settings("bias", data__validation=0), tuned.vocabularies)
    assert triples(tuned, again) == triples(tuned, tuned.test)


def test_sparsity_levels_are_nested_and_leave_the_other_parts_whole():
    log = log_of(table())
    whole, *thinner = levels = [log.split(settings("bias", data__sparsity=s)) for s in (0, 0.3, 0.9)]
    assert parts(thinner[1])[0] < parts(thinner[0])[0] < parts(whole)[0]
    assert [len(data.train) / len(whole.train) for data in thinner] == pytest.approx([0.7, 0.1], abs=0.002)
    assert len({(len(data.val), len(data.test), data.report.rows) for data in levels}) == 1


def test_a_pair_of_a_given_test_part_is_not_trained_on():
    frame = table().drop_duplicates(["user", "item"])
    log = log_of(frame[:600], frame[550:])
    assert not pairs(log.past) & pairs(log.test)
    report = log.split(BIAS).report
    assert report.dropped == {"pair is in the test part": 50}
    assert (report.rows, report.examples["test"]) == (len(frame) + 50, len(frame) - 550)


@pytest.mark.parametrize(
    ("low", "high", "liked", "lowest"),
    [(1, 5, "auto", 4), (2, 5, "auto", 4), (0, 10, "auto", 8), (-1, 1, "auto", 1), (1, 5, 3, 3)],
)
def test_liked_follows_the_scale_or_the_setting(low, high, liked, lowest):
    frame = table()
    frame["rating"] = low + frame.index % (high - low + 1)
    train = log_of(frame).split(settings("bias", data__liked=liked)).train
    assert torch.equal(train.liked, train.rating >= lowest)


@pytest.mark.parametrize(
    ("rows", "overrides", "message"),
    [
        (3, {}, "test part is empty"),
        (100, {"data__validation": 0.001}, "validation part is empty.*raise data.validation"),
        (100, {"data__validation": 0.95}, "train part is empty"),
        (100, {"data__sparsity": 0.999}, "train part is empty.*lower"),
        (100, {"data__liked": "high"}, "data.liked must be a rating"),
        (100, {"data__cut": "nan"}, "data.cut must be a rating"),
    ],
)
def test_bad_input_names_its_cause(rows, overrides, message):
    with pytest.raises(InputError, match=message):
        log_of(table()[:rows]).split(settings("bias", **overrides))


def test_a_file_and_a_frame_give_the_same_data(tmp_path):
    frame = table().assign(time=lambda rows: 1_600_000_000 + rows["time"] // 10**9)
    frame.rename(columns={"time": "timestamp"}).to_csv(tmp_path / "ratings.csv", index=False)
    one, other = (load(data, BIAS).split(BIAS) for data in (frame, tmp_path / "ratings.csv"))
    assert one.report.fingerprint == other.report.fingerprint
    assert one.report.rows == len(frame)
    assert parts(one) == parts(other)


@pytest.mark.parametrize(("name", "rows"), [("amazon-music", 64_706), ("amazon-toys", 167_597)])
def test_a_benchmark_is_split_at_random(real_data, name, rows):
    report = load(name, BIAS).split(configure("gat")).report
    assert (report.rows, report.dropped) == (rows, {})
    assert report.examples["val"] == report.examples["test"] == round(rows / 10)
    assert "random" in report.notes["split"]
