"""Records with a prompt, and one reply or rival ones in fields of their own."""

import re
from functools import lru_cache
from os.path import commonprefix

from shardtune.data.dialogue.formats.calls import holds_calls
from shardtune.data.dialogue.formats.fields import NO_FIELD, BadFieldError, Fields, shown
from shardtune.data.dialogue.formats.logs import holds_messages, is_chat, read_log, read_transcript
from shardtune.data.dialogue.formats.messages import item_of_turns, read_conversation, read_turn, read_turns
from shardtune.data.dialogue.formats.pictures import has_own_picture
from shardtune.data.dialogue.formats.reply_trees import rank_of
from shardtune.data.dialogue.formats.speakers import Speaker, stated_role
from shardtune.data.dialogue.formats.spellings import ANSWER, CHOSEN, MESSAGES, QUESTION, REJECTED
from shardtune.data.dialogue.formats.unread import carries_text
from shardtune.data.dialogue.items import Dropped, Item, Role

Side = tuple[Fields, list[Fields]]
"""The object that has a side's system text and tools, and its messages."""
MARKS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def read_completion(record: Fields, is_instruction: bool) -> Item:
    reply = _reply_messages(record, record.require(*ANSWER))
    name = "prompt" if record.filled("prompt") or "input" not in record else "input"
    turns = read_turns(_prompt_messages(record, "instruction" if is_instruction else name) + reply)
    return item_of_turns(record, turns) if is_instruction else _after_prompt(item_of_turns(record, turns), reply)


def read_messages(record: Fields, name: str, target_speaker: str) -> Item:
    """A conversation that ends with a question may have its reply beside it."""
    messages, answer = read_log(record, name), record.find(*ANSWER)
    is_given = answer and (record.filled(answer) or answer in record.renamed)
    if not (answer and is_given and messages and stated_role(messages[-1]) not in (None, "assistant")):
        return read_conversation(record, messages, target_speaker)
    reply = _reply_messages(record, answer)
    return _after_prompt(read_conversation(record, messages + reply, target_speaker), reply)


def _prompt_messages(record: Fields, name: str) -> list[Fields]:
    if name != "instruction" and holds_messages(record, name):
        return read_log(record, name)
    text = record.text(name)
    if name == "instruction":
        text = "\n\n".join(filter(str.strip, [text, record.text(record.filled("input", "context"))]))
    return [*_history_messages(record), _said("user", text)]


def _reply_messages(record: Fields, name: str) -> list[Fields]:
    if holds_messages(record, name):
        return read_log(record, name)
    if holds_calls(record, name):
        return [Fields({"role": "assistant", "tool_calls": record.take(name)}, record.path_of(name), record.renames)]
    reasoning = record.text("reasoning") if "reasoning" in record.renamed and name in ANSWER else ""
    return [Fields({"role": "assistant", "content": record.text(name), "reasoning": reasoning})]


def _history_messages(record: Fields) -> list[Fields]:
    if holds_messages(record, "history"):
        return read_log(record, "history")
    pairs = record.members("history") if record.holds_nested("history", r"\s*\[") else []
    if odd := [pair for pair in pairs if not isinstance(pair, list | tuple) or len(pair) != 2]:
        raise record.fault("history", f"must hold pairs of a question and its answer, but holds {shown(odd[0])}")
    return pairs and read_log(Fields({"history": [{"question": one, "answer": two} for one, two in pairs]}), "history")


def _said(role: Role, text: str) -> Fields:
    return Fields({"role": role, "content": text})


def _after_prompt(item: Item, reply: list[Fields]) -> Item:
    return item._replace(prompt_turns=max(len(item.turns) - len(read_turns(reply)), 0))


def is_preference(record: Fields) -> bool:
    """Not where --columns takes one side for the answer or the conversation, nor where a side is only a mark."""
    chosen, rejected = record.find(*CHOSEN), record.find(*REJECTED)
    if not (side := record.filled(chosen or "", rejected or "")):
        return record.holds_nested("completions") and bool(record.filled("completions") and record.find("context"))
    if any(record.renames.get(name) in (side, rejected or side) for name in (*MESSAGES, *ANSWER)):
        return False
    if side == chosen and record.renamed.keys() & {*ANSWER, "continuation"}:
        return False
    is_mark = side in ("chosen", "rejected") and str(record.values[side]).strip().lower() in MARKS
    return not is_mark or bool(chosen and rejected and not _has_answer(record))


