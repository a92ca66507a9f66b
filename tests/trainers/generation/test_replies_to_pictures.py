"""Replies to prompts with pictures are those of plain transformers, with the model's own processor."""

import json
import shutil
import sys
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pyarrow.parquet
import pytest
import torch
from peft import PeftModel
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor, AutoTokenizer, GenerationConfig

from shardtune.configs.commands import ChatSettings
from shardtune.data.dialogue.render.template import ChatTemplate
from shardtune.launch import api
from shardtune.trainers.generation.journal import Journal
from shardtune.trainers.lm.chat import Conversation
from shardtune.trainers.lm.vision import Vision
from shardtune.trainers.replies.decoding import Decoder
from tests.support import pictures, tiny
from tests.support.jobs import train
from tests.support.reference import small_buckets

FAMILIES = ["qwen3_5", "gemma4", "mistral3", "idefics3"]
RECORDING = """
import json

def noted(prompts, completion_ids, **kwargs):
    with open("calls.jsonl", "a") as file:
        print(json.dumps([completion_ids, prompts]), file=file)
    return [0] * len(prompts)
"""
MOST = 8


@pytest.fixture
def flags():
    data, noting = tiny.write_jsonl("test.jsonl", pictures.chats()), f"{tiny.write_text('mine.py', RECORDING)}:noted"
    return {"data": data, "reward_funcs": noting, "max_new_tokens": MOST, "max_length": 400, "cache_dir": "cache"}


def calls():
    lines = Path("calls.jsonl").read_text().splitlines()
    Path("calls.jsonl").unlink()
    return list(map(json.loads, lines))


def generate(model, **flags):
    api.generate(**{"model": model, "output": "out.jsonl", "temperature": 0, "use_wandb": False} | flags)


def with_stops_and_a_penalty(folder):
    """So that rows leave at different tokens, and the prompt's ids count."""
    folder = shutil.copytree(folder, Path(folder.name).absolute())
    stops = [*range(7, 340, 16), *ChatTemplate(AutoTokenizer.from_pretrained(folder)).stop_ids]
    config = {"eos_token_id": stops, "repetition_penalty": 1.3, "stop_strings": ["@@"]}
    GenerationConfig(**config).save_pretrained(folder)
    return folder


def plain_replies(folder, records, most=MOST, adapter=None):
    processor, lm = AutoProcessor.from_pretrained(folder), AutoModelForImageTextToText.from_pretrained(folder)
    lm, replies = PeftModel.from_pretrained(lm, adapter) if adapter else lm, []
    for record in records:
        text = processor.apply_chat_template(record["messages"][:-1], add_generation_prompt=True)
        images = [[Image.open(path) for path in record["images"]]] if record["images"] else None
        inputs = processor(text=[text], images=images, add_special_tokens=False, return_tensors="pt")
        made = lm.generate(**inputs, max_new_tokens=most, do_sample=False, tokenizer=processor.tokenizer)
        replies.append(made[0, inputs["input_ids"].shape[1] :].tolist())
    return replies


@contextmanager
def noting_logits():
    """A random model's likeliest token seldom depends on positions."""
    rows = []

    def note(module, inputs, output):
        rows.extend(output.logits[:, -1] if hasattr(output, "logits") else ())

    with torch.nn.modules.module.register_module_forward_hook(note):
        yield rows


@pytest.mark.parametrize("family", pictures.FAMILIES)
def test_a_mixed_batch_gets_the_replies_of_plain_transformers(family, picture_models, flags, monkeypatch):
    folder, seen, embedded = with_stops_and_a_penalty(picture_models(family)), [], Vision.embedded
    monkeypatch.setattr(Vision, "embedded", lambda *arguments: seen.append(1) or embedded(*arguments))
    with noting_logits() as found:
        generate(folder, **flags, batch_size=5)
    [(replies, prompts)], records = calls(), pictures.chats()
    with noting_logits() as expected:
        assert replies == plain_replies(folder, records)
    assert torch.cdist(torch.stack(expected), torch.stack(found), p=torch.inf).amin(1).max() < 1e-4
    assert len(expected) > 3 * len(records) and len(seen) == len(
        {path for record in records for path in record["images"]}
    )
    assert [json.dumps(each).count("<image>") for each in prompts] == [len(each["images"]) for each in records]


def run_each(jobs):
    for command, flags in jobs:
        command(**flags)
    sys.exit()


