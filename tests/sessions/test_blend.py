import math

import numpy as np
import pytest
import torch
from hypothesis import given
from sklearn.linear_model import LogisticRegression

from gpan.core import regression
from gpan.core.scores import Scores, Shortlist
from gpan.sessions import blend, co_clicks, statistics
from gpan.sessions import signals as sparse
from gpan.sessions.calibration import gets_gradient, held_out
from gpan.sessions.data import sessions_of
from gpan.sessions.log import SessionLog
from tests.sessions.test_baselines import LOGS
from tests.sessions.test_gpan import ITEMS, SESSIONS
from tests.toys import numbered, small, toy_log, trained, walks, whole


def slow_counts(log):
    clicks = [(number, item) for number, session in enumerate(log) for item in session]
    near, after = np.zeros((2, ITEMS, ITEMS))
    count, lately = np.zeros((2, ITEMS))
    for here, (session, item) in enumerate(clicks):
        age = 1 - here / (len(clicks) - 1)
        count[item] += 1
        lately[item] += math.exp(-age / statistics.TREND_SPAN)
        for there, (other_session, other) in enumerate(clicks):
            if other_session == session and other != item and abs(there - here) <= co_clicks.REACH:
                near[item, other] += math.exp(-age / statistics.PAIR_SPAN) / abs(there - here) ** 0.5
                after[item, other] += (there > here) / abs(there - here)
    trend = (lately + 0.5) / (count * lately.sum() / len(clicks) + 0.5)
    near /= near.sum(1, keepdims=True) + co_clicks.NEAR_SHRINK
    return np.log(trend), near, after / (after.sum(1, keepdims=True) + co_clicks.NEXT_SHRINK)


def slow_signals(log, prefix, network):
    """The last of the ITEMS is unknown: no session of the log has it."""
    trend, near, after = slow_counts(log)
    seen, unknown = prefix[::-1][: sparse.SEEN_WINDOW], ITEMS - 1
    last = [(back, item) for back, item in enumerate(seen[: sparse.PAIR_WINDOW]) if item != unknown]
    late, known = np.array([1 / (1 + back) for back, _ in last]), [item for _, item in last]
    shares = late @ near[known], late @ after[known], near[known].sum(0)
    shares = [
        share / (total or 1) for share, total in zip(shares, (sum(late), sum(late), len(last)), strict=True)
    ]
    rows, network = [], [*network, max(network)]
    for item in range(ITEMS):
        backs = [back for back, clicked in enumerate(seen) if clicked == item]
        if backs:
            own = [1, math.log1p(3 * sum(1 / (1 + back) for back in backs)), math.log(len(backs)), 0, 0, 0]
        else:
            own = [0, 0, 0, *(math.log1p(share[item] / sparse.SHARE_UNIT) for share in shares)]
        repeat = [math.log(len(seen)), network[item] - max(network)] if backs else [0, 0]
        if backs or item != unknown:
            rows.append([network[item], trend[item], *own, *repeat, item == unknown])
    return np.array(rows)


@given(LOGS, SESSIONS)
def test_blended_scores_equal_a_count_by_hand(log, sessions):
    items, log = ITEMS - 1, [[item % (ITEMS - 1) for item in session] for session in log]
    with pytest.MonkeyPatch.context() as patch:
        for module, name, value in (
            (co_clicks, "REACH", 3),
            (co_clicks, "CHUNK_CLICKS", 7),
            (sparse, "SEEN_WINDOW", 8),
            (sparse, "PAIR_WINDOW", 4),
        ):
            patch.setattr(module, name, value)
        mixer = blend.Blend(items, repeats_unknown=True)
        mixer.fit_statistics(whole(log, items))
        mixer.weights.copy_(weights := torch.linspace(0.3, 1.1, len(blend.PRIOR)))
        network = torch.linspace(-2, 2, len(sessions) * items).view(-1, items)
        chunks = (
            blend.NetworkScores(Scores(own.clone(), Shortlist.of(own[0], items)), own, torch.eye(items), None)
            for own in network.split(3)
        )
        fast = []
        for chunk in mixer.scorer(lambda _: chunks)(numbered(sessions, items).prefixes):
            extra = dict(zip(chunk.extra.row.tolist(), chunk.extra.value, strict=True)) if chunk.extra else {}
            fast += [[*row, *([extra[n]] if n in extra else [])] for n, row in enumerate(chunk.dense)]
        for session, row, found in zip(sessions, network, fast, strict=True):
            slow = slow_signals(log, session[:-1], row.tolist()) @ weights.numpy()
            np.testing.assert_allclose(found, slow, atol=3e-3)


