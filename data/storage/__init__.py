"""What shardtune stores, and where it holds data while it trains."""
