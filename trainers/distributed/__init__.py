"""The ranks of a job: their devices, how they agree, and how they fail together."""
