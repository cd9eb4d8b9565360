"""MLflow: the store, runs and their children, logged models and the registry."""

from gpan.core.environment import environment

# MLflow starts its telemetry client when it is first imported.
with environment({"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_MODEL_CATALOG_URI": ""}):
    import mlflow  # noqa: F401
