"""Using a saved model: finding it, the HTTP server, scoring in bulk, and answering through MLflow."""
