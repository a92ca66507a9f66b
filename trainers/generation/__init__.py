"""`generate`: replies for a test file, and their scores."""
