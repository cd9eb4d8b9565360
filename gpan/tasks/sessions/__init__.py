"""The next item in an anonymous click session."""
