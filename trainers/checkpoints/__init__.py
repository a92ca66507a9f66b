"""Checkpoints that DeepSpeed writes, and that open on any number of ranks under any stage."""
