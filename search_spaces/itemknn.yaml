# What `gpan tune itemknn` searches. search_spaces/gpan.yaml explains the format.

model.neighbours: {low: 20, high: 500, log: true}
model.shrink: {low: 0, high: 100}
model.damping: {low: 0, high: 1}
