# What `gpan tune svd` searches. Copy this file, edit it, and pass it as --space FILE.
#
# Any model.* or train.* key can be searched:
#   KEY: {low: A, high: B}              evenly; whole numbers for a whole-number key
#   KEY: {low: A, high: B, log: true}   evenly in the logarithm
#   KEY: {low: A, high: B, step: S}
#   KEY: {choices: [A, B, C]}

model.user_shrink: {low: 0.5, high: 30, log: true} # imagined ratings that pull a bias to zero
model.item_shrink: {low: 0.5, high: 30, log: true}
model.dim: {low: 1, high: 128, log: true}          # the rank
model.gain: {low: 0.1, high: 4, log: true}         # scales the reconstruction, which the gaps pull to zero
