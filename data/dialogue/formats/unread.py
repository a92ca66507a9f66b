"""The fields that a layout has passed over. A record is refused for those that could change what is trained."""

import re
import shlex
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

from shardtune.data.dialogue.formats.fields import Fields, folded_key
from shardtune.data.dialogue.formats.spellings import ANSWER, CHOSEN, CONTENT, IMAGES, MESSAGES, REJECTED, TIME, TURN
from shardtune.data.dialogue.items import Item

_REPLY = "answer|response|reply|replie|completion|output|continuation|solution|generation|assistant|refusal"
_REPLY += "|reasoning|thinking|thought|rationale|cot"
_PROMPT = "history|context|message|conversation|dialog|dialogue|turn|chat|prompt|question|query|instruction|input"
_PROMPT += "|passage|document|choice|option"
_ENDING = r"s?(_?\d+|_[ab]|_text|_content|_json|_list)?"
_IN_NAME = re.compile(rf"(^|_)({_REPLY}|{_PROMPT}|system|chosen|rejected)s?_")
_KINDS = {
    "link": "previous_response_id",
    "remark": r"(.*_)?(id|idx|index|uuid|hash|date|time|at|source|category|type|score|rating|rank|count|number|num"
    r"|model|name|title|lang|language|tag|topic|sentiment|emotion|intent|act|token|length|cost|ms|version|folder|vote"
    r"|like|toxic|redacted|synthetic|review_result|example|tool_choice)s?|(original|orig|raw|seed)_.*|.*_turn|"
    + "|".join((*TIME, *TURN, "continuations", "continuation_reasoning", "continuation_tool_calls")),  # generate's
    "input": r"(.*_)?(tools|functions|(tool|function)_calls?|(image|video|audio)s?(_urls?|_paths?)?)",
    "reply": f"((.*_)?({_REPLY})|chosen|rejected|target|ideal){_ENDING}",
    "prompt": f"((.*_)?({_PROMPT})|system|sys|developer|preamble|task){_ENDING}|{'|'.join(CONTENT)}",
}
"""What a field may hold, by the last word of its name. The first that fits holds."""
_REPLY_SWITCH = re.compile(r"(^|_)(train|loss|mask|weight|learn|skip|ignor|exclud|includ|keep|supervis|enabl|disabl)")
_RECORD_SWITCH = re.compile(
    r"(is_|do_|should_)?(train|learn|skip|ignor|exclud|mask|reject)(e|p?ed|ing|able)?|train_on.*|loss_mask|weights"
    r"|(loss|sample|example)_(weight|scale)s?"
)
_SCALAR = re.compile(r"[-+]?[\d.]+(e[-+]?\d+)?|true|false", re.I)
_PROSE = re.compile(r"[^\W\d]\S*\s+\S*[^\W\d]|\w[.?!]$|[\u0e00-\u0e7f\u3040-\u9fff]{4}")
_SENTENCE = re.compile(r"(\S+\s+){4}|\w[.?!]$|[\u0e00-\u0e7f\u3040-\u9fff]{8}")
_CHARS_SEEN = 200

_ASIDES = {"utterance_idx": ("context", "prompt"), "utterances": ("instructions",)}
"""What EmpatheticDialogues and Taskmaster told their writers, by a field that marks each set."""
_RIVALS = {
    **dict.fromkeys((*ANSWER, "continuation", *MESSAGES), (*ANSWER, *CHOSEN, *REJECTED, *MESSAGES)),
    "prompt": ("prompt", "instruction"),
    "images": IMAGES,
}
"""The fields that are left out by giving their part to another one in --columns."""


def check_unread(sources: Sequence[Fields], items: Sequence[Item]) -> set[str]:
    """Gives the names of those that carry text and may be left out. A copy of what `items` hold loses nothing."""
    noted, refused = set[str](), dict[str, tuple[Fields, str]]()
    for fields, name in (each for source in sources for each in source.unread()):
        if fields in sources[:1] and name in (fields.renames.for_rewards or ()):
            continue
        if fields in sources[:1] and _kind(name) == "reply" and not fields.renames.reads_replies:
            continue
        if _kind(name) == "remark" and name not in fields.renamed.values() and not _REPLY_SWITCH.search(name):
            continue
        if cause := _cause(fields, name, items):
            refused.setdefault(name, (fields, cause))
        elif carries_text(fields, name, items):
            noted.add(name)
    for name, (fields, cause) in refused.items():
        raise fields.fault(name, f"is not read, but {cause}, and --ignore_fields {shlex.join(refused)} leaves it out")
    return noted


