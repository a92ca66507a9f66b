"""A run's memory and time, computed before it starts."""
