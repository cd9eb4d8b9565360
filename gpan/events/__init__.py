"""A log's events from the reader to a task: their order, their splits, and which a model has learned."""
