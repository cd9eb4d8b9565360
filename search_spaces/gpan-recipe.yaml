# The recipe's own settings: `gpan tune gpan --preset wide --space search_spaces/gpan-recipe.yaml`.
# No trial costs more than the first. search_spaces/gpan.yaml explains the format.

model.cosine: {low: 9, high: 16, step: 1}
model.dropout: {low: 0.1, high: 0.5, step: 0.05}
train.lr: {low: 0.002, high: 0.008, log: true}
train.l2: {low: 0.01, high: 0.2, log: true}
