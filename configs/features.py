"""Feature shards: making them, and training on them."""

from shardtune.configs.base import Settings


class FeatureSettings(Settings):
    """Features"""
