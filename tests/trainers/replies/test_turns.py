"""What several turns need: the user's tools, the ids of their results, and prompts that go on from one trunk."""

import asyncio
import json
import sys
import time
from unittest import mock

import numpy as np
import pytest
import torch

from shardtune.configs.commands import SamplingSettings
from shardtune.configs.drawing import DrawSettings
from shardtune.configs.train import TrainSettings
from shardtune.data.dialogue.items import Person, ToolCall, Turn
from shardtune.data.dialogue.render.bound_template import TOOLS
from shardtune.data.dialogue.render.prompting import Prompting
from shardtune.data.dialogue.render.prompts import Prompt
from shardtune.data.dialogue.render.rendering import Renderer
from shardtune.trainers.distributed.ranks import Ranks
from shardtune.trainers.replies import key_values
from shardtune.trainers.replies.decoding import Decoder, Request
from shardtune.trainers.replies.tools import Tools
from tests.support.dialogues import stock
from tests.support.families import build
from tests.support.templates_stock import NAMES


def divide(by):
    return 6 / by


def spin():
    while True:
        try:
            time.sleep(9)
        except Exception:
            continue


async def nap(seconds):
    await asyncio.sleep(seconds)
    return "awake"


def leave():
    sys.exit(3)


def test_whatever_a_call_does_is_a_result():
    tools = Tools(DrawSettings(tools=[divide, spin, nap, leave]).tools, timeout=0.3)
    late = {"error": "The call took longer than 0.3 s."}
    expected = [
        ("divide", {"by": 4}, 1.5),
        ("divide", {"by": 0}, {"error": "division by zero"}),
        ("divide", {"on": "exit()"}, {"error": "divide() got an unexpected keyword argument 'on'"}),
        ("eval", {"source": "1"}, {"error": "Tool eval not found."}),
        ("spin", {}, late),
        ("nap", {"seconds": 9}, late),
        ("nap", {"seconds": 0}, "awake"),
        ("leave", {}, {"error": "3"}),
    ]
    ranks = Ranks.from_environment()
    with ranks.connected():
        results = tools.results([ToolCall("", name, json.dumps(given)) for name, given, _ in expected], ranks)
    assert results == [(str(result), isinstance(result, dict)) for *_, result in expected]


@pytest.mark.parametrize("name", [name for name in NAMES if not name.endswith("_training")])
def test_a_result_follows_a_call_as_the_template_writes_it(name):
    template = stock(name)
    renderer, asked = Renderer(template, Prompting.of(TrainSettings(), [])), [Turn("user", "Rain?")]
    call = Turn("assistant", "", calls=(ToolCall("call_0", "rain", '{"town": "Oslo"}'),))
    result, prompt = Turn("tool", "None at all.", "rain", call_id="call_0"), Prompt(Person(tools=TOOLS), asked)
    whole = template.encoder.encode(renderer.prompter.text(prompt._replace(turns=[*asked, call, result]))).tolist()
    ids = renderer.after_call(prompt, [result]).tolist()
    assert "None at all." in template.tokenizer.decode(ids)
    assert whole[-len(ids) :] == ids
    if name.startswith(("olmo3", "llava_next")):  # a reply that others follow ends in no stop token
        assert template.tokenizer.decode(whole[: -len(ids)]).endswith(("</function_calls>", "</tool_call>", "</s>"))
    else:
        assert whole[-len(ids) - 1] in template.stop_ids
    quoting = result._replace(text=f"None {template.tokenizer.decode(list(template.stop_ids))} at all.")
    stops = [
        [each for each in made if each in template.stop_ids] for made in (renderer.after_call(prompt, [quoting]), ids)
    ]
    assert stops[0] == stops[1], "a result's text cannot end a turn"


@pytest.mark.parametrize(("family", "shares"), [("llama", True), ("gpt2", True), ("gemma3", False), ("lfm2", False)])
def test_a_trunk_is_computed_once_and_changes_no_reply(family, shares):
    lm, rng = build(family, {"vocab_size": 50, "eos_token_id": 1}, {}).eval(), np.random.default_rng(0)
    trunks = [rng.integers(2, 50, size, np.int32) for size in (30, 3, 24)]
    requests = [
        Request(np.append(trunk, rng.integers(2, 50, 2 + 2 * n, np.int32)), (len(trunk), n), 6, len(trunk))
        for trunk in trunks
        for n in range(4)
    ]
    decoder, computed = Decoder(lm, SamplingSettings(), [1], for_training=True), []
    lm.get_input_embeddings().register_forward_hook(lambda _, ids, __: computed.append(ids[0].numel()))
    apart = decoder.replies([request._replace(trunk=0) for request in requests])
    without, shared = sum(computed), decoder.replies(requests)
    assert shared == apart and (sum(computed) - without < 0.6 * without) == shares
    torch.testing.assert_close([each.entropy for each in shared], [each.entropy for each in apart], atol=1e-4, rtol=0)


@pytest.mark.parametrize("lengths", [(30,), (30, 3, 24)], ids=["unmasked", "padded"])
@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3", "lfm2", "deepseek_v3"])
def test_reading_a_prompt_once_for_its_replies_changes_none(family, lengths, monkeypatch):
    lm, rng = build(family, {"vocab_size": 50, "eos_token_id": 1}, {}).eval(), np.random.default_rng(0)
    prompts = [rng.integers(2, 50, length, np.int32) for length in lengths]
    requests = [Request(prompt, (len(prompt), n), 3 + 2 * n) for prompt in prompts for n in range(4)]
    decoder, read = Decoder(lm, SamplingSettings(), [1], for_training=True), mock.Mock(wraps=key_values.pairwise)
    apart = decoder.replies(requests)
    monkeypatch.setattr(key_values, "_LEAST_TOKENS_SAVED", 0)
    monkeypatch.setattr(key_values, "pairwise", read)
    shared = decoder.replies(requests)
    assert shared == apart and read.called == (family != "deepseek_v3")  # it makes its keys from what is cached
    torch.testing.assert_close([each.entropy for each in shared], [each.entropy for each in apart], atol=2e-5, rtol=0)


def test_replies_to_train_on_are_drawn_without_the_models_penalties():
    lm = build("llama", {"vocab_size": 50, "eos_token_id": 1}, {}).eval()
    requests = [Request(np.arange(2, 40, dtype=np.int32), (number,), 12) for number in range(4)]
    plain = Decoder(lm, SamplingSettings(), [1]).replies(requests)
    lm.generation_config.repetition_penalty = 50.0
    assert Decoder(lm, SamplingSettings(), [1]).replies(requests) != plain
    assert Decoder(lm, SamplingSettings(), [1], for_training=True).replies(requests) == plain
