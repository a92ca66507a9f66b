"""What dialogues and raw text share in how their records are read."""

from pydantic import Field

from shardtune.configs.base import Settings


class RecordSettings(Settings):
    """Records"""

    skip_bad_records: bool = Field(False, description="Count the records that cannot be read, and go on.")
