# What `gpan tune fpmc` searches. search_spaces/gpan.yaml explains the format.

model.window: {low: 1, high: 30, log: true}
model.dropout: {low: 0.0, high: 0.5}
train.lr: {low: 0.001, high: 0.01, log: true}
train.lr_decay: {low: 0.003, high: 0.5, log: true}
train.l2: {low: 0.001, high: 0.5, log: true}
