# The winner of a search from `--preset wide` on Nowplaying's validation part: see docs/results.md.
model: gpan
model.cosine: 13.0
model.dropout: 0.1
train.lr: 0.00528317638444352
train.l2: 0.012144558604877785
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