def read_preference(record: Fields, target_speaker: str, as_pairs: bool) -> list[Item | Dropped]:
    """The best side of each record, or else its pairs."""
    request = record.child("input") if _is_request(record, "input") else record  # OpenAI's

    def item(prompt: list[Fields], side: Side) -> Item:
        holder, messages = side
        whole = read_conversation(holder, joined := _joined(prompt, messages), target_speaker)
        if len(joined) < len(prompt) + len(messages) and _shows(prompt) and not _shows(joined):
            raise BadFieldError("its prompt has a picture, which its sides leave out where they repeat the question.")
        return whole if as_pairs or not all(map(stated_role, messages)) else _after_prompt(whole, messages)

    def pair(prompt: list[Fields], better: Side, worse: Side) -> "Item | Dropped":
        prompt = _without_side(prompt, better[1], worse[1])
        return _pair(item(prompt, better), item(prompt, worse))

    chosen, rejected = record.find(*CHOSEN), record.find(*REJECTED) or REJECTED[0]
    if not record.filled(chosen or "", rejected):  # NeMo RL's
        prompt, sides = _prompt_messages(record, "context"), []
        ranks = {each: rank_of(each, required=True) for each in record.objects("completions")}
        for each, rank in ranks.items():
            each.take(name := each.require("completion"))
            if as_pairs or rank == min(ranks.values()):
                sides.append((rank, _side(request, each, name, prompt)))
        pairs = [pair(prompt, one, other) for rank, one in sides for worse, other in sides if rank < worse]
        return (pairs or ["no_pair"]) if as_pairs else [item(prompt, side) for _, side in sides]

    prompt = (asked := _prompt(request)) or []
    is_swift = chosen is None or (not record.filled(chosen) and _has_answer(record))
    if is_swift and prompt and _is_reply(prompt[-1]):  # the rejected side stands for all after the last question
        cut = max((at + 1 for at, message in enumerate(prompt) if stated_role(message) == "user"), default=0)
        prompt, better = prompt[:cut], (request, prompt[cut:])
    else:
        chosen = (record.find(*ANSWER) if is_swift else None) or record.require(*CHOSEN)
        better = _side(request, record, chosen, prompt)
    record.take(rejected)
    if not as_pairs or record.values.get("rejected_tools") == record.values.get("tools"):
        record.take("rejected_tools")
    if as_pairs and not (record.filled(rejected) and (is_swift or record.filled(chosen or ""))):
        return ["no_pair"]
    worse = _side(request, record, rejected, prompt) if as_pairs else better
    if asked is None and len(better[1]) < 2:
        prompt, better, worse = _parted(record, chosen or "", rejected)
    return [pair(prompt, better, worse) if as_pairs else item(prompt, better)]


def _pair(chosen: Item, rejected: Item) -> Item | Dropped:
    """The sides are the first replies in which the two conversations differ. What follows those is left out."""
    better, worse = chosen.turns, rejected.turns
    both = list(zip(better, worse, strict=False))
    replies = [at for at, (turn, _) in enumerate(both) if turn.role == "assistant"]
    differing = [at for at, (one, other) in enumerate(both) if one.essence != other.essence]
    at = next(iter(differing or replies[-1:]), None)
    if at is not None and (chosen.person != rejected.person or at not in replies or worse[at].role != "assistant"):
        return "sides_differ_in_prompt"
    if at is None or worse[at].is_blank:
        return "no_pair"
    tail = (*better[at + 1 :], *worse[at + 1 :])
    return chosen._replace(context=better[:at], reply=better[at], rival=worse[at]._replace(weight=1.0), tail=tail)


def _is_request(record: Fields, name: str) -> bool:
    """Whether the field is an object with messages, and perhaps their system text and tools."""
    value = record.parsed(name)
    return isinstance(value, dict) and bool(Fields(value).filled(*MESSAGES)) and holds_messages(record, name)


