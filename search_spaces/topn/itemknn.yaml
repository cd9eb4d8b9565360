# What `gpan tune itemknn --task topn` searches. search_spaces/gpan.yaml explains the format.

model.neighbours: {low: 30, high: 1000, log: true}
model.shrink: {low: 0, high: 50}
model.damping: {low: 0, high: 1}
model.user_damping: {low: 0, high: 1.5}
model.disliked: {low: 0, high: 1}
