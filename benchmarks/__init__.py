"""Speed and memory, each figure beside its baseline. Run one with `python -m benchmarks.NAME`."""
