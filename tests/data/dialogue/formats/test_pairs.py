"""Preference files as they are published, read for DPO."""

import pytest

from shardtune.configs.errors import UserError
from tests.support.dialogues import make, messages


def turns(*texts, role="role", content="content", names=("user", "assistant")):
    return [{role: names[at % 2], content: text} for at, text in enumerate(texts)]


def sharegpt(*texts):
    return turns(*texts, role="from", content="value", names=("human", "gpt"))


def answer(text):
    return turns("", text)[1:]


def pairs(records, **flags):
    made = make(records, objective="dpo", **flags)
    prompts, targets = made.prompts(), made.targets()
    assert prompts[::2] == prompts[1::2]
    return list(zip(prompts[::2], targets[::2], targets[1::2], strict=True)), made.counts


TALK = "\n\nHuman: a\n\nAssistant: b\n\nHuman: c\n\nAssistant:"
PUBLISHED = {
    "trl": {"prompt": turns("a", "b", "c"), "chosen": answer("good"), "rejected": answer("bad")},
    "trl, implicit": {"chosen": turns("a", "b", "c", "good"), "rejected": turns("a", "b", "c", "bad")},
    "ultrafeedback": {
        "prompt": "a",
        "messages": turns("a", "b", "c", "good"),
        "chosen": turns("a", "b", "c", "good"),
        "rejected": turns("a", "b", "c", "bad"),
    },
    "messages that end with the chosen one": {
        "messages": turns("a", "b", "c", "good"),
        "chosen": "good",
        "rejected": "bad",
    },
    "sharegpt": {
        "conversations": sharegpt("a", "b", "c"),
        "chosen": sharegpt("", "good")[1],
        "rejected": sharegpt("", "bad")[1],
    },
    "alpaca": {"history": [["a", "b"]], "instruction": "c", "input": "", "chosen": "good", "rejected": "bad"},
    "a prompt that its sides reword": {
        "prompt": "Say a",
        "chosen": turns("a", "b", "c", "good"),
        "rejected": turns("a", "b", "c", "bad"),
    },
    "sides that differ in spacing and weights": {
        "chosen": turns("a", "b", "c", "good"),
        "rejected": [turn | {"weight": 0} for turn in turns("a", "b ", "c\n", "bad")],
    },
    "hh": {"chosen": f"{TALK} good", "rejected": f"{TALK} bad"},
    "openai": {
        "input": {"messages": turns("a", "b", "c")},
        "preferred_output": answer("good"),
        "non_preferred_output": answer("bad"),
    },
}


@pytest.mark.parametrize("name", PUBLISHED)
def test_each_published_layout_gives_the_same_pair(name):
    assert pairs([PUBLISHED[name]], extractor="expanded")[0] == [("u:a|a:b|u:c|a:", "good", "bad")]


def test_texts_may_have_their_prompt_beside_them_or_in_them():
    records = [{"prompt": "Sky?", "chosen": "blue", "rejected": "red"}, {"chosen": "Sky? blue", "rejected": "Sky? red"}]
    assert pairs(records)[0] == [("u:Sky?|a:", "blue", "red")] * 2


def test_each_reply_of_a_tree_is_preferred_to_those_that_rank_behind_it():
    def reply(text, rank, *replies, **more):
        return {"role": "assistant", "text": text, "rank": rank, "replies": list(replies), **more}

    again = {"role": "prompter", "text": "more", "replies": [reply("x", None), reply("y", None)]}
    replies = [reply("b", 1), reply("a", 0, again), reply("c", 2), reply("d", 3, deleted=True)]
    found, counts = pairs([{"prompt": {"role": "prompter", "text": "q", "replies": replies}}])
    assert sorted(found) == [("u:q|a:", *pair) for pair in ("ab", "ac", "bc")]
    assert counts.dropped == {"no_pair": 2, "deleted": 1}


def test_what_is_no_pair_is_counted_and_sides_are_cut_where_they_part():
    records = [
        {"prompt": "a", "chosen": "same", "rejected": "same"},
        {"chosen": turns("a", "good"), "rejected": turns("other", "bad")},
        messages("user: a", "assistant: b"),
        {"chosen": turns("a", "good", "c", "d"), "rejected": turns("a", "bad", "e", "f")},
    ]
    found, counts = pairs(records)
    assert found == [("u:a|a:", "good", "bad")]
    assert counts.dropped == {"equal_sides": 1, "sides_differ_in_prompt": 1, "no_pair": 1}
    assert counts.truncated == {"after_last_reply": 1}


def test_both_sides_lose_the_same_context():
    record = {"prompt": turns("a", "b", "c"), "chosen": "x", "rejected": "x" * 12}
    found, counts = pairs([record], max_length=22)
    assert (found, counts.truncated) == ([("u:c|a:", "x", "x" * 12)], {"max_length": 1})


@pytest.mark.parametrize(
    "sides", [("Yes", "No"), ('{"value": 3}', '{"value": 4}'), ('{"role": "cook"}', '{"from": 1}')]
)
@pytest.mark.parametrize("prompt", [{"prompt": "a"}, {"messages": turns("a")}])
def test_replies_that_look_like_marks_or_messages_are_replies(prompt, sides):
    assert pairs([prompt | dict(zip(["chosen", "rejected"], sides, strict=True))])[0] == [("u:a|a:", *sides)]


def test_a_missing_side_is_no_pair_and_a_chosen_one_of_weight_0_is_dropped():
    whole = {"prompt": "a", "chosen": "good", "rejected": "bad"}
    halves = [{"prompt": "a", "chosen": "good"}, *(whole | {"rejected": side} for side in (None, [], "", " "))]
    found, counts = pairs([*halves, whole | {"chosen": [answer("good")[0] | {"weight": 0}]}, whole])
    assert (len(found), counts.dropped) == (1, {"no_pair": 5, "weight_0": 1})


def test_pairs_with_one_prompt_are_one_conversation():
    records = [{"prompt": prompt, "chosen": reply, "rejected": "bad"} for reply in "xyz" for prompt in "ab"]
    assert pairs(records)[1].conversations == 2


def test_advice_never_has_the_rejected_side_trained():
    record = {
        "dialog_so_far": turns("Is the tide high?", "It is not.", "Then when?"),
        "chosen": "A good one.",
        "rejected": "A bad one.",
    }
    with pytest.raises(UserError, match=r"--columns messages=dialog_so_far$"):
        pairs([record])
