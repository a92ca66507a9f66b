"""The loop, the engine, the tasks and the records of a run."""
