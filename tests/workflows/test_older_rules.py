"""A champion whose log the earlier rules cleaned meets the same log, and a longer one, under today's."""

from unittest.mock import patch

import pandas as pd
import pytest

import gpan
from gpan.catalog.models import configure
from gpan.workflows.retrain.champion import CarriedSettings
from tests.logs import DAY, day, days, visitor


def echoed(rows):
    return pd.concat([rows.assign(time=rows["time"] + delay) for delay in (0, 0.02, 0.04)])


def with_loyal(rows):
    """Their four items at a time were too fast for the earlier rules."""
    loyal = pd.concat(visitor(f"loyal{n}", 40, n, 1000, 10**6) for n in range(20))
    return pd.concat([rows, loyal.assign(item=loyal["item"] % 60, time=loyal["time"] // 4000 * 4000 + 1)])


@pytest.mark.parametrize("dirty", [echoed, with_loyal])
def test_only_later_events_are_new_and_the_change_of_rules_is_no_damage(dirty):
    """The earlier rules were that release's default, so the champion does not hand them on."""
    log = pd.concat([days(2), visitor("last", 1, 2 * DAY - 46_000, 1)])
    name = dirty.__name__
    with patch.object(CarriedSettings, "config", lambda *_: configure("pop", {"data.rules": 3})):
        first = gpan.retrain(name, dirty(log), model="pop", cpus=1)
    gpan.promote(name, 1)
    assert first.metrics["log/echoes"] == 0
    assert (first.metrics["log/bots"] > 0) == (dirty is with_loyal)
    assert gpan.retrain(name, dirty(log), cpus=1).decision == "no_new_events"
    night = gpan.retrain(name, dirty(pd.concat([log, day(2, 80)])), cpus=1)
    assert night.metrics["holdout/examples"] == len(day(2, 80)) - 80
    assert night.metrics["log/bots"] == 0
    assert gpan.load(f"models:/{name}/{night.version}").model.config.data.rules == 4
