"""Files as users have them, read into plain arrays and tables."""
