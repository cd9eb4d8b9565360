"""Fitting a network: the loop, the optimiser, the sampled softmax and checkpoints."""
