"""From users' files to micro-batches. Nothing here knows DeepSpeed."""
