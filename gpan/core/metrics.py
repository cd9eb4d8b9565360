"""The names of metrics, as keys and as users read them."""

Metrics = dict[str, float]
RANK_METRICS = ("mrr_at_20", "mrr_at_10", "hit_at_20", "hit_at_10", "ndcg_at_20")


def metric_label(key: str) -> str:
    """`val/hit_at_20` as tables and messages spell it: `val/hit@20`. MLflow refuses `@` in a key."""
    return key.replace("_at_", "@")
