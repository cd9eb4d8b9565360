# The winner of a search from `--preset wide` on Diginetica's validation part: see docs/results.md.
model: gpan
model.cosine: 12.0
model.dropout: 0.2
train.lr: 0.004
train.l2: 0.05
train.epochs: 3
# The rest of that preset:
model.dim: 100
model.heads: 4
model.window: 30
train.batch_size: 512
train.min_steps: 0
train.optimizer: adamw
train.negatives: 2048
train.sampler: uniform
