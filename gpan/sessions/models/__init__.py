"""Session models, one a file."""
