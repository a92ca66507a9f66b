"""All that decides a prompt besides the chat template. It is stored with the model, for whoever prompts it later."""

from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ValidationError

from shardtune.configs.dialogue import PROMPT_STYLES, Ablation
from shardtune.configs.errors import UserError, suggestion
from shardtune.configs.files import read_config, read_text, refuse_newer_format
from shardtune.configs.train import TrainSettings
from shardtune.data.dialogue.items import Person
from shardtune.data.dialogue.render.styles import SIMPLE, OneMessage
from shardtune.data.dialogue.render.template import OPENING_TURN
from shardtune.data.storage.atomic import write_json

FILE_NAME = "prompting.json"
FORMAT_VERSION = 1


class Persona(BaseModel):
    """Someone whom the model was trained to be, with no more of them than its prompts showed."""

    id: str = ""
    name: str = ""
    profile: str = ""
    task: str = ""
    tools: str = ""
    history: tuple[str, ...] = ()

    def as_person(self) -> Person:
        return Person(self.id, self.name, self.profile, self.task, self.tools, self.history)


class Prompting(BaseModel):
    format_version: int = FORMAT_VERSION
    prompt_style: Literal["chat", "simple", "file"]
    style_template: str | None = None
    """The Jinja that writes the only message, in every style but chat."""
    ablation: Ablation
    opening_turn: str = OPENING_TURN
    max_length: int
    max_context_turns: int | None = None
    persons: list[Persona] = []

    @classmethod
    def of(cls, settings: TrainSettings) -> Self:
        style = settings.prompt_style
        source = {"chat": None, "simple": SIMPLE}[style] if style in PROMPT_STYLES else _read_style(style)
        values = settings.model_dump(include={"max_length", "max_context_turns"})
        kind = style if style in PROMPT_STYLES else "file"
        return cls.model_validate(
            values | {"prompt_style": kind, "style_template": source, "ablation": settings.ablation}
        )

    @classmethod
    def load(cls, folder: Path) -> Self:
        path = folder / FILE_NAME
        stored = read_config(path)
        refuse_newer_format(path, stored, FORMAT_VERSION)
        try:
            return cls.model_validate(stored)
        except ValidationError as error:
            fault = error.errors()[0]
            raise UserError(f"{path} is damaged: {fault['loc'][0]}: {fault['msg']}. Export the model again.") from error

    def save(self, folder: Path) -> None:
        write_json(folder / FILE_NAME, self.model_dump(mode="json"))

    def person(self, choice: str | None) -> Person:
        """By name, id or number from 1. Default: the first."""
        for number, persona in enumerate(self.persons, start=1):
            if choice is None or choice.casefold() in (persona.name.casefold(), persona.id.casefold(), str(number)):
                return persona.as_person()
        if choice is None:
            return Person()
        known = [persona.name or persona.id or str(number) for number, persona in enumerate(self.persons, start=1)]
        raise UserError(
            f"The model's folder describes no {choice}, only {', '.join(known)}.{suggestion(choice, known)}"
        )


def _read_style(style: str) -> str:
    if not Path(style).is_file():
        raise UserError(f"--prompt_style {style} is not chat, simple or a file.{suggestion(style, PROMPT_STYLES)}")
    source = read_text(Path(style))
    try:
        OneMessage(source)
    except UserError as error:
        raise UserError(f"--prompt_style {style} {error}") from error
    return source
