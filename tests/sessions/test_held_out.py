"""The sessions that the ranker is fitted on."""

import numpy as np
import torch
from hypothesis import given

from gpan.ranking.signals import signals_of
from gpan.tasks.sessions.data import held_out_examples, held_out_sessions, sessions_of
from gpan.tasks.sessions.log import SessionLog
from tests.sessions.test_baselines import LOGS
from tests.sessions.test_gpan import ITEMS
from tests.toys import small, toy_log, trained, walks, whole


def test_the_sessions_that_choose_the_weights_are_in_neither_the_gradient_nor_their_own_counts():
    config, log = small(data__validation=0), walks(900)
    held = held_out_sessions(whole(log, 300)).tolist()
    logs = log, [session[::-1] if out else session for session, out in zip(log, held, strict=True)]
    runs = [trained(config, SessionLog.of("x", sessions_of(own), sessions_of([]))) for own in logs]
    one, other = (model for model, _, _ in runs)
    torch.testing.assert_close(dict(one.named_parameters()), dict(other.named_parameters()), rtol=0, atol=0)
    known = [
        model.held_out(data.train).past.counts(data.sizes["items"], len(data.train)).tensors()
        for model, data, _ in runs
    ]
    torch.testing.assert_close(*known, rtol=0, atol=0)
    assert not torch.equal(one.counts.value.tensors()["values"], other.counts.value.tensors()["values"])
    assert not torch.equal(one.ranker.value.linear, other.ranker.value.linear)


@given(LOGS)
def test_whole_sessions_are_held_out_and_never_most(log):
    train = whole(log, ITEMS)
    trained = ~held_out_examples(train)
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


def test_the_ranker_rescues_a_network_that_has_learned_nothing():
    found = {}
    for blended in (False, True):
        model, data, _ = trained(small(model__blend=blended, train__lr=1e-9), toy_log(1200))
        found[blended] = model.evaluate(data.test).metrics["new_mrr_at_20"]
    assert found[False] < 0.1 < 0.5 < found[True]
    candidates = next(model.ranking().chunks(data.test.prefixes)).candidates(with_own=True)
    signals = {name: own[~candidates.is_own] for name, own in signals_of(candidates, ["network"]).items()}
    # The network's signals rise together, so only their sum says how much it counts.
    its_part = sum(model.ranker.value.slope(name) * own for name, own in signals.items())
    assert abs(np.polyfit(signals["network.log_probability"], its_part, 1)[0]) < 0.2
