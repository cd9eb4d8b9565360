# What `gpan tune gpan` searches. Copy this file, edit it, and pass it as --space FILE.
#
# Any model.* or train.* key can be searched, and as choices a data.* key that leaves validation the same:
#   KEY: {low: A, high: B}              evenly; whole numbers for a whole-number key
#   KEY: {low: A, high: B, log: true}   evenly in the logarithm
#   KEY: {low: A, high: B, step: S}
#   KEY: {choices: [A, B, C]}
# The first trial is always the config that the search starts from, even if it lies outside these ranges.

model.layers: {low: 1, high: 3}                    # K, the self-attention blocks
train.lr_decay: {low: 0.003, high: 0.5, log: true} # the last step's rate, as a share of train.lr
model.dropout: {low: 0.0, high: 0.5}
train.l2: {low: 0.003, high: 0.5, log: true}       # weight decay
train.lr: {low: 0.003, high: 0.03, log: true}
model.cosine: {low: 6, high: 15}                   # the scale of the scores
train.epochs: {low: 2, high: 12}
model.dim: {choices: [32, 48, 72, 96, 128]}
model.window: {choices: [4, 8, 16, 32]}             # the last clicks that the network reads
