# What `gpan tune sasrec --task topn` searches. search_spaces/gpan.yaml explains the format.

model.layers: {low: 1, high: 3}
model.dim: {choices: [32, 64, 96, 128]}
model.dropout: {low: 0.0, high: 0.5}
train.lr: {low: 0.001, high: 0.02, log: true}
train.lr_decay: {low: 0.003, high: 0.5, log: true}
train.l2: {low: 0.005, high: 0.5, log: true}
train.epochs: {low: 2, high: 12}
