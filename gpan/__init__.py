"""Tune, train and ship graph-attention recommenders. Every command is a function here."""

from gpan.api import (
    data,
    evaluate,
    export,
    forget,
    load,
    promote,
    prune,
    recommend,
    recommend_file,
    retrain,
    rollback,
    serve,
    similar,
    space,
    study,
    together,
    train,
    tune,
)
from gpan.core.errors import InputError, TrainingError
from gpan.core.version import __version__

__all__ = [
    "InputError",
    "TrainingError",
    "__version__",
    "data",
    "evaluate",
    "export",
    "forget",
    "load",
    "promote",
    "prune",
    "recommend",
    "recommend_file",
    "retrain",
    "rollback",
    "serve",
    "similar",
    "space",
    "study",
    "together",
    "train",
    "tune",
]
