"""Timing several ways of doing one job on a machine whose speed varies."""

import numpy as np

from benchmarks.measure import best_seconds


def median_seconds(works, turns):
    """Of each work. They take turns, so that a slow spell of the machine falls on all of them."""
    return np.median([[best_seconds(work, repeats=1) for work in works] for _ in range(turns)], axis=0).tolist()
