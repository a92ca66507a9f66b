"""Users' files -> records."""
