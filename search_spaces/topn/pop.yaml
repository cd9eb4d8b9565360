# What `gpan tune pop --task topn` searches. search_spaces/gpan.yaml explains the format.

model.span: {low: 0.005, high: 2, log: true} # the share of the log over which a like fades; by time only
