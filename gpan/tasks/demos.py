"""Generated data for each task, with structure that a model can learn and a trivial baseline cannot."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpan.events.events import MINUTE, Events

AISLES, SHELF = 40, 25
SESSIONS = 5000
FOLLOW, RETURN = 0.55, 0.15
TASTES = 2
ITEMS_A_TOPIC = 25
OFF_TOPIC = 0.2
START = 1_700_000_000 * 10**9


def generated_sessions() -> Events:
    """A shopper stays in one aisle, all aisles being equally busy.

    Each click follows one of the last item's two links, returns to an earlier item, or wanders.
    """
    rng = np.random.default_rng(0)
    links = rng.integers(SHELF, size=(AISLES, SHELF, 2))
    lengths = np.minimum(1 + rng.geometric(0.3, SESSIONS), 20)
    aisle, rows = rng.integers(AISLES, size=SESSIONS), np.arange(SESSIONS)
    place = rng.integers(SHELF, size=(SESSIONS, lengths.max()))
    for click in range(1, lengths.max()):
        move = rng.random(SESSIONS)
        linked = links[aisle, place[:, click - 1], rng.integers(2, size=SESSIONS)]
        earlier = place[rows, rng.integers(click, size=SESSIONS)]
        place[:, click] = np.select(
            [move < FOLLOW, move < FOLLOW + RETURN], [linked, earlier], place[:, click]
        )
    clicks = (aisle[:, None] * SHELF + place)[np.arange(lengths.max()) < lengths[:, None]]
    columns = {"session": np.arange(SESSIONS, dtype=np.int32).repeat(lengths), "item": clicks}
    return Events("", columns, pd.RangeIndex(SESSIONS), _ids(AISLES * SHELF))


def generated_ratings(ratings: int = 30_000, users: int = 1200, items: int = 500, seed: int = 0) -> Events:
    """One to five stars from a user's leniency, an item's quality and how their tastes match.

    Activity and popularity are long-tailed, and some pairs are rated twice.
    """
    rng = np.random.default_rng(seed)
    user = _long_tailed(rng, users, ratings, 0.8)
    item = _long_tailed(rng, items, ratings, 1.2)
    stars = rng.normal(3.8, 0.5, ratings) + rng.normal(0, 0.5, users)[user] + rng.normal(0, 0.5, items)[item]
    for _ in range(TASTES):
        stars += 0.5 * rng.normal(size=users)[user] * rng.normal(size=items)[item]
    return Events.of(_ids(users), _ids(items), user=user, item=item, rating=stars.round().clip(1, 5))


def generated_purchases(events: int = 20_000, users: int = 1500, items: int = 1000, seed: int = 0) -> Events:
    """Events, oldest first. Each user goes through the items of one topic, mostly in their order."""
    rng = np.random.default_rng(seed)
    user = _long_tailed(rng, users, events, 0.5)
    by_user = np.argsort(user, kind="stable")
    step = np.empty(events, np.int64)
    step[by_user] = rng.choice([1, 1, 1, 2], events).cumsum()
    topic = rng.integers(items // ITEMS_A_TOPIC, size=users)[user]
    item = topic * ITEMS_A_TOPIC + step % ITEMS_A_TOPIC
    popular = _long_tailed(rng, items, events, 1.0)
    item = np.where(rng.random(events) < OFF_TOPIC, popular, item).astype(np.int32)
    time = START + MINUTE * np.arange(events)
    return Events.of("u" + _ids(users), "i" + _ids(items), user=user, item=item, time=time)


def _long_tailed(rng: np.random.Generator, count: int, draws: int, sigma: float) -> NDArray[np.int32]:
    """Numbers below `count`, whose frequencies are log-normal."""
    weight = rng.lognormal(sigma=sigma, size=count)
    return rng.choice(count, draws, p=weight / weight.sum()).astype(np.int32)


def _ids(count: int) -> NDArray[np.object_]:
    return np.arange(count).astype(str).astype(object)
