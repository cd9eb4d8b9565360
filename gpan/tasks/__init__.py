"""The kinds of problem. Each makes examples from events, and owns its metrics and baselines."""
