"""Networks that pass messages between users and items, for lists."""
