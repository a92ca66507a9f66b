"""JSON files that state their format's version. Later releases open them, and a newer one is refused."""

from pathlib import Path
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ValidationError

from shardtune.configs.errors import UserError
from shardtune.configs.files import read_config
from shardtune.data.storage.atomic import write_json


class NewerFormat(UserError):
    """The file may be whole, so nothing may treat it as damaged."""


class Versioned(BaseModel):
    format_version: int = 1
    """A subclass whose format has changed declares its own default, and migrates older files in a validator."""
    mend: ClassVar[str] = ""
    """What to do about a damaged file."""

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls.parse(read_config(path), path)

    @classmethod
    def parse(cls, stored: dict[str, Any], path: Path) -> Self:
        version, known = stored.get("format_version"), cls.model_fields["format_version"].default
        if isinstance(version, int) and version > known:
            raise NewerFormat(
                f"{path} has format {version}, from a newer shardtune; this one reads up to {known}. Upgrade shardtune."
            )
        try:
            return cls.model_validate(stored)
        except ValidationError as error:
            fault = error.errors()[0]
            raise UserError(f'{path} is damaged at "{fault["loc"][0]}": {fault["msg"]}. {cls.mend}') from error

    def write(self, path: Path) -> None:
        write_json(path, self.model_dump())
