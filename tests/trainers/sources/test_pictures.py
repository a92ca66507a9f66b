"""From chats with pictures to samples and micro-batches. No weights are loaded."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import AutoProcessor

from shardtune.configs.commands import PlanSettings
from shardtune.configs.devices import find_gpu
from shardtune.data.packing import Forest
from shardtune.data.pictures.marks import id_of
from shardtune.trainers.plan import make_plan
from tests.support import pictures, tiny
from tests.support.pictures import said


def previews(shardtune, model, records, **flags):
    printed = shardtune(
        "preview", model=model, data=tiny.write_jsonl("data.jsonl", records), json=True, limit=0, val_ratio=0, **flags
    )
    return printed.json_lines()


def refusal(shardtune, model, records, **flags):
    printed = shardtune("plan", model=model, data=tiny.write_jsonl("data.jsonl", records), **flags)
    assert printed.status == 2, printed.err
    return printed.err


def own_prompt(processor, messages, images, **options):
    text = processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, enable_thinking=False)
    opened = [[Image.open(name).convert("RGB") for name in images]] if images else None
    return list(map(int, processor(text=[text], images=opened, add_special_tokens=False, **options)["input_ids"][0]))


def prompt_of(sample):
    return sample["input_ids"][: sample["loss_mask"].index(1)]


def asked(*parts, images):
    return {"messages": [said("user", *parts), said("assistant", "yes")], "images": images}


@pytest.mark.parametrize("family", pictures.FAMILIES)
def test_each_prompt_is_the_processors_own(shardtune, picture_models, family):
    model, records = picture_models(family), pictures.chats(8)
    processor, expected = AutoProcessor.from_pretrained(model), []
    for record in records:
        for end in range(1, len(record["messages"]), 2):
            count = json.dumps(record["messages"][:end]).count('"image"')
            expected.append(own_prompt(processor, record["messages"][:end], record["images"][:count]))
    assert sorted(map(prompt_of, previews(shardtune, model, records, max_length=400))) == sorted(expected)


def test_a_preview_names_the_pictures_and_counts_their_tokens(shardtune, picture_models):
    [sample] = previews(shardtune, picture_models("qwen3_5"), [asked(None, "what", images=[pictures.draw("a.png", 3)])])
    assert "<|vision_start|><|image_pad|>(x12)<|vision_end|>what" in sample["prompt"]
    assert [Path(name).name for name in sample["images"]] == ["a.png"]


def test_the_processors_options_are_used(shardtune, picture_models):
    model, record = picture_models("idefics3"), asked(None, "what", images=[pictures.draw("a.png", 3)])
    [whole] = previews(shardtune, model, [record], processor_kwargs='{"do_image_splitting": false}')
    own = own_prompt(AutoProcessor.from_pretrained(model), record["messages"][:1], ["a.png"], do_image_splitting=False)
    assert prompt_of(whole) == own != prompt_of(*previews(shardtune, model, [record]))


def test_a_placeholder_in_a_users_words_stays_text(shardtune, picture_models):
    model, images = picture_models("gemma3"), [pictures.draw("a.png")]
    [sample] = previews(shardtune, model, [asked(None, "<start_of_image> <image_soft_token>", images=images)])
    tokenizer = AutoProcessor.from_pretrained(model).tokenizer
    assert [sample["input_ids"].count(each) for each in (tokenizer.boi_token_id, tokenizer.image_token_id)] == [1, 9]


def test_the_processors_template_is_taken_where_the_tokenizer_has_another(shardtune, picture_models):
    model, record = (
        shutil.copytree(picture_models("qwen3_vl"), Path("model")),
        asked(None, images=[pictures.draw("a.png")]),
    )
    [expected] = previews(shardtune, model, [record])
    (model / "chat_template.json").write_text(
        json.dumps({"chat_template": (model / "chat_template.jinja").read_text()})
    )
    (model / "chat_template.jinja").unlink()
    config = json.loads((model / "tokenizer_config.json").read_text()) | {"chat_template": tiny.stock_template("qwen3")}
    (model / "tokenizer_config.json").write_text(json.dumps(config))
    assert previews(shardtune, model, [record]) == [expected]


def test_no_length_cuts_a_picture_or_trains_a_reply_without_it(shardtune, picture_models):
    model, words = picture_models("qwen3_5"), " ".join(tiny.WORDS[:8])
    turns = [said("user", words), said("assistant", "no"), said("user", words, None, "what"), said("assistant", "yes")]
    turns += [said("user", "and"), said("assistant", "yes yes")]
    records = [{"messages": turns, "images": [pictures.draw("a.png", 3)]}]
    lengths = [len(sample["input_ids"]) for sample in previews(shardtune, model, records)]
    kept = set()
    for most in range(lengths[0], lengths[-1], 7):
        samples = previews(shardtune, model, records, max_length=most)
        assert all(len(each["input_ids"]) <= most for each in samples)
        assert all("(x12)" in each["prompt"] for each in samples if "yes" in each["target"])
        kept.add(len(samples))
    assert kept >= {2, 3}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"processor_kwargs": '{"max_pixel": 1}'}, "has no max_pixel. Did you mean max_pixels"),
        ({"processor_kwargs": '{"patch_size": 0}'}, "With these --processor_kwargs"),
        ({"objective": "grpo", "reward_funcs": "exact_match"}, "GRPO takes text alone"),
        ({"chat_template": "text.jinja"}, "(line 1): the template refuses it: it shows 0 of 1 pictures"),
    ],
)
def test_what_cannot_work_is_refused_before_weights_load(shardtune, picture_models, flags, cause):
    Path("text.jinja").write_text("{% for message in messages %}{{ message.content }}<|im_end|>{% endfor %}")
    assert cause in refusal(
        shardtune, picture_models("qwen3_vl"), [asked(None, images=[pictures.draw("a.png")])], **flags
    )


def test_a_picture_that_the_processor_refuses_is_a_fault_of_its_record(shardtune, picture_models):
    records = [
        asked(None, images=[pictures.draw(name, size=size)]) for name, size in (("a.png", (8, 8)), ("b.png", (900, 2)))
    ]
    said_so = refusal(shardtune, picture_models("qwen3_5"), records)
    assert "line 2" in said_so and "b.png" in said_so and "aspect ratio" in said_so
    assert len(previews(shardtune, picture_models("qwen3_5"), records, skip_bad_records=True)) == 1


def test_a_tower_that_would_stay_random_is_refused(shardtune, picture_models):
    model, records = shutil.copytree(picture_models("mistral3"), Path("model")), pictures.chats(2)
    weights = load_file(model / "model.safetensors")
    save_file({name: each for name, each in weights.items() if "patch_conv" not in name}, model / "model.safetensors")
    assert "that pictures need" in refusal(shardtune, model, records, init_missing_weights=True)
    assert (
        shardtune("plan", model=model, data="data.jsonl", init_missing_weights=True, train_vision_tower=True).status
        == 0
    )


def test_a_tower_is_not_trained_on_text(shardtune, picture_models):
    assert "this has none" in refusal(shardtune, picture_models("qwen3_5"), tiny.chats(4), train_vision_tower=True)


@pytest.mark.parametrize("seed", range(4))
def test_each_path_of_a_forest_has_the_models_own_positions_and_its_own_pictures(picture_models, seed):
    flags = {"model": picture_models("qwen3_5"), "data": tiny.write_jsonl("data.jsonl", pictures.chats(8, seed))}
    plan = make_plan(PlanSettings.parse(flags | {"val_ratio": 0, "total_batch_size": 64}), 1, find_gpu("H100"))
    host, rng, examples = plan.model.picture_inputs, random.Random(seed), plan.model.source.train
    samples = rng.sample(examples.samples_of(np.arange(len(examples))), 9)
    forest = Forest.of(samples)
    plain, batch = forest.batch(), host.of(forest.batch())
    features = torch.tensor(
        [
            n
            for n in sorted({id_of(each) for each in plain["ids"][0] if each < 0}, reverse=True)
            for _ in range(host.pixels([n]).stretches[0].tokens)
        ]
    )
    assert features[batch["picture_rows"]].tolist() == [id_of(each) for each in plain["ids"][0] if each < 0]

    for sample, last in zip(forest.samples, np.cumsum(forest.lengths - forest.shared) - 1, strict=True):
        path = np.flatnonzero((np.arange(forest.tokens) <= last) & (batch["end"] > last))
        assert plain["ids"][0, path].tolist() == sample.ids.tolist()
        starts = np.flatnonzero((sample.ids < 0) & (np.roll(sample.ids, 1) >= 0))
        grids = [host.processed([id_of(each)]).inputs["image_grid_thw"] for each in sample.ids[starts]]
        ids, kinds = torch.tensor(batch["ids"][:, path]), torch.tensor(sample.ids < 0)[None].long()
        own, _ = plan.model.empty_lm.model.get_rope_index(ids, kinds, torch.cat(grids) if grids else None)
        assert batch["picture_positions"][1:, :, path].tolist() == own.tolist()
