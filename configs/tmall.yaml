# The winner of a search from `--preset wide` on Tmall's validation part: see docs/results.md.
model: gpan
model.cosine: 9.0
model.dropout: 0.1
train.lr: 0.003445666301680924
train.l2: 0.1104813708383553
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
