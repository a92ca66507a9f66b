"""What the loop is given for each kind of data."""

from shardtune.configs.train import TrainSettings
from shardtune.trainers.tasks.base import Task
from shardtune.trainers.tasks.dialogue import DialogueTask
from shardtune.trainers.tasks.features import FeaturesTask
from shardtune.trainers.tasks.preference import PreferenceTask
from shardtune.trainers.tasks.tokens import TokensTask

TASKS: dict[str, type[Task]] = {"features": FeaturesTask, "tokens": TokensTask, "dialogue": DialogueTask}


def task_class(settings: TrainSettings) -> type[Task]:
    return PreferenceTask if settings.objective == "dpo" else TASKS[str(settings.task)]