@pytest.mark.multiprocess
def test_two_ranks_answer_so_too_and_also_while_they_train_under_zero3(picture_models, flags):
    """Ranks have unequal counts of pictures, and in some rounds one has no picture or no prompt."""
    folders = {family: with_stops_and_a_penalty(picture_models(family)) for family in FAMILIES}
    records, most = pictures.chats()[1:4], 4
    flags |= {"data": tiny.write_jsonl("test.jsonl", records), "max_new_tokens": most}
    training = flags | {"data": tiny.write_jsonl("a.jsonl", pictures.chats(2, seed=1)), "val_data": flags["data"]}
    training |= {"deepspeed": str(small_buckets(3)), "max_steps": 1, "warmup_steps": 0, "learning_rate": 1e-2}
    training |= {"extractor": "continuation", "eval_generations": 2, "eval_generation_tokens": 1}
    training |= {"report": False, "use_wandb": False, "save_checkpoints": False}
    adapted = {"use_lora": True, "train_vision_tower": True, "eval_generation_batch_size": 1}
    jobs = [(generate, flags | {"model": folder, "batch_size": 2}) for folder in folders.values()]
    jobs += [
        (api.train, training | {"model": folders["qwen3_5"], "output_dir": "whole"}),
        (api.train, training | {"model": folders["gemma4"], "output_dir": "adapted"} | adapted),
        (generate, flags | {"model": "adapted"}),
        (api.evaluate, flags | {"model": "whole", "extractor": "continuation", "deepspeed": training["deepspeed"]}),
    ]
    train(2, partial(run_each, jobs))
    *loaded, qwen_before, qwen, gemma_before, gemma, of_adapter, of_eval = (replies for replies, _ in calls())
    for folder, replies in zip(folders.values(), loaded, strict=True):
        assert replies == plain_replies(folder, records, most)
    assert [qwen_before, gemma_before] == loaded[:2] and qwen_before != qwen == of_eval
    assert gemma_before != gemma == of_adapter
    assert qwen == plain_replies("whole/model", records, most)
    assert gemma == plain_replies(folders["gemma4"], records, most, adapter="adapted/model")


def test_a_prompt_is_read_once_for_its_replies_which_follow_from_the_picture_and_not_its_number(picture_models, flags):
    drawn = flags | {"model": picture_models("mistral3"), "temperature": 1, "num_samples": 3}
    rows, inputs = [], Vision.inputs
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Vision, "inputs", lambda self, ids, **rest: rows.append(len(ids)) or inputs(self, ids, **rest))
        generate(**drawn)
    generate(**drawn | {"data": tiny.write_jsonl("some.jsonl", pictures.chats()[3:5])})
    (of_all, _), (of_some, _) = calls()
    assert rows == [8] and of_some == of_all[9:15] and len(set(map(tuple, of_some))) == 6


def test_a_killed_job_goes_on_unless_a_picture_or_its_size_has_changed(picture_models, flags, monkeypatch):
    made, replies = [], Decoder.replies
    monkeypatch.setattr(Decoder, "replies", lambda *arguments: made.append(1) or replies(*arguments))
    monkeypatch.setattr(Journal, "clear", lambda journal: None)
    flags |= {"model": picture_models("idefics3"), "max_new_tokens": 1}

    def is_answered_anew(**changes):
        made.clear()
        generate(**flags, **changes)
        return bool(made)

    assert is_answered_anew() and not is_answered_anew()
    pictures.draw(pictures.chats()[3]["images"][0], seed=1, size=(24, 16))
    assert is_answered_anew() and not is_answered_anew()
    assert is_answered_anew(processor_kwargs={"do_normalize": False})


def test_embedded_pictures_are_written_back_as_they_were(picture_models, flags):
    def held(path):
        return {"bytes": Path(path).read_bytes(), "path": None}

    table = pyarrow.Table.from_pylist([each | {"images": [*map(held, each["images"])]} for each in pictures.chats()])
    pyarrow.parquet.write_table(table, "test.parquet")
    generate(picture_models("idefics3"), **flags)
    generate(picture_models("idefics3"), **flags | {"data": "test.parquet", "output": "out.parquet"})
    written = pyarrow.parquet.read_table("out.parquet")
    assert written.drop_columns("continuations") == pyarrow.parquet.read_table("test.parquet")
    records = list(map(json.loads, Path("out.jsonl").read_text().splitlines()))
    assert written["continuations"].to_pylist() == [each.pop("continuations") for each in records]
    assert records == pictures.chats()


def test_what_cannot_be_answered_is_refused_before_weights_load(picture_models, models, flags, monkeypatch):
    monkeypatch.delattr("shardtune.trainers.lm.trained.TrainedModel.load")
    [path] = pictures.chats()[3]["images"]

    def refused(cause, **changes):
        with pytest.raises(api.UserError, match=cause):
            generate(**flags | {"model": picture_models("idefics3")} | changes)

    refused("the model takes none", model=models())
    refused("cannot hold the data's pictures", prompts_only=True)
    refused("is one of the inputs", output=path, overwrite=True)
    refused("record 1 .* no prompt for it fits", max_length=24)
    Path(path).write_bytes(Path(path).read_bytes()[:-40])
    refused(f"record 4 .*{path} is damaged")


@pytest.mark.parametrize("family", ["qwen3_5", "idefics3"])
def test_chat_takes_text(family, picture_models):
    folder, said = picture_models(family), [pictures.said("user", "Is it wet?"), None]
    conversation = Conversation(ChatSettings(model=str(folder), temperature=0, max_new_tokens=MOST), str(folder))
    [expected] = plain_replies(folder, [{"messages": said, "images": []}])
    assert conversation.reply_to("Is it wet?") == conversation.tokenizer.decode(expected, True).strip()
