"""A real week, retrained night by night."""

import numpy as np
import pandas as pd
import pytest

import gpan

pytestmark = pytest.mark.faults


def test_good_nights_are_promoted_a_shuffled_one_is_not_and_rollback_works(cli, real_data, tmp_path):
    log = pd.concat(
        pd.read_csv(real_data / f"logs/session-rec-{part}.txt", sep="\t") for part in ("train", "test")
    )
    days = [rows for _, rows in log.groupby(log["Time"] // 86_400) if len(rows) > 1000]

    def night(number, rows):
        rows.to_csv(tmp_path / f"day{number}.csv", index=False)
        return cli.json("retrain", "week", "--data", tmp_path, "--cpus=1")

    def catalogue():
        return len(gpan.load("models:/week@champion").vocabularies["items"])

    night(0, days[0])
    sizes = []
    for number, rows in enumerate(days[1:-1], 1):
        decision = night(number, rows)
        assert decision["promoted"], decision["reason"]
        sizes.append(catalogue())
    assert len(sizes) >= 5
    assert sizes == sorted(set(sizes))

    shuffled = days[-1].assign(ItemId=np.random.default_rng(0).permutation(days[-1]["ItemId"]))
    decision = night(len(days), shuffled)
    assert not decision["promoted"], decision["metrics"]
    assert catalogue() == sizes[-1]
    cli.text("rollback", "week")
    assert catalogue() == sizes[-2]
