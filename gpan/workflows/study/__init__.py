"""The parts of `gpan study`."""
