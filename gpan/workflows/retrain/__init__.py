"""The parts of `gpan retrain`: its policy, the contest, the gate and the registry."""
