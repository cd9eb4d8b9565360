"""What is known of items apart from their events: their table, its features, and filters on it."""
