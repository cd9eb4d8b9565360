"""The papers' experiments: what each runs, and how its results are summed up and shown."""
