import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sk

from gpan.tasks.ratings.metrics import best_cut, by_activity, rating_metrics

OUTCOMES = st.lists(st.tuples(st.integers(2, 10), st.integers(1, 5)), min_size=1, max_size=40).map(
    lambda rows: np.array(rows, float).T / [[2], [1]]
)


@given(OUTCOMES, st.sampled_from([1.0, 3.5, 6.0]))
def test_metrics_agree_with_scikit_learn_and_undefined_ones_are_absent(outcomes, cut):
    predicted, actual = outcomes
    liked, said = actual >= 4, predicted >= cut
    expected = {
        "rmse": sk.root_mean_squared_error(actual, predicted),
        "mae": sk.mean_absolute_error(actual, predicted),
        "precision": sk.precision_score(liked, said, zero_division=np.nan),
        "recall": sk.recall_score(liked, said, zero_division=np.nan),
        "f1": sk.f1_score(liked, said, zero_division=np.nan),
        "auc": sk.roc_auc_score(liked, predicted) if len(set(liked)) == 2 else np.nan,
    }
    defined = {name: value for name, value in expected.items() if not np.isnan(value)}
    assert rating_metrics(predicted, actual, liked, cut) == pytest.approx(defined)


@given(OUTCOMES.filter(lambda outcomes: (outcomes[1] >= 4).any()))
def test_no_cut_has_a_better_f1_than_the_chosen_one(outcomes):
    predicted, actual = outcomes

    def f1(cut):
        return rating_metrics(predicted, actual, actual >= 4, cut)["f1"]

    assert f1(best_cut(predicted, actual >= 4, 1.0)) == pytest.approx(max(map(f1, predicted)))


def test_users_are_grouped_by_their_training_ratings():
    counts, errors = np.array([0, 1, 4, 5, 20, 99]), np.array([1.0, 2, 4, 5, 6, 8])
    found = by_activity(errors, np.zeros(6), np.zeros(6, bool), 3.0, counts)
    maes = {name.removeprefix("mae_users_"): value for name, value in found.items() if "mae" in name}
    assert maes == {"0": 1, "1_to_4": 3, "5_to_9": 5, "20_up": 7}
