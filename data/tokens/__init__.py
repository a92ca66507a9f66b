"""Text -> token shards -> windows."""
