"""What every task shares: configuration, contracts and the training loop."""
