"""What the settings of all commands share: strict keys, aliases, and errors in the user's words."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from shardtune.configs.errors import UserError, suggestion

FullPath = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]
Paths = Annotated[
    list[FullPath], BeforeValidator(lambda value: [value] if isinstance(value, str | Path) else value or [])
]
BoolOrAuto = Annotated[bool | None, BeforeValidator(lambda value: None if value == "auto" else value)]
Words = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str | int) else value or [])]


class Settings(BaseModel):
    """General"""

    # A subclass is one topic, and its docstring is the topic's heading in `--help`.
    model_config = ConfigDict(
        extra="forbid", frozen=True, populate_by_name=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )

    verbose: bool = Field(False, description="Show the libraries' own messages, and tracebacks.")

    @classmethod
    def spellings(cls) -> dict[str, str]:
        """Every accepted key -> the setting that it names."""
        spellings = {name: name for name in cls.model_fields}
        for name, field in cls.model_fields.items():
            if isinstance(field.validation_alias, AliasChoices):
                spellings |= {str(alias): name for alias in field.validation_alias.choices}
        return spellings

    @classmethod
    def named(cls, values: Mapping[str, Any], source: str) -> dict[str, Any]:
        """`values` under the settings' own names. An unknown key is refused."""
        spellings, named = cls.spellings(), dict[str, Any]()
        for key, value in values.items():
            name = spellings.get(str(key).strip().replace("-", "_"))
            if name is None:
                raise UserError(f"{source}: unknown setting {key}.{suggestion(str(key), spellings)}")
            if named.setdefault(name, value) != value:
                raise UserError(f"{source}: {name} is set twice, to {named[name]} and (as {key}) to {value}.")
        return named

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validate `values`, naming every fault in one UserError."""
        try:
            plain = {key: str(value) if isinstance(value, Path) else value for key, value in values.items()}
            return cls.model_validate(cls.named(plain, "settings"))
        except ValidationError as error:
            raise UserError("\n".join(map(_explain, error.errors()))) from error

    def given(self) -> dict[str, Any]:
        """The settings that someone chose, as opposed to those left at a default."""
        return {name: value for name in self.model_fields_set if (value := getattr(self, name)) is not None}

    def with_values(self, **values: Any) -> Self:
        """These settings, with `values` as if they had been chosen."""
        return self._changed(values, chosen=self.model_fields_set | values.keys())

    def with_defaults(self, **defaults: Any) -> Self:
        """These settings, with `defaults` for those that nobody chose."""
        return self._changed(defaults | self.given(), chosen=set(self.given()))

    def _changed(self, values: dict[str, Any], chosen: set[str]) -> Self:
        return self.model_construct(chosen, **dict(self.parse(dict(self) | values)))


def _explain(fault: Mapping[str, Any]) -> str:
    message = str(fault["msg"]).removeprefix("Value error, ")
    if not fault["loc"]:
        return message
    if fault["type"] == "missing":
        return f"--{fault['loc'][0]} is required."
    return f"--{fault['loc'][0]} {fault['input']}: {message}."