def carries_text(fields: Fields, name: str, items: Sequence[Item] = ()) -> bool:
    """As against an id, a date or the name of a category."""
    return _kind(name) != "remark" and _has_new(fields, name, items, None if _kind(name) == "prompt" else _PROSE)


def _cause(fields: Fields, name: str, items: Sequence[Item]) -> str | None:
    """Why the field matters, and how it can be read."""
    part = next((ours for ours, theirs in fields.renamed.items() if theirs == name), name)
    is_aside = any(mark in fields and name in names for mark, names in _ASIDES.items())
    is_outdone = part == name and any(name in _RIVALS.get(ours, ()) for ours in fields.renamed.keys() - {name})
    if is_aside or is_outdone or fields.renames.ignored & {name, "*"}:
        return None
    kind, text = _kind(part), str(fields.values[name])[:_CHARS_SEEN].strip().lower()
    is_scalar, is_on_off = _SCALAR.fullmatch(text), text in ("true", "false", "0", "1", "0.0", "1.0")
    if kind == "link":
        return "stands for earlier turns that are not in the record. --reader can add them"
    is_switch = fields.part == "reply" and _REPLY_SWITCH.search(name)
    if kind == "remark" and not (is_switch and is_on_off):
        return None
    if fields.part == "call":
        return f"may hold the call's arguments. --columns arguments={name} reads it"
    if is_switch or (fields.part == "reply" and is_on_off):
        return f"may switch the reply on or off. --columns weight={name} reads it, if true means trained"
    if name == "enable_thinking":
        return "is a variable of the template. It is read inside a field chat_template_kwargs"
    if not fields.path and (is_scalar or text.startswith("[")) and _RECORD_SWITCH.fullmatch(name):
        return f"may say what is trained. --columns weight={name} reads it if it is a weight, --reader if not"
    if kind == "input" and not is_scalar and text not in ("[]", "{}"):
        if re.search("video|audio", name):
            return "holds video or audio. Only text and pictures are trained on"
        return "may hold tools, calls or pictures. --columns or --reader can name what it holds"
    is_named = kind in ("reply", "prompt") and (not is_scalar or part in (*ANSWER, "answer"))
    may_matter = is_named or fields.part == "reply" or _IN_NAME.search(name)
    if may_matter and _has_new(fields, name, items, None if is_named else _SENTENCE):
        return "may be a part of the prompt or of a reply. --columns or --reader can say which"
    return None


@lru_cache(maxsize=1024)
def _kind(name: str) -> str | None:
    return next((kind for kind, pattern in _KINDS.items() if re.fullmatch(pattern, name)), None)


def _has_new(fields: Fields, name: str, items: Sequence[Item], pattern: re.Pattern[str] | None) -> bool:
    """Whether it has a text that the items lack. Without a `pattern`, any word is a text."""
    value = fields.parsed(name)
    texts = list(_texts(str(value) if isinstance(value, int | float) else value, pattern))
    if not texts or (name == "text" and any(item.answer and item.answer in texts[0] for item in items)):
        return False  # Alpaca's `text` is the whole record as one prompt
    said = [text for item in items for text in _said(item, only_replies=not pattern and _kind(name) == "reply")]
    return not all(any(text in each for each in said) for text in texts)


def _texts(value: Any, pattern: re.Pattern[str] | None) -> Iterator[str]:
    if isinstance(value, str) and (text := value.strip()) and (not pattern or pattern.search(text[:_CHARS_SEEN])):
        yield text
    elif isinstance(value, list):
        yield from (text for each in value for text in _texts(each, pattern))
    elif isinstance(value, dict):
        for key, each in value.items():
            is_text = _kind(folded_key(key)) in ("reply", "prompt")
            yield from _texts(each, pattern or (None if is_text else _PROSE))


def _said(item: Item, only_replies: bool) -> Iterator[str]:
    """Where a question is left open, a field that is named like a reply is no copy of an earlier one."""
    if only_replies and item.tail and not item.rival:
        return
    yield from () if only_replies else (item.person.task, item.person.tools)
    for turn in (*item.context, item.reply, item.rival or item.reply, *item.tail):
        yield from (turn.text, turn.reasoning) if turn.role == "assistant" or not only_replies else ()
