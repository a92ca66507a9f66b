"""The one type that every dialogue file is read into."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Turn:
    speaker: str
    text: str
    by_target: bool
    """Whether it is spoken by the one whom the model learns to be."""


@dataclass(frozen=True, slots=True)
class Person:
    """The target, as far as the data describes them."""

    key: str = ""
    profile: str = ""
    task: str = ""


@dataclass(frozen=True, slots=True)
class Item:
    """A context, and what the target said next. A sample is an item too."""

    context: tuple[Turn, ...]
    continuation: str
    prefix: str = ""
    """The start of the target's turn, which the model is shown and not trained on."""
    person: Person = Person()
    conversation_id: str | None = None
    target_known: bool = True
    place: str = ""
    """Where its record stands, for messages."""
