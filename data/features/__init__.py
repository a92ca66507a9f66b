"""Arrays and tables -> feature shards -> batches of rows."""
