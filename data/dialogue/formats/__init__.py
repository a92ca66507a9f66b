"""Records -> conversations."""
