"""A user taken out of a model of every kind."""

from functools import reduce

import numpy as np
import pandas as pd
import pytest

import gpan
from gpan.catalog.data import load
from gpan.events.learned import LearnedEvents
from gpan.recommender.erasure import history_prefixes, without_user
from tests.stored import ANSWERS_3, FORMAT_3, MODELS_3, format_3

WITH_USERS = [name for name in MODELS_3 if not name.startswith("sessions")]


def by_user(saved):
    """Each user's events and rows, found the slow way: any tensor as long as the users, or the nodes."""
    state, users = saved.model.state_dict(), saved.vocabularies["users"].ids
    lengths = len(users), len(users) + saved.model.sizes["items"]
    found = {user: {} for user in users}
    for name, tensor in state.items():
        prefix = next((p for p in history_prefixes(state) if name.startswith(p)), None)
        for number, user in enumerate(users):
            if prefix and name != f"{prefix}start":
                start, end = state[f"{prefix}start"][number : number + 2]
                found[user][name] = tensor[start:end].tolist()
            elif tensor.dim() and len(tensor) in lengths:
                found[user][name] = tensor[number].tolist()
    return found


@pytest.mark.parametrize("name", WITH_USERS)
def test_the_user_gets_the_fallback_and_everyone_else_keeps_their_state(name, tmp_path):
    before = gpan.load(format_3(name))
    first, *_, last = before.vocabularies["users"].ids
    gone = [first, "u017", last]
    reduce(without_user, gone, before).save(tmp_path)
    after = gpan.load(tmp_path)
    assert by_user(after) == {user: state for user, state in by_user(before).items() if user not in gone}
    log = pd.read_csv(FORMAT_3 / ANSWERS_3[name]["trained"]["data"])
    assert after.model.item_counts().sum() == (~log["user"].isin(gone)).sum()
    pd.testing.assert_frame_equal(after.recommend(gone), after.recommend(["nobody"] * 3))
    assert all(after.record.baseline(baseline, after.model) for baseline in after.model.task.baselines)


@pytest.mark.parametrize("name", ["ratings-gat-items", "topn-gat-items", "topn-gpan-items", "topn-gcn"])
def test_an_item_that_only_forgotten_users_had_spoils_no_score(name):
    model = gpan.load(format_3(name))
    log = pd.read_csv(FORMAT_3 / "ratings.csv")
    rarest = log["item"].value_counts().index[-1]
    model = reduce(without_user, log["user"][log["item"] == rarest], model)
    answer = model.recommend(["u000", [rarest], [rarest, "p003"], []], k=200, exclude_seen=False)
    assert len(answer) == 4 * model.model.catalogue_size
    assert np.isfinite(answer.select_dtypes(float)).all(axis=None)


@pytest.mark.parametrize("name", ["ratings-bias", "topn-gat-repeats"])
@pytest.mark.parametrize("timed", [True, False])
def test_the_keys_of_the_users_events_go_and_no_others(name, timed):
    """From those keys and the id, the history could be worked out again."""
    config = gpan.load(format_3(name)).model.config
    table = pd.read_csv(FORMAT_3 / ANSWERS_3[name]["trained"]["data"]).drop(columns=[] if timed else "time")
    own = table["user"] == "u017"
    learned = LearnedEvents.of(load(table, config).events, with_test=True)
    others = LearnedEvents.of(load(table[~own], config).events, with_test=True)
    assert len(others.keys) < len(learned.keys)
    assert (
        learned.without_user("u017", table["item"][own].to_numpy(object)).keys.tolist()
        == others.keys.tolist()
    )
