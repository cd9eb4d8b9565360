"""Hyper-parameter search: Optuna proposes and prunes, Ray Tune runs, MLflow records."""