def test_an_item_keeps_only_its_strongest_partners(monkeypatch):
    monkeypatch.setattr(co_clicks, "PARTNERS", 2)
    counts = statistics.ClickStatistics.of(
        whole([[0, 1], [0, 2], [0, 3], [0, 1], [0, 1], [0, 3]], 4).whole(), 4
    )
    assert counts.partner[: counts.first[1]].tolist() == [1, 3]


def test_the_fit_is_a_logistic_regression():
    rng = np.random.default_rng(0)
    signals = rng.normal(size=(400, 2, 3)) * [1, 10, 0.1]
    lead = signals[:, 1] - signals[:, 0]
    chosen = (rng.logistic(size=400) < lead @ [1, -0.3, 2]).astype(int)
    slow = LogisticRegression(C=1 / regression.PRIOR_STRENGTH, fit_intercept=False, tol=1e-9).fit(
        lead, chosen
    )
    fast = regression.fit_softmax_regression(
        torch.from_numpy(signals), torch.from_numpy(chosen), torch.zeros(3)
    )
    assert fast.tolist() == pytest.approx(slow.coef_[0], abs=1e-3)


def test_the_sessions_that_choose_the_weights_are_in_neither_the_gradient_nor_their_own_counts():
    config, log = small(data__validation=0), walks(900)
    held = held_out(whole(log, 300)).tolist()
    logs = log, [session[::-1] if out else session for session, out in zip(log, held, strict=True)]
    one, other = (trained(config, SessionLog.of("x", sessions_of(own), sessions_of([])))[0] for own in logs)
    torch.testing.assert_close(dict(one.named_parameters()), dict(other.named_parameters()), rtol=0, atol=0)
    torch.testing.assert_close(vars(one.blend._others), vars(other.blend._others), rtol=0, atol=0)
    assert not torch.equal(one.blend.shares, other.blend.shares)
    assert not torch.equal(one.blend.weights, other.blend.weights)


@given(LOGS)
def test_whole_sessions_are_held_out_and_never_most(log):
    train = whole(log, ITEMS)
    trained = gets_gradient(train)
    assert not set(train.session[trained].tolist()) & set(train.session[~trained].tolist())
    assert trained.double().mean() >= 0.7


def test_items_that_only_the_latest_sessions_have_are_learned():
    def launched(count, seed):
        return [[str(1000 + int(item)) for item in session] for session in walks(count, 20, seed)]

    log = SessionLog.of("launch", sessions_of(walks(1200) + launched(100, 1)), sessions_of(launched(50, 2)))
    found = {}
    for blended in (False, True):
        model, data, _ = trained(small(model__blend=blended, data__validation=0, train__lr=0.01), log)
        found[blended] = model.evaluate(data.test).metrics["mrr_at_20"]
    assert found[True] > 0.95 * found[False] > 0.3


def test_the_blend_rescues_a_network_that_has_learned_nothing():
    found = {}
    for blended in (False, True):
        model, data, _ = trained(small(model__blend=blended, train__lr=1e-9), toy_log(1200))
        found[blended] = model.evaluate(data.test).metrics["new_mrr_at_20"]
    assert found[False] < 0.1 < 0.5 < found[True]
    assert abs(model.blend.weights[0]) < 0.2
