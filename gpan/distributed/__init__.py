"""Ray: connecting, resources, DDP workers and running many trials."""
