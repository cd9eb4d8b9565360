"""The loader that MLflow models of format 1 and 2 name."""

from gpan.serving.mlflow_model import _load_pyfunc

__all__ = ["_load_pyfunc"]
