"""Causal language models: loading, attention over prefix trees, the loss and the export."""
