"""One thin script per command: parse, call, print."""
