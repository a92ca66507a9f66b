"""The features task."""

from shardtune.trainers.task import Task


class FeaturesTask(Task):
    unit = "rows"
