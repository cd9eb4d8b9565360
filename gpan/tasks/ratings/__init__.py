"""Rating prediction on the graph of users and items."""
