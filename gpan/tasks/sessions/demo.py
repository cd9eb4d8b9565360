"""Generated sessions with structure that a model can learn and popularity cannot."""

import numpy as np

from gpan.tasks.sessions.data import sessions_from
from gpan.tasks.sessions.log import SessionLog

AISLES, SHELF = 40, 25
SESSIONS, TEST_SESSIONS = 5000, 500
FOLLOW, RETURN = 0.55, 0.15


def demo_log() -> SessionLog:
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
    ids = np.array([str(item) for item in range(AISLES * SHELF)], dtype=object)
    notes = {"test": f"the last {TEST_SESSIONS} generated sessions"}
    return SessionLog.of("demo", sessions_from(ids, clicks, lengths), TEST_SESSIONS, notes=notes)
