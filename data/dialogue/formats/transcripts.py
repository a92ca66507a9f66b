"""A conversation as one text: `Human: ...`, `User 1: ...`, `### Assistant: ...`, or cut by `__eou__`."""

import re
from collections.abc import Sequence
from itertools import pairwise

from shardtune.data.dialogue.formats.speakers import role_of, spelling_of

END_OF_UTTERANCE, _END_OF_TURN = "__eou__", "__eot__"

_NAME = r"(?P<name>#?[^\W\d][\w#.'-]{0,30}(?: [\w#.'-]{1,30}){0,2})"
_LABEL = re.compile(rf"^[ \t]*(?:\*\*|<)?{_NAME}(?:\*\*|>)? ?(?:(?<!\d):(?!//)|:(?![\d/])|\uff1a)(?:\*\*)?", re.M)
_HEADING = re.compile(rf"###[ \t]*{_NAME}:")
_NUMBERED = re.compile(r"#?(user|person|speaker|agent|participant|human)[ _-]?(\d+|[a-d])#?", re.I)
_INLINE_LABEL = re.compile(r"(?<!\S)(?P<name>(?:User|Person|Speaker) ?\d|Human|User|Assistant|USER|ASSISTANT):(?!\S)")
_ASIDE = re.compile(r"note|p\.?s\.?|tip|warning|edit|example|step \d+", re.I)
_TOOL_LABELS = ("tool", "function_response", "tool_response")

Label = re.Match[str]


def read_transcript(text: str) -> list[dict[str, str]]:
    """Its messages, or none if nothing marks its turns. Text before the first speaker is system text."""
    if END_OF_UTTERANCE in text:
        turns = text.split(_END_OF_TURN if _END_OF_TURN in text else END_OF_UTTERANCE)
        lines = ("\n".join(filter(None, map(str.strip, turn.split(END_OF_UTTERANCE)))) for turn in turns)
        return [{"text": line} for line in lines if line]
    labels = _chat_labels(text) or _name_labels(text)
    if not labels:
        return []
    opening = text[: labels[0].start()].strip()
    stops = [*(label.start() for label in labels[1:]), len(text)]
    return [{"speaker": "system", "text": opening}] * any(map(str.isalpha, opening)) + [
        {"speaker": label["name"], "text": text[label.end() : stop].strip()}
        for label, stop in zip(labels, stops, strict=True)
    ]


def read_lines(lines: Sequence[str]) -> list[dict[str, str]]:
    """A turn for each text. Their labels are speakers only if all have one, and they are like a conversation's."""
    labels = [label for line in lines if (label := _LABEL.match(line))]
    names = [label["name"] for label in labels]
    are_speakers = len(set(names)) < len(names) or all(len(name) == 1 or _is_chatter(name) for name in names)
    if len(labels) < len(lines) or not are_speakers:
        return [{"text": line.strip()} for line in lines]
    return [{"speaker": label["name"], "text": label.string[label.end() :].strip()} for label in labels]


def is_chat(text: str) -> bool:
    """Whether it can only be a conversation: its turns are marked, or it opens with roles or numbered speakers."""
    return END_OF_UTTERANCE in text or _opens(text, _chat_labels(text))


def is_transcript(text: str) -> bool:
    """As `is_chat`, with speakers of any name."""
    return is_chat(text) or _opens(text, _name_labels(text))


def is_script(text: str) -> bool:
    """Whether nearly each line is a turn, among speakers who come back."""
    names = [spelling_of(label["name"]) for label in _name_labels(text)]
    lines = sum(map(bool, map(str.strip, text.splitlines())))
    return len(names) >= 0.8 * lines and 1 < len(set(names)) < len(names)


def _opens(text: str, labels: Sequence[Label]) -> bool:
    return any(a["name"] != b["name"] for a, b in pairwise(labels)) and not text[: labels[0].start()].strip()


def _is_chatter(name: str) -> bool:
    return bool(role_of(name) or _NUMBERED.fullmatch(name))


def _chat_labels(text: str) -> list[Label]:
    """Where roles or numbered speakers take turns, a line such as `Model: T` is part of what one of them says."""
    if headings := _role_labels([label for label in _HEADING.finditer(text) if role_of(label["name"])]):
        return headings
    labels = list(_LABEL.finditer(text))
    if len(labels) == 1 and _is_chatter(labels[0]["name"]):  # all its turns may stand on one line
        labels = list(_INLINE_LABEL.finditer(text)) or labels
    if text.startswith("\n\nHuman:") and "\n\nAssistant:" in text:
        return [label for label in labels if label[0] in ("Human:", "Assistant:") and _follows_blank_line(label)]
    if labels and _NUMBERED.fullmatch(labels[0]["name"]):
        return [label for label in labels if _NUMBERED.fullmatch(label["name"])]
    return _role_labels(labels)


def _follows_blank_line(label: Label) -> bool:
    return label.string.endswith("\n\n", 0, label.start())


def _role_labels(labels: Sequence[Label]) -> list[Label]:
    """Those of one asker and one answerer, with a system text at the start and the results of tools."""
    if not labels or not role_of(labels[0]["name"]):
        return []
    names = [spelling_of(label["name"]) for label in labels]
    asker = next((name for name in names if role_of(name) == "user"), None)
    answerers = [name for name in names if role_of(name) == "assistant"] or [
        name for name in names[1:] if name == "system"
    ]
    if not asker or not answerers:
        return []
    kept = (asker, "assistant" if "assistant" in names else answerers[0], *_TOOL_LABELS)
    return [labels[0], *(label for label, name in zip(labels[1:], names[1:], strict=True) if name in kept)]


def _name_labels(text: str) -> list[Label]:
    """Names are capitalised as the first one is, which tells `Mary Ann:` from `Try this:`."""
    labels = [label for label in _LABEL.finditer(text) if not _ASIDE.fullmatch(label["name"])]

    def has_lower_word(label: Label) -> bool:
        return any(word[0].islower() for word in label["name"].split()[1:])

    return [label for label in labels if has_lower_word(labels[0]) or not has_lower_word(label)]
