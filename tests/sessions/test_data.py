import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpan.catalog.models import configure
from gpan.core.dataset import Vocabulary
from gpan.core.errors import InputError
from gpan.core.sorting import stable_order
from gpan.tasks.sessions.data import examples_of, sessions_from, sessions_of
from gpan.tasks.sessions.log import SessionLog, validation_budget
from tests.toys import toy_log

LISTS = st.lists(st.lists(st.sampled_from("abcde"), min_size=1, max_size=6), min_size=1, max_size=8)


def spelled(part, vocabulary):
    """Each example as its prefix and its target, with ? for an unknown target."""
    names, prefixes = np.append(vocabulary.ids, "?"), part.prefixes.known(len(vocabulary))
    spans = zip(prefixes.start.tolist(), prefixes.end.tolist(), part.targets.tolist(), strict=True)
    return [
        ("".join(names[prefixes.values[a:b].numpy()]), names[min(n, len(vocabulary))]) for a, b, n in spans
    ]


def split(past, test, validation, **fields):
    log = SessionLog.of("log", sessions_of(past), sessions_of(test), **fields)
    config = configure("pop", {"data.validation": validation, "data.min_item_count": 2})
    return log.split(config)


@given(LISTS, st.sets(st.sampled_from("abcde"), min_size=1), st.booleans())
def test_examples_match_a_plain_loop(lists, known, last_only):
    vocabulary = Vocabulary(sorted(known))
    part = examples_of(sessions_of(lists, last_only=last_only), {"items": vocabulary})
    cuts = [
        (n, s[:at], s[at])
        for n, s in enumerate(lists)
        for at in ([len(s) - 1] if last_only else range(1, len(s)))
    ]
    assert spelled(part, vocabulary) == [
        ("".join(item for item in prefix if item in known), target if target in known else "?")
        for _, prefix, target in cuts
    ]
    assert part.repeated.tolist() == [target in prefix for _, prefix, target in cuts]
    assert part.session.tolist() == [n for n, _, _ in cuts]


@given(
    st.lists(st.integers(-2, 2) | st.integers(-(2**63), 2**63 - 1), max_size=50)
    | st.lists(st.integers(0, 4 * 10**9).map(lambda seconds: seconds * 10**9), max_size=50)
)
def test_the_fast_sort_is_numpys_stable_one(keys):
    keys = np.array(keys, np.int64)
    assert stable_order(keys).tolist() == np.argsort(keys, kind="stable").tolist()


def test_validation_is_the_latest_whole_sessions_and_gives_no_vocabulary():
    data = split(["ab", "ba", "abb", "azb"], ["yb", "ay"], 0.25)
    items = data.vocabularies["items"]
    assert sorted(items.ids) == ["a", "b"]
    assert spelled(data.train, items) == [("a", "b"), ("b", "a"), ("a", "b"), ("ab", "b")]
    assert spelled(data.val, items) == [("a", "?"), ("a", "b")]
    assert spelled(data.test, items) == [("", "b"), ("a", "?")]
    assert data.report.notes["unknown targets"] == "train 0.0%, val 50.0%, test 50.0%"


def test_only_training_decides_which_items_are_rare():
    past, test = ["abr", "ab", "ar", "ax", "xxx"], ["xxxx"]
    data = split(past, test, 0.2, raw=True)
    assert sorted(data.vocabularies["items"].ids) == ["a", "b", "r"]
    assert min(*data.val.targets, *data.test.targets) >= data.sizes["items"]
    assert data.report.dropped == {"clicks on rare items": 1, "one-click sessions": 1}
    assert "x" in split(past, test, 0, raw=True).vocabularies["items"].ids


def test_a_benchmark_is_never_filtered():
    data = split(["ab", "cd"], ["ad"], 0)
    assert (data.report.dropped, data.report.items, data.val) == ({}, 4, None)


def test_a_saved_vocabulary_numbers_the_test_part_even_if_training_is_empty():
    saved = Vocabulary("zyb")
    log = SessionLog.of("log", sessions_of([]), sessions_of(["ybq"]))
    assert spelled(log.test_examples(configure("pop"), {"items": saved}), saved) == [("y", "b"), ("yb", "?")]


def test_an_empty_part_names_the_setting():
    with pytest.raises(InputError, match=r"Lower data\.min_item_count"):
        split(["ab", "cd"], ["ab"], 0, raw=True)
    with pytest.raises(InputError, match=r"Change data\.validation"):
        split(["ab"], ["ab"], 0.5)


def test_ready_made_examples_of_one_visit_are_resampled_together():
    ready = [list("abcd"), list("abc"), list("ab"), list("ab"), list("xy"), list("xyz")]
    examples = examples_of(sessions_of(ready, last_only=True), {"items": Vocabulary("abcdxyz")})
    assert examples.session.tolist() == [0, 0, 0, 1, 2, 2]


def test_a_large_validation_part_is_scored_on_an_even_sample_of_whole_sessions(monkeypatch):
    monkeypatch.setattr("gpan.tasks.sessions.log.MIN_VALIDATION", 10)
    log, half = toy_log(1000), {"data.validation": 0.5}
    sampled, whole = (
        log.split(configure("gpan", half | {"data.sample_validation": flag})) for flag in (True, False)
    )
    assert len(sampled.train) == len(whole.train)
    assert len(sampled.val) == pytest.approx(
        validation_budget(len(whole.train), whole.sizes["items"]), rel=0.15
    )
    assert len(sampled.val) < len(whole.val) / 5
    assert (sampled.val.prefixes.lengths == 1).sum() == len(sampled.val.session.unique())
    assert "are scored" in sampled.report.notes["validation"]


@pytest.mark.parametrize("clicks", [350, 100_000])
def test_a_long_session_neither_rules_nor_shrinks_the_validation_sample(clicks):
    lengths = np.full(50_000, 5)
    lengths[45_000] = clicks  # the first of validation, which a sample always has
    ids = np.arange(200_000).astype(str).astype(object)
    sessions = sessions_from(ids, np.random.default_rng(0).integers(len(ids), size=lengths.sum()), lengths)
    val = SessionLog.of("long", sessions, max_share=0.02).split(configure("gpan")).val
    assert len(val) == pytest.approx(2000, rel=0.05)
    assert val.session.bincount().max() == 50
