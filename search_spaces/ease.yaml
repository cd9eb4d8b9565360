# What `gpan tune ease` searches. search_spaces/gpan.yaml explains the format.

model.l2: {low: 5, high: 3000, log: true}
model.user_damping: {low: 0, high: 1}
model.damping: {low: -0.2, high: 0.4}
model.disliked: {low: 0, high: 1}
