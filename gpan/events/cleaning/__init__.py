"""Rows of a user's log that are not what a person did: found, dropped, counted and named."""
