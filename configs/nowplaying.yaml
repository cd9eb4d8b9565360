# The winner of a search on Nowplaying's validation part: see docs/results.md.
model: gpan
model.cosine: 13.0
model.dropout: 0.1
train.lr: 0.00528317638444352
train.l2: 0.012144558604877785
train.epochs: 3
