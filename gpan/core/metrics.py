"""The names of metrics, as keys and as users read them."""

Metrics = dict[str, float]
RANK_METRICS = ("mrr_at_20", "mrr_at_10", "hit_at_20", "hit_at_10", "ndcg_at_20")
LIST_METRICS = ("ndcg_at_20", "recall_at_20", "ndcg_at_10", "recall_at_10", "hit_at_20", "coverage_at_20")
ACTIVITY = {"0": 0, "1_to_4": 1, "5_to_9": 5, "10_to_19": 10, "20_up": 20}
"""Groups of users, each with the fewest earlier events that a user in it has."""
ITEM_GROUPS, RARE_BELOW = ("unseen", "rare", "known"), 5
"""Groups of items: with no event in training, with fewer than this many, and with more."""
PAGES = {"again": "buy again (only_seen)", "discover": "discover (exclude_seen)"}
"""Where users repeat: the lists that are also measured apart, each on its own kind of target."""


def metric_label(key: str) -> str:
    """`val/hit_at_20` as tables and messages spell it: `val/hit@20`. MLflow refuses `@` in a key."""
    return key.replace("_at_", "@")
