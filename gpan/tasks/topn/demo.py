"""Generated purchases with tastes that a model can learn and popularity cannot."""

import numpy as np

from gpan.events.events import MINUTE, Events

ITEMS_A_TOPIC = 25
OFF_TOPIC = 0.2
START = 1_700_000_000 * 10**9


def generated(events: int = 20_000, users: int = 1500, items: int = 1000, seed: int = 0) -> Events:
    """Events, oldest first. Each user goes through the items of one topic, mostly in their order."""
    rng = np.random.default_rng(seed)
    user = rng.choice(users, events, p=(weight := rng.lognormal(sigma=0.5, size=users)) / weight.sum())
    by_user = np.argsort(user, kind="stable")
    step = np.empty(events, np.int64)
    step[by_user] = rng.choice([1, 1, 1, 2], events).cumsum()
    topic = rng.integers(items // ITEMS_A_TOPIC, size=users)[user]
    item = topic * ITEMS_A_TOPIC + step % ITEMS_A_TOPIC
    popular = rng.choice(items, events, p=(weight := rng.lognormal(size=items)) / weight.sum())
    item = np.where(rng.random(events) < OFF_TOPIC, popular, item)
    user_ids, item_ids = (
        np.char.add(kind, np.arange(n).astype(str)) for kind, n in (("u", users), ("i", items))
    )
    columns = {"user": user.astype(np.int32), "item": item.astype(np.int32)}
    time = START + MINUTE * np.arange(events)
    return Events.of(user_ids.astype(object), item_ids.astype(object), **columns, time=time)
