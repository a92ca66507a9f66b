"""The one type that every dialogue file is read into. Its parts are tuples, because a large file has millions."""

import os
import pickle
from array import array
from collections.abc import Callable
from typing import IO, Generic, Literal, NamedTuple, TypeVar

from shardtune.data.pictures.store import Picture

T = TypeVar("T")

Role = Literal["user", "assistant", "tool", "system"]
Basis = Literal["roles", "name", "order", "alternation", "absent"]
"""What decided a log's target: the speakers' roles, --target_speaker, who answers whom, or that no speakers are given.
`absent` is for a target who was named and does not speak."""
Purpose = Literal["replies", "pairs", "answer", "history"]
"""Records are read for their replies, for their pairs, to be answered, or as the past of those that are. For the last
two they may lack a reply."""
Dropped = Literal["labelled_false", "deleted", "no_pair", "sides_differ_in_prompt", "dropped_by_reader"]
"""Why a reply that was read gives no item."""


class ToolCall(NamedTuple):
    id: str
    name: str
    arguments: str
    """A JSON object."""


class Turn(NamedTuple):
    role: Role
    """The target, whom the model learns to be, is the assistant."""
    text: str
    speaker: str = ""
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    call_id: str = ""
    """The call that a tool's turn answers."""
    weight: float = 1.0

    @property
    def trained(self) -> bool:
        return self.weight > 0

    @property
    def may_show(self) -> bool:
        """Whether it may have pictures."""
        return self.role in ("user", "tool")

    @property
    def is_blank(self) -> bool:
        return not (self.text.strip() or self.calls)

    @property
    def words(self) -> str:
        """Its text and its calls, by which two turns are compared."""
        return self.text.strip() + (repr([(call.name, call.arguments) for call in self.calls]) if self.calls else "")

    @property
    def essence(self) -> tuple[str, ...]:
        """Two copies of a turn may differ in their spacing, weights and the ids of their calls."""
        return self.role, self.words, self.reasoning.strip()


class Person(NamedTuple):
    """The target, as far as the data describes them."""

    key: str = ""
    name: str = ""
    profile: str = ""
    task: str = ""
    """The task's description, or a conversation's system text."""
    tools: str = ""
    """A JSON list of the tools that they may call."""
    history: tuple[str, ...] = ()
    template_kwargs: str = ""
    """A JSON object of variables for the chat template."""

    @property
    def identity(self) -> str:
        """Whose history it is. All items that name no one are one person's."""
        return self.key or self.name.casefold()


class Anchor(NamedTuple):
    """The object of a file that an item's generated replies are added to."""

    record: str = ""
    """Its record's place."""
    path: str = ""
    """Where it lies in that, as in replies[0].replies[2]."""


class Tokenised(NamedTuple):
    """A sample that its record gives as token ids."""

    ids: bytes
    """As int32."""
    mask: bytes
    """For each id, whether it is a target."""


class Item(NamedTuple):
    """A context, and what the target said next. A sample is an item too."""

    context: tuple[Turn, ...]
    reply: Turn
    prefix: str = ""
    """The start of the target's turn, which the model is shown and not trained on."""
    person: Person = Person()
    conversation_id: str = ""
    timestamp: str = ""
    split: str = ""
    """train, val or test, if its record is marked as one."""
    target_known: bool = True
    from_messages: bool = False
    """Whether its file gives roles. People expect every reply in such a file to be learnt."""
    prompt_turns: int = 0
    """The first turns, which its record gives as a prompt. Replies among them are not trained by default."""
    basis: Basis = "roles"
    rival: Turn | None = None
    """The other side of a preference pair."""
    weight: float = 1.0
    """That of its record, which each reply's is multiplied by."""
    unwanted: int = 0
    """Its replies that are labelled false, and so are context only."""
    tail: tuple[Turn, ...] = ()
    """The turns after the last trained reply."""
    place: str = ""
    """Where the item's record stands, for messages."""
    anchor: Anchor = Anchor()
    tokenised: tuple[Tokenised, ...] = ()
    """In place of any turns: its sample, or the two sides of its pair."""
    columns: str = ""
    """If there are reward functions, a JSON object of its record's fields. It has a prompt only if that is text."""
    pictures: tuple[Picture, ...] = ()
    """What its marks stand for, until the corpus has given them their numbers among all pictures."""

    @property
    def turns(self) -> tuple[Turn, ...]:
        """The whole conversation. Where there is no reply to train, a blank one only stands in."""
        return (*self.context, self.reply, *self.tail) if self.tail or not self.reply.is_blank else self.context

    def with_texts(self, change: Callable[[str], str]) -> "Item":
        """With the text of each turn changed that may show a picture, in their order."""
        context, tail = (
            tuple(turn._replace(text=change(turn.text)) if turn.may_show else turn for turn in turns)
            for turns in (self.context, self.tail)
        )
        return self._replace(context=context, tail=tail)

    def sides(self) -> list["Item"]:
        """Itself, and for a pair then the same with the other reply."""
        return [self] if self.rival is None else [self, self._replace(reply=self.rival, rival=self.reply)]

    def until(self, end: int) -> "Item":
        """The sample whose context is the first `end` turns."""
        if end == len(self.context):
            return self
        return self._replace(context=self.context[:end], reply=self.context[end], prefix="")

    def to_its_end(self) -> "Item":
        """A conversation is answered at its end. A reply that stands there is the reference, trained or not.

        But one that ends a prompt without a completion is the start of the reply.
        """
        if not self.from_messages:
            return self
        turns = list(self.turns)
        has_reference = bool(turns) and turns[-1].role == "assistant"
        reply = turns.pop() if has_reference else Turn("assistant", "")
        if self.prompt_turns and self.reply.is_blank and not self.tail and reply.text and not reply.calls:
            return self._replace(context=tuple(turns), prefix=reply.text)
        return self._replace(context=tuple(turns), reply=reply, tail=())

    @property
    def answer(self) -> str:
        return (self.prefix + self.reply.text).strip() if self.reply.text.strip() else ""


class Spool(Generic[T]):
    """Items or rows, kept in a nameless scratch file while they are grouped and split. Memory holds only numbers."""

    def __init__(self, scratch: IO[bytes]) -> None:
        self.scratch = scratch
        self.offsets = array("q", [0])

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def add(self, item: T) -> None:
        self.offsets.append(self.offsets[-1] + self.scratch.write(pickle.dumps(item)))

    def __getitem__(self, index: int) -> T:
        self.scratch.flush()
        start, stop = self.offsets[index], self.offsets[index + 1]
        item: T = pickle.loads(os.pread(self.scratch.fileno(), stop - start, start))
        return item