def _has_answer(record: Fields) -> bool:
    """Whether the record has a reply besides its sides."""
    name = record.filled(*MESSAGES)
    last = read_log(Fields(record.values, "", record.renames), name)[-1:] if name else []
    return bool(record.filled(*ANSWER)) or any(stated_role(message) != "user" for message in last)


def _prompt(record: Fields) -> list[Fields] | None:
    if name := record.filled(*MESSAGES):
        return read_log(record, name)
    if record.filled("instruction") and "prompt" not in record.renamed:
        return _prompt_messages(record, "instruction")
    if (name := record.find(*QUESTION, "instruction")) is None:
        return None
    turns = read_transcript(text) if isinstance(text := record.take(name), str) and is_chat(text) else []
    if turns and not turns[-1]["text"]:  # it ends with the label of the one who is to answer
        return [Fields(turn, name) for turn in turns[:-1]]
    return _prompt_messages(record, name)


def _side(request: Fields, record: Fields, name: str, prompt: list[Fields]) -> Side:
    """A text that looks like a chat is one only if it repeats the prompt, or there is none."""
    if _is_request(record, name):
        holder = record.child(name)
        for shared in ("system", "tools"):
            holder.values[shared] = holder.values[shared] if holder.filled(shared) else request.take(shared)
        return holder, read_log(holder, holder.require(*MESSAGES))
    if isinstance(text := record.values[name], str) and not holds_messages(record, name) and is_chat(text):
        turns, asked = read_log(record, name), {turn for turn in map(_whole, prompt) if turn[1]}
        if not asked or asked & set(map(_whole, turns[:2])):
            return request, turns
    return request, _reply_messages(record, name)


def _joined(prompt: list[Fields], side: list[Fields]) -> list[Fields]:
    """Either may hold the other already: a side may repeat the prompt, and the prompt may end with the side."""
    if not prompt or not side or (len(side) == 1 and not _is_reply(prompt[-1])):
        return prompt + side
    asked, answered = list(map(_whole, prompt)), list(map(_whole, side))
    if (at := next((at for at in range(len(asked)) if asked[at:] == answered[: len(asked) - at]), None)) is not None:
        return prompt[:at] + side
    has_opening = stated_role(side[0]) in ("system", "user")
    if has_opening and answered[0] in asked:
        return prompt[: asked.index(answered[0])] + side
    is_copy = has_opening or not asked[-1][1] or asked[-1] in answered  # of the side's own question, or reworded
    if is_copy and not any(map(_is_reply, prompt)):
        return [message for message in prompt if stated_role(message) == "system" != stated_role(side[0])] + side
    return prompt + side


def _without_side(prompt: list[Fields], *sides: list[Fields]) -> list[Fields]:
    """Messages beside the sides may end with one of them."""
    for side in sides if prompt and _is_reply(prompt[-1]) else ():
        if side and list(map(_whole, prompt[-len(side) :])) == list(map(_whole, side)):
            return prompt[: -len(side) if _is_reply(side[0]) else -1]
    return prompt


def _parted(record: Fields, *names: str) -> tuple[list[Fields], Side, Side]:
    """Two texts that begin with their prompt are cut before the first word in which they differ."""
    texts = ["" if record.holds_nested(name, r"\s*[\[{]") else record.text(name) for name in names]
    shared = commonprefix(texts)  # noqa: RUF071
    prompt = re.sub(r"\s+\S*\Z", "", shared) if re.search(r"\s", shared) else "" if shared.isascii() else shared
    record.take("system")
    if not prompt or (
        record.renames.get("prompt") != NO_FIELD and any(carries_text(*each) for each in record.unread())
    ):
        raise record.missing("prompt")
    better, worse = ((record, [_said("assistant", text[len(prompt) :].lstrip())]) for text in texts)
    return [_said("user", prompt)], better, worse


def _shows(messages: list[Fields]) -> bool:
    return any(has_own_picture(words) for _, words, _ in map(_whole, messages))


def _is_reply(message: Fields) -> bool:
    return stated_role(message) == "assistant"


@lru_cache(maxsize=64)
def _whole(message: Fields) -> tuple[str, ...]:
    speaker = Speaker(message.label(message.find("role", "from")), stated_role(message) or "user")
    return read_turn(message, speaker).essence
