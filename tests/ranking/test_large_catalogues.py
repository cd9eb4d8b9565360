"""The index and the shared rows of a large catalogue, against the plain ways of a small one."""

import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch.nn import functional as F

import gpan
from gpan.catalog.models import configure
from gpan.core import index
from gpan.core.index import ItemIndex
from gpan.ranking import patched
from gpan.ranking.ranker import Ranker
from gpan.recommender import Recommender
from gpan.tasks.sessions.data import sessions_from
from gpan.tasks.sessions.log import SessionLog
from tests.items.shop import fitted, log, table
from tests.toys import new_model


def clustered(count, dim):
    torch.manual_seed(0)
    return F.normalize(torch.randn(30, dim)[torch.randint(30, (count,))] + torch.randn(count, dim) / 2)


def recall(found, exact):
    return np.mean([np.isin(own, items).mean() for own, items in zip(exact.topk(20)[1], found, strict=True)])


@pytest.mark.parametrize("dim", [47, 515])
@pytest.mark.parametrize("with_bias", [False, True])
def test_the_index_finds_what_a_full_scan_does_and_scores_it_exactly(dim, with_bias):
    vectors = clustered(3000, dim)
    bias = torch.randn(3000) if with_bias else None
    exact = 9 * vectors[:50] @ vectors.T + (bias if with_bias else 0)
    scores, items = ItemIndex(vectors, bias).search(9 * vectors[:50], 20)
    assert recall(items, exact) > 0.97
    np.testing.assert_allclose(scores, np.take_along_axis(exact.numpy(), items, 1), atol=1e-4)


def test_a_lent_index_finds_changed_and_added_vectors_once_each():
    vectors = clustered(3010, 48)
    earlier = ItemIndex(vectors[:3000].clone())
    vectors[:5] *= -1
    later = ItemIndex(vectors, None, ItemIndex(vectors[:3005], None, earlier))
    asked = torch.tensor([*range(10), *range(3000, 3010)])
    scores, items = later.search(vectors[asked], 20)
    assert items[range(20), scores.argmax(1)].tolist() == asked.tolist()
    assert all(len(set(own[kept])) == kept.sum() for own, kept in zip(items, scores > -np.inf, strict=True))
    assert "_codes" in vars(earlier) and "_codes" not in vars(later)


@pytest.mark.parametrize("name", ["gpan", "topn/gat"])
def test_a_model_answers_as_it_does_without_an_index_and_with_copied_rows(name, monkeypatch, tmp_path):
    fitted(name, table(0, 600), log(2700, "session" if name == "gpan" else "user"))[0].save(tmp_path)
    events = pd.DataFrame({"user": "u", "session": "s", "item": ["i3", "new", "i11", "i3", "i19"]})
    queries, narrow = [["i1", "i9", "i1"], ["i2"], ["i3", "new"], []], [f"i{n}" for n in range(0, 600, 9)]

    def answers():
        model = (
            gpan.load(tmp_path).with_events(events[:2]).with_events(events[2:]).with_items(table(600, 608))
        )
        lists = [model.recommend(queries, 10, explain=True), model.recommend(queries, 10, allow=narrow)]
        similar = [model.similar(["i1", "i603"], 10, **rules) for rules in ({}, {"allow": narrow})]
        return pd.concat([*lists, *similar, model.together(queries[:2], 10)]).sort_values(
            "query", kind="stable"
        )

    plain = answers()
    monkeypatch.setattr(index, "MIN_VALUES", 1000)
    monkeypatch.setattr(patched, "MAX_COPIED_ROWS", 1)
    pd.testing.assert_frame_equal(answers(), plain, atol=0.01)


def test_events_and_their_answers_cost_no_array_of_the_catalogues_size():
    items, config = 400_000, configure("gpan", {"data.validation": 0, "model.dim": 2})
    ids = np.arange(items).astype(str).astype(object)
    data = SessionLog.of("wide", sessions_from(ids, np.arange(items), np.full(items // 4, 4))).split(config)
    model = new_model(config, data).eval()
    with torch.no_grad():
        model.fit_statistics(data.train)
        model.fit_counts(data.train)
    model.ranker.value = model.live_ranker.value = Ranker.of_prior(model.prior)
    frozen = Recommender(model, data.vocabularies, {})

    def follow(live, session):
        live = live.with_events(pd.DataFrame({"session": session, "item": ["7", "new", "99"]}))
        assert "new" in live.recommend([["7"], {"session": session}, []])["item"].tolist()
        return live

    follow(follow(frozen, "first"), "use")
    tracemalloc.start()
    follow(follow(frozen, "a"), "b")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < items


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_loaded_models_table_is_its_mapped_file(tmp_path):
    fitted("gpan", table(0, 600), log(2700))[0].save(tmp_path)
    model = gpan.load(tmp_path)
    model.recommend([["i1"]])
    address = model.scorer.sources.networks[0].on_host[0].ctypes.data
    maps = [
        line.split() for line in Path("/proc/self/maps").read_text().splitlines() if str(tmp_path) in line
    ]
    spans = [range(*(int(edge, 16) for edge in line[0].split("-"))) for line in maps]
    assert any(address in span for span in spans)


def test_added_items_share_the_search_of_the_others_and_answer_as_after_loading(tmp_path):
    model, queries = fitted("gpan", table())[0], [["i1", "i9"], ["i245"], ["i2", "i251"]]
    pools = model.scorer.sources.content._pools
    for later, is_shared in ((table(240, 250), True), (table(245, 255, 1), True), (table(0, 9, 1), False)):
        model = model.with_items(later)
        assert (model.scorer.sources.content._pools[0] is pools[0]) == is_shared
        model.save(folder := tmp_path / later["item"][0])
        pd.testing.assert_frame_equal(model.recommend(queries), gpan.load(folder).recommend(queries))
