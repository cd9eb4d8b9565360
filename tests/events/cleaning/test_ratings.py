import numpy as np
import pandas as pd
import pytest

from gpan.catalog.data import load
from gpan.catalog.models import configure
from gpan.core.errors import InputError
from tests.logs import START, stars

CLEAN = stars()


def report(table, **settings):
    config = configure("mean", {f"data.{key}": value for key, value in settings.items()})
    return load(table, config).split(config).report


def with_ratings(*values):
    rows = CLEAN[: len(values)].assign(item=1000 + np.arange(len(values)), rating=values)
    return pd.concat([CLEAN, rows])


@pytest.mark.parametrize(
    "strays",
    [[999], [55, 10, -40], [-1] * 900, [99] * 900, [-2, -1, 999], [9], [6], [7, 10]],
    ids=lambda s: s[0],
)
def test_strays_are_dropped_counted_and_named(strays):
    clean, dirty = report(CLEAN), report(with_ratings(*strays))
    assert (dirty.fingerprint, dirty.notes["liked"]) == (clean.fingerprint, "a rating of 4 or more")
    assert dirty.dropped == {"stray ratings": len(strays)}
    assert f"{max(strays)} on a scale of 1 to 5" in dirty.notes["stray ratings"]
    assert not report(with_ratings(*strays), scale="any").dropped


def test_many_zeros_are_asked_about_and_the_scale_can_be_stated():
    table = with_ratings(*[0] * 1500)
    with pytest.raises(
        InputError, match=r"1,500 of .* ratings are 0.*data\.scale=1\.\.5.*data\.scale=0\.\.5"
    ):
        report(table)
    for spelling in ("1..5", "1-5", "1,5", [1, 5]):
        assert report(table, scale=spelling).fingerprint == report(CLEAN).fingerprint
    assert not report(table, scale="0..5").dropped


@pytest.mark.parametrize(
    "grades",
    [[0, 1], [-1, 1], [-1, 0, 1], [-2, -1, 1, 2], [1, 4, 5], [0, 1, 2, 3, 4, 5], [0, 50, 100]],
    ids=str,
)
def test_other_scales_are_left_alone(grades):
    assert not report(CLEAN.assign(rating=np.resize(grades, len(CLEAN)))).dropped


@pytest.mark.parametrize(
    ("table", "settings", "message"),
    [
        (CLEAN.assign(rating=5), {}, "every rating is 5"),
        (with_ratings(*[99] * 2000), {}, "ratings are 99.*data.scale=1..5.*data.scale=1..99"),
        (CLEAN.assign(rating=CLEAN["rating"] - 2), {}, "ratings are -1.*data.scale=0..3.*data.scale=-1..3"),
        (CLEAN, {"scale": "5..1"}, "data.scale must be"),
        (CLEAN, {"scale": "10..20"}, "no usable row"),
    ],
)
def test_ratings_that_say_nothing_or_are_unclear_are_refused(table, settings, message):
    with pytest.raises(InputError, match=message):
        report(table, **settings)


def test_a_rating_bot_and_a_doubled_export_change_nothing():
    bot = pd.DataFrame({"user": 9999, "item": np.arange(3000), "rating": 1, "time": START + 200_000})
    dirty = report(pd.concat([CLEAN, CLEAN, bot]))
    assert dirty.fingerprint == report(CLEAN).fingerprint
    assert dirty.dropped == {"duplicates": len(CLEAN), "bots": 3000}


def test_where_late_users_are_new_each_users_latest_ratings_are_held_out():
    table = CLEAN.sort_values("user", kind="stable").assign(time=CLEAN["time"].to_numpy())
    log = load(table, configure("mean"))
    assert "each user's latest" in log.notes["split"]
    first_tested = pd.Series(log.test.times).groupby(log.test.owners).min()
    last_trained = pd.Series(log.past.times).groupby(log.past.owners).max()
    assert (last_trained[first_tested.index] < first_tested).all()
    assert len(first_tested) > 150
    assert report(table, split="time").notes["split"].startswith("by time")
    assert report(CLEAN).notes["split"].startswith("by time")
