"""What the loop is given for each kind of data."""

from shardtune.trainers.tasks.base import Task
from shardtune.trainers.tasks.dialogue import DialogueTask
from shardtune.trainers.tasks.features import FeaturesTask
from shardtune.trainers.tasks.tokens import TokensTask

TASKS: dict[str, type[Task]] = {"features": FeaturesTask, "tokens": TokensTask, "dialogue": DialogueTask}
