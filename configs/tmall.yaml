# The winner of a search on Tmall's validation part: see docs/results.md.
model: gpan
model.cosine: 9.0
model.dropout: 0.1
train.lr: 0.003445666301680924
train.l2: 0.1104813708383553
train.epochs: 3
