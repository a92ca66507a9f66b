"""The tokens task."""

from shardtune.trainers.lm.task import LanguageTask


class TokensTask(LanguageTask):
    unit = "tokens"
