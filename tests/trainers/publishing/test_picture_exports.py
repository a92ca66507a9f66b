"""Whichever way a model that was trained on pictures comes out, transformers prompts it as it was trained."""

import json
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from PIL import Image
from transformers import AutoProcessor

from tests.support import pictures, tiny
from tests.support.jobs import train
from tests.support.model_cards import run_snippet

RUNS = {
    "qwen3_5": {"processor_kwargs": '{"max_pixels": 400}', "train_vision_tower": True},
    "idefics3": {"processor_kwargs": '{"do_image_splitting": false}', "use_lora": True, "load_in_4bit": True},
}


def prompt_of(chat, processor):
    text = processor.apply_chat_template(chat["messages"][:-1], add_generation_prompt=True)
    images = [[*map(Image.open, chat["images"])]] if chat["images"] else None
    return processor(text=[text], images=images, add_special_tokens=False, return_tensors="pt").input_ids[0].tolist()


@pytest.mark.multiprocess
@pytest.mark.usefixtures("writable_hub")
@pytest.mark.parametrize("name", RUNS)
def test_every_export_has_the_trained_processor_and_a_snippet_that_runs(name, picture_models, shardtune, monkeypatch):
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: False)  # that kernel needs wider layers
    model, chats = picture_models(name), pictures.chats(4)
    template = tiny.write_text("mine.jinja", "Look! " + (model / "chat_template.jinja").read_text())
    flags = RUNS[name] | {"model": model, "data": tiny.write_jsonl("chats.jsonl", chats), "chat_template": template}
    flags |= {"extractor": "continuation", "max_length": 512, "val_ratio": 0}
    shown = map(json.loads, shardtune("preview", **flags, json=True, limit=0).out.splitlines())
    trained = [sample["input_ids"][: sample["loss_mask"].index(1)] for sample in shown]
    run = Path(train(**flags, max_steps=1, learning_rate=0.01, warmup_steps=0).folder)

    [last] = run.glob("checkpoints/step-*")
    exports = {"last": {"checkpoint": last}}
    if "use_lora" in flags:
        exports |= {"merged": {"model": run / "model"}, "last-merged": {"checkpoint": last, "merge_lora": True}}
    for folder, source in exports.items():
        assert shardtune("export", **source, output_dir=folder).status == 0
    assert shardtune(f"push {run}", hub_model_id="ann/tiny").status == 0
    assert [prompt_of(chat, AutoProcessor.from_pretrained("ann/tiny")) for chat in chats] == trained

    logits = []
    for folder in (run / "model", *exports):
        card = ModelCard.load(Path(folder, "README.md"))
        used = run_snippet(card, folder)
        assert card.data.pipeline_tag == "image-text-to-text" and "pixel_values" in used["inputs"]
        assert [prompt_of(chat, used["processor"]) for chat in chats] == trained
        logits.append(used["model"](**used["inputs"]).logits)
        torch.testing.assert_close(logits[-1], logits[0], atol=1e-3, rtol=1e-3)
