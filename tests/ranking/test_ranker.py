"""The fit of the small network, on made-up signals."""

import numpy as np
import pytest
import torch

from gpan.ranking.ranker import Lists, Ranker, fit_ranker

NAMES = ("a.first", "a.second", "b.third")
SCALES = np.array([1, 10, 0.5], np.float32)


def choices(count, truth, seed=0):
    """Lists of five, from which one is chosen by a softmax of `truth`."""
    rng = np.random.default_rng(seed)
    signals = rng.normal(1, 1, (count * 5, 3)).astype(np.float32) * SCALES
    chosen = (truth(signals).reshape(count, 5) + rng.gumbel(size=(count, 5))).argmax(1)
    target = np.eye(5, dtype=np.float32)[chosen].ravel()
    return Lists(NAMES, signals, np.arange(count).repeat(5), target, np.zeros_like(target))


def linear(signals):
    return signals @ [1, -0.1, 2]


def test_the_slopes_are_the_weights_that_made_the_choices():
    ranker = fit_ranker(choices(3000, linear), Ranker.of_prior({}), [], 0)
    assert (ranker.slopes * torch.from_numpy(SCALES)).tolist() == pytest.approx([1, -1, 1], abs=0.15)


def test_a_few_examples_that_follow_the_prior_leave_it_nearly_as_it_is():
    prior = Ranker.of_prior(dict(zip(NAMES, (1, -0.1, 2), strict=True)))
    moved = fit_ranker(choices(5, linear), prior, [], 0).slopes - prior.slopes
    assert (moved * torch.from_numpy(SCALES)).abs().max() < 0.5


def test_it_learns_what_no_sum_can_and_is_stored_whole():
    def truth(signals):
        return -3 * np.abs(signals[:, 0] - 1)

    ranker, later = (
        fit_ranker(choices(3000, truth), Ranker.of_prior({}), ["b.third"], 0),
        choices(100, truth, 1).signals,
    )
    assert np.corrcoef(ranker.scores(later.T), truth(later))[0, 1] > 0.95
    assert (Ranker.of_tensors(ranker.tensors()).scores(later.T) == ranker.scores(later.T)).all()
    later[:, 2] = 0
    np.testing.assert_allclose(
        ranker.without("b.third").scores(later.T[:2]), ranker.scores(later.T), atol=1e-4
    )
    assert not ranker.first[:, 2].any()


def test_past_the_values_of_the_fit_only_the_prior_counts():
    ranker = fit_ranker(choices(300, linear), Ranker.of_prior({"a.first": -0.5}), [], 0)
    far = np.array([[100, 110, 100], [0, 0, 0], [50, 50, -50]], np.float32)
    scores = ranker.scores(far)
    assert scores[1] - scores[0] == pytest.approx(-5, abs=1e-3)
    assert 0 < scores[0] - scores[2] < 10


def test_scores_are_the_same_to_the_bit_wherever_the_stored_weights_lie():
    ranker, inputs = (
        fit_ranker(choices(50, linear), Ranker.of_prior({}), [], 0),
        choices(41, linear, 1).signals.T,
    )
    shifted = {
        name: torch.cat([own.flatten()[:1], own.flatten()])[1:].view_as(own)
        for name, own in ranker.tensors().items()
    }
    loaded = Ranker.of_tensors(shifted)
    assert loaded.linear.data_ptr() % 64 == 0
    assert (loaded.scores(inputs) == Ranker.of_tensors(ranker.tensors()).scores(inputs)).all()
