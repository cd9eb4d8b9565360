# What `gpan tune gat --task topn` searches. search_spaces/gpan.yaml explains the format.

model.layers: {low: 1, high: 2}
model.dropout: {low: 0.0, high: 0.6}
model.cosine: {low: 5, high: 16}
train.lr: {low: 0.003, high: 0.03, log: true}
train.lr_decay: {low: 0.003, high: 0.5, log: true}
train.l2: {low: 0.01, high: 2, log: true}
train.epochs: {low: 2, high: 12}
