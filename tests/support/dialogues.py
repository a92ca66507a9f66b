"""Dialogue data as it is prepared, without a model."""

import re
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from shardtune.configs.train import TrainSettings
from shardtune.data.dialogue.preparation import prepare_dialogues
from shardtune.data.dialogue.render.template import PLAIN_TEMPLATE, ChatTemplate, with_variables
from tests.support import tiny

BRIEF = (
    "{% for m in messages %}<|im_start|>{{ m.role[0] }}:{{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>a:{% endif %}"
)
"""Its prompts, read through `Made.pairs`, look like `s:system|u:question|a:`."""


@cache
def template_of(source=BRIEF, markers=("<|im_start|>", "<|im_end|>")):
    return ChatTemplate(tiny.tokenizer(source, markers))


MARKER = re.compile(
    r"<\|[\w\"]+\|?>|<\w+\|>|<\uff5c[^\uff5c<>]+\uff5c>|<\w+_of_\w+>|</?assistant>|</?think>|</?tool_(?:call|response)>"
    r"|\[/?[A-Z_]{4,}\]"
)
"""What the families' own tokenizers have as single tokens."""


@cache
def stock(name):
    """A stock template, such as "qwen3" or "qwen3 without thinking", over a tiny tokenizer that has its markers."""
    family, _, switch = name.partition(" ")
    source = PLAIN_TEMPLATE if name == "plain" else tiny.stock_template(family)
    tokenizer = tiny.tokenizer(source, sorted(set(MARKER.findall(source))))
    if switch:
        tokenizer.chat_template = with_variables(tokenizer, {"enable_thinking": switch == "with thinking"})
    return ChatTemplate(tokenizer)


@dataclass
class Made:
    prepared: object
    template: ChatTemplate

    @property
    def counts(self):
        return self.prepared.counts

    def ids(self, split="train"):
        samples = getattr(self.prepared, split)
        return [(s.ids[: s.prompt_length].tolist(), s.ids[s.prompt_length :].tolist()) for s in samples]

    def texts(self, split="train"):
        return [tuple(map(self.template.tokenizer.decode, pair)) for pair in self.ids(split)]

    def pairs(self, split="train"):
        return [
            (prompt.replace("<|im_start|>", "").replace("<|im_end|>", "|"), target.removesuffix("<|im_end|>"))
            for prompt, target in self.texts(split)
        ]

    def prompts(self, split="train"):
        return [prompt for prompt, _ in self.pairs(split)]

    def targets(self, split="train"):
        return [target for _, target in self.pairs(split)]


def make(data, template=None, **flags):
    """`data` is a path, a list of paths or a list of records. Every call checks that nothing is lost silently."""
    folder = Path(tempfile.mkdtemp(dir=Path.cwd()))
    if isinstance(data, list) and not (data and isinstance(data[0], Path)):
        data = tiny.write_jsonl(folder / "data.jsonl", data)
    template = template or template_of()
    settings = TrainSettings.parse({"data": data, "val_ratio": 0, "cache_dir": folder} | flags)
    prepared = prepare_dialogues(settings, template)
    counts, kept = prepared.counts, (len(prepared.train) + len(prepared.val)) // (2 if settings.objective else 1)
    assert counts.items + counts.derived == kept + counts.dropped.total()
    return Made(prepared, template)


def messages(*turns, **fields):
    """messages("user: Hello", "assistant: yes"). A turn may also be a whole message."""

    def message(turn):
        role, _, content = turn.partition(": ")
        return {"role": role, "content": content}

    return {"messages": [message(turn) if isinstance(turn, str) else turn for turn in turns], **fields}


def person(name, *items, task="Be them."):
    return {
        "user_hash": f"hash of {name}",
        "user": {"profile": {"name": name}},
        "task": {"description": task, "task_behavior_collections": [{"data": list(items)}]},
    }
