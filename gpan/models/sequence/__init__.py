"""Networks that read a session or a history in order."""
