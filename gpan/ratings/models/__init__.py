"""The rating models, a file each."""
