"""Models on rows of features."""
