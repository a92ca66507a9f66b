"""Token shards: making them, and training on them."""

from shardtune.configs.base import Settings


class TokenSettings(Settings):
    """Tokens"""
