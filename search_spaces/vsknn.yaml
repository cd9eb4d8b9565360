# What `gpan tune vsknn` searches. search_spaces/gpan.yaml explains the format.

model.neighbours: {low: 20, high: 1000, log: true}
model.sample: {low: 500, high: 10000, log: true}
model.decay: {low: 0, high: 3}
model.idf: {low: 0, high: 3}
