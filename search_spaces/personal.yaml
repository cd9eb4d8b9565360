# What `gpan tune personal` searches. search_spaces/gpan.yaml explains the format.

model.fade: {low: 10, high: 10000, log: true} # in events of the user's own
model.span: {low: 0.005, high: 2, log: true}
