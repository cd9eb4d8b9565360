"""Runs, searches and their records: the only home of Ray, Optuna and MLflow."""

import os

# MLflow reads these when it is imported. Without them it calls other hosts.
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ.setdefault("MLFLOW_MODEL_CATALOG_URI", "")

os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "CRITICAL")  # its errors also reach us, and are reported once
