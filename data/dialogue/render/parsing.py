"""What a model has generated -> its words, its reasoning and its calls.

The template writes a marked reply of each shape. With the marks as gaps, that text is a pattern for such replies.
"""

import re
from itertools import product
from typing import NamedTuple

from shardtune.data.dialogue.items import Turn
from shardtune.data.dialogue.render.dialect import ANSWER, ARGUMENT, CALL, TEMPLATE_FAULTS, THOUGHTFUL
from shardtune.data.dialogue.render.encoding import CUT
from shardtune.data.dialogue.render.replies import ReplyWriter
from shardtune.data.dialogue.render.search import common_chars
from shardtune.data.dialogue.render.tags import with_thought_apart

_NAME = CALL.calls[0].name
_LAST_TAG = re.compile(r"<[^<>]+>(?=[^<>]*\Z)")


class Reply(NamedTuple):
    words: str
    reasoning: str = ""
    calls: str = ""
    """As the model wrote them."""


class ReplyParser:
    def __init__(self, writer: ReplyWriter, has_tools: bool) -> None:
        self.closing = writer.closing.removesuffix(writer.stop).strip()
        texts = []
        for calls, reasoning, words in product((CALL.calls, ()), (THOUGHTFUL.reasoning, ""), (ANSWER.text, "")):
            reply = Turn("assistant", words, reasoning=reasoning, calls=calls)
            if (has_tools if calls else words) and (text := _written(writer, reply)):
                texts.append(text.strip().removesuffix(self.closing))
        before_calls = [text.partition(_NAME)[0][::-1] for text in texts if _NAME in text]
        start = min((common_chars(before_calls[0], other) for other in before_calls), default=0)
        call_start = before_calls[0][:start][::-1].lstrip() if before_calls else ""

        thoughts = (text.partition(THOUGHTFUL.reasoning) for text in texts if THOUGHTFUL.reasoning in text)
        unfinished = [opening + thought for opening, thought, _ in thoughts][:1]
        self.patterns = [_pattern(text, call_start) for text in (*texts[:-1], *unfinished, *texts[-1:])]

    def parse(self, text: str) -> Reply:
        """`text` is without its stop token."""
        text = text.strip().removesuffix(self.closing)
        found = next(filter(None, (pattern.fullmatch(text) for pattern in self.patterns)), None)
        pieces = {"words": "", **found.groupdict()} if found else {"words": text}
        said = with_thought_apart(Turn("assistant", pieces["words"], reasoning=pieces.get("reasoning", "")))
        return Reply(said.text.strip(), said.reasoning.strip(), pieces.get("calls", "").strip())


def _written(writer: ReplyWriter, reply: Turn) -> str:
    """Nothing, where the template has no place for all of the reply."""
    try:
        text, cuts = writer.target(reply, writer.tools)
    except TEMPLATE_FAULTS:
        return ""
    stop = writer.call_stop if reply.calls and writer.dialect.call_shape else writer.stop
    return "" if cuts else text.replace(CUT, "").removesuffix(stop)


def _pattern(text: str, call_start: str) -> re.Pattern[str]:
    before, name, call = text.partition(_NAME)
    pattern = _with_gaps(before.removesuffix(call_start) if name else before)
    if name:
        call_end, words, after = call.rpartition(ARGUMENT)[2].partition(ANSWER.text)
        last_tag = "".join(_LAST_TAG.findall(call_end))
        pattern += f"(?P<calls>{_with_gaps(call_start)}.+{re.escape(last_tag)})" + _with_gaps(words + after)
    return re.compile(rf"\s*{pattern}\s*", re.DOTALL)


def _with_gaps(text: str) -> str:
    """A model may space the marks otherwise than its template."""
    pattern = r"\s*".join(map(re.escape, re.split(r"\s+", text)))
    return pattern.replace(THOUGHTFUL.reasoning, "(?P<reasoning>.*?)").replace(ANSWER.text, "(?P<words>.*?)")
