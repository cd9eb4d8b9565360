# What `gpan tune gat` searches. Copy this file, edit it, and pass it as --space FILE.
#
# Any model.* or train.* key can be searched, and as choices a data.* key that leaves validation the same:
#   KEY: {low: A, high: B}              evenly; whole numbers for a whole-number key
#   KEY: {low: A, high: B, log: true}   evenly in the logarithm
#   KEY: {low: A, high: B, step: S}
#   KEY: {choices: [A, B, C]}
# The first trial is always the config that the search starts from, even if it lies outside these ranges.

model.layers: {low: 1, high: 3}                    # K, the rounds of messages
train.lr_decay: {low: 0.003, high: 0.5, log: true} # the last step's rate, as a share of train.lr
model.dropout: {low: 0.0, high: 0.5}
train.l2: {low: 1, high: 100, log: true}           # on node vectors; dense data wants less
train.lr: {low: 0.003, high: 0.03, log: true}
train.epochs: {low: 5, high: 30}
model.dim: {choices: [16, 24, 32, 48]}
