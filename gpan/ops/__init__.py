"""Holds the module that MLflow models of format 1 and 2 name as their loader."""
