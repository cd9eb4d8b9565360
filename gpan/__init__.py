"""Graph-attention recommenders: `gpan.train`, `gpan.tune` and `gpan.load`."""
