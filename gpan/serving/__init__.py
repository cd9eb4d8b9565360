"""Using a saved model: finding it, scoring in bulk, and answering through MLflow."""
