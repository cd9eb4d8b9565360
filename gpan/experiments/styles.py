"""Which metrics the reports of each task show."""

from dataclasses import dataclass

from gpan.core.metrics import ACTIVITY


@dataclass(frozen=True)
class Style:
    """Which metrics a task's reports show."""

    main: tuple[str, ...]
    drawn: tuple[str, ...]
    breakdown_title: str
    breakdown: tuple[str, ...]
    units: str
    paper_note: str = ""
    curves: tuple[str, ...] = ()
    """What a study of epochs draws, beside the training loss."""
    lists: tuple[str, ...] = ()
    """For a task whose main metrics are not about lists."""


STYLES = {
    "sessions": Style(
        ("hit_at_10", "hit_at_20", "mrr_at_10", "mrr_at_20"),
        ("hit_at_20", "mrr_at_20"),
        "Targets that are in their session already, and new ones",
        ("repeated_hit_at_20", "repeated_mrr_at_20", "new_hit_at_20", "new_mrr_at_20"),
        "sessions",
        "Spelt as in the paper: in percent, with P@K for hit@K. The paper's GPAN is what --preset paper "
        "runs; "
        "the default is trained and scored differently.",
    ),
    "ratings": Style(
        ("rmse", "mae", "precision", "recall", "f1", "auc"),
        ("f1", "auc", "rmse"),
        "RMSE by the user's number of training ratings",
        tuple(f"rmse_users_{group}" for group in ACTIVITY),
        "users",
        "The paper names no Amazon category, split or threshold, so only the order of its figures compares.",
        curves=("val/f1", "val/rmse"),
        lists=("recall_at_20", "ndcg_at_20", "hit_at_20", "coverage_at_20"),
    ),
    "topn": Style(
        ("recall_at_10", "recall_at_20", "ndcg_at_10", "ndcg_at_20", "hit_at_20", "coverage_at_20"),
        ("recall_at_20", "ndcg_at_20"),
        "Recall@20 by the user's number of earlier events",
        tuple(f"recall_at_20_users_{group}" for group in ACTIVITY),
        "users",
        curves=("val/recall_at_20", "val/ndcg_at_20"),
    ),
}
