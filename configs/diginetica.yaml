# The winner of a search on Diginetica's validation part, which was the default: see docs/results.md.
model: gpan
model.cosine: 12.0
model.dropout: 0.2
train.lr: 0.004
train.l2: 0.05
train.epochs: 3
