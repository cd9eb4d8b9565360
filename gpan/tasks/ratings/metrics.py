"""Scores for predictions, as numbers and as a verdict of liked or not. What is undefined is absent."""

import numpy as np
from numpy.typing import NDArray

from gpan.core.metrics import Metrics
from gpan.tasks.list_metrics import activity_groups

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]


def rating_metrics(predicted: Floats, actual: Floats, liked: Flags, cut: float) -> Metrics:
    """RMSE, MAE, precision, recall, F1 and AUC. A prediction of `cut` or more counts as liked."""
    error, predicted_liked = predicted - actual, predicted >= cut
    metrics = {"rmse": float(np.sqrt(np.mean(error**2))), "mae": float(np.mean(np.abs(error)))}
    true_positives = int((predicted_liked & liked).sum())
    predicted_likes = int(predicted_liked.sum())
    likes = int(liked.sum())
    if predicted_likes:
        metrics["precision"] = true_positives / predicted_likes
    if likes:
        metrics["recall"] = true_positives / likes
    if predicted_likes + likes:
        metrics["f1"] = 2 * true_positives / (predicted_likes + likes)
    if 0 < likes < len(liked):
        _, positives, negatives = _tally(predicted, liked)
        negatives_below = np.cumsum(negatives) - negatives / 2  # a tie counts half
        metrics["auc"] = float(positives @ negatives_below / (likes * (len(liked) - likes)))
    return metrics


def by_activity(
    predicted: Floats, actual: Floats, liked: Flags, cut: float, counts: NDArray[np.int64]
) -> Metrics:
    """`rating_metrics` for each group of ACTIVITY, by how many training ratings each example's user has."""
    metrics: Metrics = {}
    for name, inside in activity_groups(counts).items():
        found = rating_metrics(predicted[inside], actual[inside], liked[inside], cut)
        metrics |= {f"{metric}_users_{name}": value for metric, value in found.items()}
    return metrics


def best_cut(predicted: Floats, liked: Flags, lowest: float) -> float:
    """The cut with the best F1: halfway between two predictions, or `lowest` if all should count as liked."""
    values, positives, negatives = _tally(predicted, liked)
    true_positives, false_positives = (np.cumsum(counts[::-1])[::-1] for counts in (positives, negatives))
    best = int(np.argmax(true_positives / (true_positives + false_positives + true_positives[0])))
    return float(values[best - 1 : best + 1].mean()) if best else lowest


def _tally(predicted: Floats, liked: Flags) -> tuple[Floats, NDArray[np.int64], NDArray[np.int64]]:
    """The distinct predictions, rising, and how many liked and other ratings got each."""
    values, which, counts = np.unique(predicted, return_inverse=True, return_counts=True)
    positives = np.bincount(which[liked], minlength=len(values))
    return values, positives, counts - positives
