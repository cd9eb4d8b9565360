"""The rules of docs/evaluation.md that scoring must keep."""

import math

import pytest
import torch

from gpan.catalog.models import configure
from gpan.core.distributed_context import SINGLE_PROCESS
from gpan.core.errors import TrainingError
from gpan.core.ranking import rank_metrics
from gpan.tasks.sessions.data import sessions_of
from gpan.tasks.sessions.evaluation import rank_targets
from gpan.tasks.sessions.log import SessionLog
from gpan.tasks.sessions.task import SESSIONS
from tests.toys import small, toy_log, trained, walks


def test_metrics_by_hand():
    metrics = rank_metrics(torch.tensor([1, 10, 11, 20, torch.inf]))
    assert metrics == pytest.approx(
        {
            "hit_at_10": 2 / 5,
            "hit_at_20": 4 / 5,
            "mrr_at_10": (1 + 1 / 10) / 5,
            "mrr_at_20": (1 + 1 / 10 + 1 / 11 + 1 / 20) / 5,
            "ndcg_at_20": (1 + 1 / math.log2(11) + 1 / math.log2(12) + 1 / math.log2(21)) / 5,
        }
    )


def test_the_test_part_changes_nothing_in_training():
    one = toy_log()
    other = SessionLog.of("other", one.past, sessions_of(walks(30, items=900, seed=5)))
    (first, _, history), (second, _, again) = trained(small(), one), trained(small(), other)
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
    assert history.best.metrics == again.best.metrics


def test_a_sampled_model_is_ranked_against_the_whole_catalogue():
    model, data, _ = trained(small(train__negatives=5), toy_log(1500))
    known = (data.test.targets < 300) & (data.test.prefixes.lengths > 0)
    lists = [chunk.best(999) for chunk in model.scorer()(data.test.prefixes[known])]
    scores = torch.cat(
        [values.gather(1, items.argsort())[:, : model.sizes["items"]] for values, items in lists]
    )
    targets = data.test.targets[known]
    assert scores.isfinite().all() and scores.shape[1] == len(data.vocabularies["items"])
    ranks = 1.0 + (scores > scores.gather(1, targets[:, None])).sum(1)
    assert torch.equal(
        rank_targets(model, data.test, SINGLE_PROCESS).ranks[known], ranks.where(ranks <= 20, torch.inf)
    )
    logits = torch.cat([chunk.dense.clone() for chunk in model.network_scorer()(data.test.prefixes[known])])
    loss = torch.nn.functional.cross_entropy(logits, targets.long()).item()
    assert model.evaluate(data.test).metrics["loss"] == pytest.approx(loss, rel=1e-5)


def test_equal_scores_do_no_better_than_chance():
    """Even though the targets are the first items of the file, the lowest ids and the most clicked."""
    hot = [[f"{i:04}", f"{i + 1:04}"] for i in range(19)]
    past = hot * 5 + [[f"{i:04}", f"{i + 1:04}"] for i in range(20, 1000)]
    model, data, _ = trained(configure("pop"), SessionLog.of("ties", sessions_of(past), sessions_of(hot)))
    assert model.evaluate(data.test).metrics["hit_at_20"] == 1
    model.popularity.fill_(0.5)
    assert model.evaluate(data.test).metrics["hit_at_20"] <= 2 / 19


def test_one_nan_score_fails_the_evaluation():
    model, data, _ = trained(small(train__epochs=1))
    model.items.weight.data[7, 0] = torch.nan
    with pytest.raises(TrainingError, match="NaN"):
        model.evaluate(data.test)


def test_targets_that_only_the_future_has_are_misses_and_repeats_stand_apart():
    past = sessions_of([["a", "b"], ["a", "c"], ["a", "b"]])
    test = sessions_of([["b", "c", "b"], ["x", "x"], ["x", "a"], ["c", "y"]], last_only=True)
    model, data, _ = trained(configure("recent", {"data.validation": 0}), SessionLog.of("few", past, test))
    assert rank_targets(model, data.test, SINGLE_PROCESS).ranks.tolist() == [2, 1, 2, math.inf]
    metrics = model.evaluate(data.test).metrics
    assert (metrics["hit_at_20"], metrics["unknown_targets"]) == (0.75, 0.25)
    assert (metrics["repeated_mrr_at_20"], metrics["new_mrr_at_20"]) == (0.75, 0.25)


def test_the_demo_can_be_learned_but_not_by_popularity():
    configs = {"gpan": configure("gpan", {"model.dim": 32}), **{n: configure(n) for n in SESSIONS.baselines}}
    mrr = {
        name: trained(config, SESSIONS.demo())[2].best.metrics["val/mrr_at_20"]
        for name, config in configs.items()
    }
    assert mrr["pop"] < 0.02
    assert mrr["gpan"] > 1.3 * mrr["recent"]
