"""Reward functions get what TRL would give them, and each is a score of `generate`."""

import asyncio
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from trl.rewards import get_soft_overlong_punishment, think_format_reward

from shardtune.launch import api
from shardtune.trainers.replies.decoding import Decoder
from tests.support import tiny
from tests.support.templates_stock import ASKED, TOOLS, reply, results

CALLING = reply(towns=["Oslo", "Bern"])
CHAT = {"messages": [{"role": "system", "content": "Be brief."}, ASKED, CALLING, *results(CALLING), reply("Yes.")]}
CHAT |= {"tools": TOOLS}
CALL = '<tool_call>\n{{"name": "rain", "arguments": {{"town": "{}"}}}}\n</tool_call>'


@pytest.fixture
def generate(models, monkeypatch):
    """With a model that says `text` to all."""

    def generate(text, data, **flags):
        ids = tiny.tokenizer().encode(f"{text}<|im_end|>", add_special_tokens=False)
        monkeypatch.setattr(Decoder, "replies", lambda self, requests: [ids] * len(requests))
        usual = {"model": models(), "data": data, "output": "out.jsonl", "cache_dir": "cache", "use_wandb": False}
        return api.generate(**usual | flags)

    return generate


def test_every_reply_of_a_chat_is_answered_and_a_reference_may_be_calls(generate):
    text, unanswered = f"{CALL.format('Bern')}\n{CALL.format('Oslo')}", {"messages": [ASKED, reply("No."), ASKED]}
    ends_in_call = CHAT | {"messages": [ASKED, reply(towns=["Hull"])]}
    result = generate(text, [CHAT, ends_in_call, unanswered], extractor="expanded")
    assert (result["items"], result["references"], result["scores"]["tool_call_accuracy"]) == (5, 4, 0.5)
    records = list(map(json.loads, Path("out.jsonl").read_text().splitlines()))
    assert [[each["reply"] for each in record["continuations_by_turn"]] for record in records] == [[1, 2], [1], [1, 2]]
    assert records[0]["continuations_by_turn"][0]["continuation_tool_calls"] == [text]

    again = generate(CALL.format("Hull"), Path("out.jsonl").rename("answered.jsonl"))
    assert (again["items"], again["references"], again["scores"]["tool_call_accuracy"]) == (3, 2, 1)
    assert json.loads(Path("out.jsonl").read_text().splitlines()[0])["continuations_by_turn"] == []


def test_a_chat_gives_messages_and_its_other_columns(generate):
    given = {}

    def spy(solution, **arguments):
        given.update(arguments, solution=solution)
        arguments["log_metric"]("seen", len(solution))
        return [1.0, None]

    text = f"<think>\nHm.\n</think>\n{CALL.format('Oslo')}\n"
    records = [CHAT | {"solution": "Four millimetres.", "topicId": 7}, {"messages": [ASKED]}]
    scores = generate(text, records, reward_funcs=[spy, think_format_reward], reward_weights=[2, 0.5])["scores"]
    assert [scores[name] for name in ("spy", "think_format_reward", "reward", "seen")] == [1, 1, (2.5 + 0.5) / 2, 2]

    calls = [{"type": "function", "function": call["function"]} for call in CALLING["tool_calls"]]
    answers = [{"role": "tool", "name": "rain", "content": "4 mm"}] * 2
    assert given["prompts"] == [[*CHAT["messages"][:2], CALLING | {"tool_calls": calls}, *answers], [ASKED]]
    assert given["completions"][0] == [
        {"role": "assistant", "content": text, "reasoning_content": "Hm.", "tool_calls": calls[:1]}
    ]
    assert tiny.tokenizer().decode(given["completion_ids"][0]) == f"{text}<|im_end|>"
    assert given["references"] == [[reply("Yes.")], None] and given["trainer_state"].global_step == 0
    assert (given["solution"], given["topicId"], given["tools"]) == (
        ["Four millimetres.", None],
        [7, None],
        [TOOLS, None],
    )


def test_a_prompt_of_plain_text_gives_texts_and_any_kind_of_function_serves(generate):
    def texts(prompts, completions, references, answer):
        assert (prompts, completions, references, answer) == (["a"] * 2, ["is 4"] * 2, ["#### 4"] * 2, ["#### 4"] * 2)
        return np.array([1, 2])

    async def waits(completions, **kwargs):
        await asyncio.wait_for(is_set.wait(), 10)
        return torch.ones(len(completions))

    class Sets:
        async def __call__(self, completions, **kwargs):
            is_set.set()
            return [False, True]

    is_set, length = asyncio.Event(), len(tiny.tokenizer().encode("is 4"))
    functions = [texts, waits, Sets(), "number_match", get_soft_overlong_punishment(length + 1, 4)]
    functions += [lambda **_: [None, None], lambda **_: [3, 3]]
    flags = {"columns": "prompt=question,completion=answer", "num_samples": 2, "reward_funcs": functions}
    scores = generate("is 4", [{"question": "a", "answer": "#### 4"}], **flags)["scores"]
    expected = {"texts": 1.5, "waits": 1, "Sets": 0.5, "number_match": 1, "soft_overlong_punishment_reward": -0.75}
    assert scores.items() >= (expected | {"lambda.2": 3, "reward": 6.25}).items() and "lambda" not in scores


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("def f(**_): return 1 / 0", "raised ZeroDivisionError: division by zero at"),
        ("async def f(**_): raise SystemExit(3)", "SystemExit(3)"),
        ("def f(**_): return [float('nan')]", "returned nan for completions[0]"),
        ("def f(**_): return ['1']", "returned '1' for"),
        ("def f(**_): return [1, 2]", "returned 2 rewards for 1 completions"),
        ("def f(**_): return 1.0", "must return a list"),
    ],
)
def test_a_failed_function_is_named_and_no_reply_is_made_twice(code, cause, models, shardtune, monkeypatch):
    flags = {"model": models(), "data": tiny.write_jsonl("a.jsonl", [CHAT]), "output": "out.jsonl", "max_new_tokens": 1}
    flags |= {"reward_funcs": f"{tiny.write_text('mine.py', code)}:f", "use_wandb": False}
    printed = shardtune("generate", **flags)
    assert printed.status == 2 and cause in printed.err and "continuations" in Path("out.jsonl").read_text()
    tiny.write_text("mine.py", "print('a')\ndef f(**_): print('b'); return [0.25]")
    monkeypatch.delattr(Decoder, "replies")
    assert shardtune("generate", **flags, json=True).json()["scores"]["f"] == 0.25


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"reward_funcs": lambda level, **_: []}, "missing a required argument: 'level'"),
        ({"reward_funcs": "tool_call_accuracy"}, "no reference is a call"),
        ({"reward_funcs": "exactmatch"}, "Did you mean exact_match"),
        ({"reward_funcs": torch.nn.Linear(1, 1)}, "is a model"),
        ({"reward_funcs": max}, "does not name its parameters"),
        ({"reward_funcs": "chrf", "reward_weights": [1, 2]}, "a weight for each"),
    ],
)
def test_a_function_that_cannot_score_is_refused_before_weights_load(flags, cause, generate, monkeypatch):
    monkeypatch.delattr("shardtune.trainers.lm.trained.TrainedModel.load")
    with pytest.raises(api.UserError, match=cause):
        generate("", [CHAT], **flags)
