"""Generated logs as users have them, and the ways in which they get dirty."""

import numpy as np
import pandas as pd

from gpan.tasks.demos import generated_ratings
from tests.toys import walks

DAY, START = 86_400, 1_700_000_000


def day(number, sessions=400, first_item=0):
    """A day of a shop that adds five items a day."""
    rows = [
        (f"{number}-{s}", int(item) + first_item, START + number * DAY + s * 100 + click * 17)
        for s, items in enumerate(walks(sessions, 60 + 5 * number, seed=number))
        for click, item in enumerate(items)
    ]
    return pd.DataFrame(rows, columns=["session", "item", "time"])


def days(count, sessions=400):
    return pd.concat([day(number, sessions) for number in range(count)], ignore_index=True)


def visitor(name, clicks, start, gap, items=60):
    item = np.random.default_rng(clicks).integers(items, size=clicks)
    return pd.DataFrame({"session": name, "item": item, "time": START + start + gap * np.arange(clicks)})


def stars(ratings=6000, users=200, items=80):
    rows = generated_ratings(ratings, users, items)
    table = pd.DataFrame({"user": rows.owners, "item": rows.items, "rating": rows.ratings})
    table = table.drop_duplicates(["user", "item"]).sample(frac=1, random_state=0).reset_index(drop=True)
    return table.assign(time=START + 60 * table.index)
