"""Where a saved model lies within an MLflow model, and what its parameters mean."""

SAVED = "data/recommender"
"""The saved folder within an MLflow model."""

EVERYTHING = ["*"]
"""An MLflow parameter cannot default to None, and an empty `allow` must allow nothing."""
