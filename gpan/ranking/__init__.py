"""The stage after the networks: counts, candidates, their signals, and the one ranker that orders them."""
