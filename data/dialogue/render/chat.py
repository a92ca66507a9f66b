"""Prompting a trained model as it was prompted in training."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from shardtune.configs.errors import UserError
from shardtune.data.dialogue.formats.fields import Fields
from shardtune.data.dialogue.formats.messages import read_turns
from shardtune.data.dialogue.items import Item, Turn
from shardtune.data.dialogue.render.prompting import PROMPTING, Prompting
from shardtune.data.dialogue.render.rendering import Renderer
from shardtune.data.dialogue.render.template import ChatTemplate
from shardtune.data.tokenizer import Tokenizer


def prompt_ids(
    folder: Path,
    tokenizer: Tokenizer,
    messages: Sequence[Mapping[str, Any]],
    person: str | None = None,
    prefix: str = "",
    reply_tokens: int = 0,
) -> list[int]:
    """The ids after which the model in `folder` says its next turn.

    `messages` is the conversation so far, in which the model is the assistant; a system message at its start takes
    the place of the task. `person` is the name, id or number of one whom the folder describes. Old turns give way
    until `reply_tokens` more fit in the length that was trained.
    """
    prompting = Prompting.read(folder / PROMPTING)
    who = prompting.person(person)
    turns = read_turns(Fields({"messages": list(map(dict, messages))}).objects("messages"))
    if turns and turns[0].role == "system":
        who = who._replace(task=turns.pop(0).text)
    renderer = Renderer(ChatTemplate(tokenizer, prompting.opening_turn, prompting.special_tokens), prompting)
    prompt = renderer.prompter.prompt(Item(tuple(turns), Turn("assistant", ""), person=who))
    ids, _ = renderer.fitted(prompt, prompting.max_length - reply_tokens, prefix)
    if not len(ids):
        raise UserError(f"The prompt and {reply_tokens} more tokens do not fit in the model's {prompting.max_length}.")
    return list(ids.tolist())
