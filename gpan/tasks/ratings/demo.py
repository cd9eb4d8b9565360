"""Generated ratings with structure that a model can learn and plain biases cannot."""

import numpy as np

from gpan.events.events import Events

TASTES = 2


def generated(ratings: int = 30_000, users: int = 1200, items: int = 500, seed: int = 0) -> Events:
    """One to five stars from a user's leniency, an item's quality and how their tastes match.

    Activity and popularity are long-tailed, and some pairs are rated twice.
    """
    rng = np.random.default_rng(seed)
    user, item = (
        rng.choice(count, ratings, p=(weight := rng.lognormal(sigma=sigma, size=count)) / weight.sum())
        for count, sigma in ((users, 0.8), (items, 1.2))
    )
    stars = rng.normal(3.8, 0.5, ratings) + rng.normal(0, 0.5, users)[user] + rng.normal(0, 0.5, items)[item]
    for _ in range(TASTES):
        stars += 0.5 * rng.normal(size=users)[user] * rng.normal(size=items)[item]
    user_ids, item_ids = (np.arange(count).astype(str).astype(object) for count in (users, items))
    return Events.of(
        user_ids,
        item_ids,
        user=user.astype(np.int32),
        item=item.astype(np.int32),
        rating=stars.round().clip(1, 5),
    )
