"""All that decides a prompt besides the chat template. It is stored with the model, for whoever prompts it later."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel

from shardtune.configs.dialogue import PROMPT_STYLES, Ablation, HistoryRule
from shardtune.configs.errors import UserError, suggestion
from shardtune.configs.files import read_config
from shardtune.configs.text import read_text
from shardtune.configs.train import DialogueDataSettings
from shardtune.data.dialogue.items import Person
from shardtune.data.dialogue.render.styles import SIMPLE, OneMessage
from shardtune.data.dialogue.render.template import OPENING_TURN
from shardtune.data.storage.versioned import Versioned

PROMPTING = "prompting.json"


class Persona(BaseModel):
    """Someone whom the model was trained to be, with no more of them than its prompts showed."""

    id: str = ""
    name: str = ""
    profile: str = ""
    task: str = ""
    tools: str = ""
    history: tuple[str, ...] = ()
    template_kwargs: str = ""

    def as_person(self) -> Person:
        return Person(self.id, self.name, self.profile, self.task, self.tools, self.history, self.template_kwargs)


class Prompting(Versioned):
    mend = "Export the model again."

    prompt_style: Literal["chat", "simple", "file"]
    style_template: str | None = None
    """The Jinja that writes the only message, in every style but chat."""
    ablation: Ablation
    opening_turn: str = OPENING_TURN
    max_length: int
    max_context_turns: int | None = None
    special_tokens: list[str] = []
    """Those that the messages may hold. Any other stays text there."""
    target_speaker: str | None = None
    withholds_target: bool = False
    """Whether a target speaker was named, and is kept out of this file."""
    history: HistoryRule = HistoryRule()
    persons: list[Persona] = []

    @classmethod
    def of(cls, settings: DialogueDataSettings, special_tokens: Sequence[str] = ()) -> Self:
        style = settings.prompt_style
        source = {"chat": None, "simple": SIMPLE}[style] if style in PROMPT_STYLES else _read_style(style)
        values = settings.model_dump(include={"max_length", "max_context_turns", "target_speaker"})
        values |= {"special_tokens": special_tokens, "history": settings.history_rule(settings.seed)}
        kind = style if style in PROMPT_STYLES else "file"
        return cls.model_validate(
            values | {"prompt_style": kind, "style_template": source, "ablation": settings.ablation}
        )

    @classmethod
    def of_model(cls, path: Path) -> Self:
        """What the first release did not store here, or what is withheld, is taken from the model's run."""
        prompting, config = cls.read(path), path.parent.parent / "config.json"
        lacks_some = prompting.withholds_target or "history" not in prompting.model_fields_set
        if lacks_some and path.parent.name == "model" and config.is_file():
            run = read_config(config)
            prompting.target_speaker = run.get("target_speaker")
            prompting.history.most = run.get("max_history", prompting.history.most)
        return prompting

    def without_profiles(self) -> Self:
        """A system text may describe a person, so only one that several have in common is kept."""
        is_common = len(self.persons) > 1 and len({persona.task for persona in self.persons}) == 1
        shown = {"tools", "template_kwargs", *["task"] * is_common}
        kept = [Persona(**persona.model_dump(include=shown)) for persona in self.persons[:1]]
        withheld = {"target_speaker": None, "withholds_target": bool(self.target_speaker)}
        return self.model_copy(update={"persons": kept, **withheld})

    def person(self, choice: str | None) -> Person:
        """The person with this name, id or number from 1. Default: the first."""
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
