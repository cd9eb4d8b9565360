"""The task `topn`: lists for users, from events with or without times and ratings."""
