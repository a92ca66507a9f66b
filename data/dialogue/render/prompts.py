"""Samples -> the text of their prompts."""

import logging
from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from shardtune.data.dialogue.items import Item, Person, Turn
from shardtune.data.dialogue.render.prompting import Prompting
from shardtune.data.dialogue.render.styles import OneMessage, as_chat
from shardtune.data.dialogue.render.template import ChatTemplate

log = logging.getLogger(__name__)

_WORTH_SPLICING, _OVERLAP = 16, 3  # turns
_SPLICES_CHECKED = 16


class Prompt(NamedTuple):
    """What a prompt shows."""

    person: Person
    turns: list[Turn]
    prefix: str
    named: bool
    """Whether several others speak in the sample's context, so that turns carry their names."""
    cuts: tuple[str, ...] = ()
    """The reasons for which it lost something."""

    def last(self, turns: int) -> "Prompt":
        return self._replace(turns=self.turns[max(0, len(self.turns) - turns) :])

    def opens(self, other: "Prompt") -> bool:
        return self == other._replace(turns=other.turns[: len(self.turns)])


class Prompter:
    def __init__(self, template: ChatTemplate, prompting: Prompting) -> None:
        self.template, self.prompting = template, prompting
        self.style = as_chat if prompting.style_template is None else OneMessage(prompting.style_template)
        self.to_check = _SPLICES_CHECKED

    def prompt(self, sample: Item) -> Prompt:
        """Blank turns are left out, but for the last, because a prompt ends on a user turn."""
        ablation, most = self.prompting.ablation, self.prompting.max_context_turns
        person = sample.person if ablation.use_profile else sample.person._replace(name="", profile="")
        context = sample.context if ablation.use_context else ()
        turns = [turn for turn in context[:-1] if turn.text.strip() or turn.calls or turn.role == "tool"]
        turns += context[-1:]
        others = {turn.speaker for turn in turns if turn.role == "user"}
        prompt = Prompt(person, turns, sample.prefix, named=len(set(map(str.casefold, others))) > 1)
        return prompt if most is None or len(turns) <= most else prompt.last(most)._replace(cuts=("max_context_turns",))

    def text(self, prompt: Prompt) -> str:
        return self.template.prompt(*self.style(prompt.person, prompt.turns, prompt.named), prompt.prefix)

    def texts(self, prompts: Sequence[Prompt]) -> list[str]:
        """As `text`, in time that is about linear in a conversation's length where each prompt opens the next."""
        runs: list[list[Prompt]] = []
        for prompt in prompts:
            if runs and len(runs[-1][-1].turns) >= _WORTH_SPLICING and runs[-1][-1].opens(prompt):
                runs[-1].append(prompt)
            else:
                runs.append([prompt])
        return [text for run in runs for text in self._spliced(run) or map(self.text, run)]

    def _spliced(self, run: list[Prompt]) -> list[str] | None:
        """What the new turns do to the end of a short stretch is done to the end of the prompt before.

        That is wrong for a template that counts its turns, so the first splices of all, and the last of each run, are
        compared with the template's own text.
        """
        if len(run) < 3 or any(turn.reasoning or turn.role in ("tool", "system") for turn in run[-1].turns):
            return None
        texts = [self.text(run[0])]
        for before, after in pairwise(run):
            old = self.text(before.last(_OVERLAP))
            new = self.text(after.last(_OVERLAP + len(after.turns) - len(before.turns)))
            same = bisect_left(range(len(old)), True, key=lambda last: old[: last + 1] != new[: last + 1])
            texts.append(texts[-1][: len(texts[-1]) - len(old) + same] + new[same:])
        between = range(1, len(run) - 1)
        if any(texts[at] != self.text(run[at]) for at in (*between[: max(self.to_check, 0)], -1)):
            return None
        if 0 <= self.to_check < len(between):
            log.info("Long prompts are made by extending earlier ones, as the template did wherever it was checked.")
        self.to_check -= len(between)
        return texts
