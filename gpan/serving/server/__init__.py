"""`gpan serve`: answers over HTTP with the model that an alias names."""
