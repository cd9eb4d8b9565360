"""Names that users type, and what they stand for: models, presets and data."""
