"""Where a saved model lies within an MLflow model, and what its parameters mean."""

SAVED = "data/recommender"
"""The saved folder within an MLflow model."""

EVERYTHING = ["*"]
"""The default of `allow`. An MLflow parameter cannot default to None, and an empty list allows nothing."""
