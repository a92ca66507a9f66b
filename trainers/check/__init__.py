"""`check`: proves a machine on tiny models, before a real run is paid for."""
