"""Training on pictures gives the update of plain transformers, on any layout."""

import json
import re
import shutil
from collections import Counter
from functools import partial
from hashlib import sha256
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from peft import PeftModel
from PIL import Image
from safetensors.torch import load_file
from transformers import AutoProcessor

from shardtune.data.order import shuffled
from tests.support import cuda_path, pictures, tiny
from tests.support.families import load_published
from tests.support.jobs import Job, train
from tests.support.picture_reference import BETA, PROJECTOR, TOWER, Plain, samples_of
from tests.support.reference import OPTIMIZER, assert_follows, small_buckets

pytestmark = pytest.mark.multiprocess

TOTAL = 4
FIRST_EPOCH = [[3], [4], [2], [0, 6], [5], [7], [1]]
"""The order of `pictures.chats` that gives these steps: two pictures under the same words, and three in one chat; one
picture in four samples; a picture in one sample, so that a rank has none; and one sample without any.
Records that share a picture are shuffled as one."""


def job(folder, stage, objective="sft", epochs=1, **more):
    """The flags, and the examples of each step."""
    made = pictures.pairs() if objective == "dpo" else pictures.chats()
    places = [shuffled(range(len(FIRST_EPOCH)), len(FIRST_EPOCH), 42, epoch) for epoch in range(1, epochs + 1)]
    groups, steps = [[made[index] for index in FIRST_EPOCH[place]] for place in places[0]], []
    for each in places:
        samples = [sample for index in each.argsort() for record in groups[index] for sample in samples_of(record)]
        steps += [samples[start : start + TOTAL] for start in range(0, len(samples), TOTAL)]
    data = tiny.write_jsonl("data.jsonl", [record for group in groups for record in group])
    flags = {"model": folder, "data": data, "val_ratio": 0, "max_length": 256}
    flags |= {"total_batch_size": TOTAL, "max_epochs": epochs, "batch_size": 1, "deepspeed": small_buckets(stage)}
    flags |= {"objective": "dpo", "dpo_beta": BETA} if objective == "dpo" else {}
    return flags | OPTIMIZER | more, steps


def changed(folder, weights, part):
    """Whether each weight of this part of the model is no longer the folder's."""
    before = load_published(folder).state_dict()
    return {not torch.equal(weights[name], before[name]) for name in before if part.search(name)}


@pytest.mark.parametrize(
    ("family", "ranks", "stage", "flags"),
    [
        ("qwen3_5", 1, 1, {"batch_size": 4}),
        ("qwen3_5", 2, 3, {"activation_checkpointing": True}),
        ("qwen3_vl", 2, 3, {"train_vision_tower": True, "activation_checkpointing": True}),
        ("qwen3_vl", 1, 1, {"packing": False, "batch_size": 4}),
        ("qwen2_5_vl", 1, 1, {"batch_size": 4}),
        ("mistral3", 1, 1, {"vision_cache": False, "batch_size": 4}),
        ("gemma3", 2, 2, {"packing": False, "vision_cache": False, "batch_size": 2}),
        ("gemma3", 1, 2, {"objective": "dpo", "train_vision_tower": True}),
        ("idefics3", 2, 3, {"objective": "dpo"}),
    ],
    ids=str,
)
def test_any_layout_follows_plain_transformers(picture_models, family, ranks, stage, flags):
    folder, trains_tower = picture_models(family), flags.get("train_vision_tower", False)
    flags, steps = job(folder, stage, **flags)
    run = train(ranks, **flags)
    assert bool(run.paths["trees"]) == flags.get("packing", True)
    assert run.paths["stored_vision"] == (flags.get("vision_cache", True) and not trains_tower)
    assert_follows(run, Plain(folder, trains_tower).curve(steps, flags.get("objective", "sft")))
    assert changed(folder, run.weights(), PROJECTOR) == {True}
    assert any(changed(folder, run.weights(), TOWER)) == trains_tower


def test_positions_in_three_dimensions_fit_the_compiled_layers_of_a_gpu(picture_models):
    flags, steps = job(folder := picture_models("qwen3_vl"), 2, compile=True)
    run = train(1, cuda_path.with_flex, **flags)
    assert [run.paths[name] for name in ("kernel", "compiled", "uncompiled_calls")] == ["flex", True, 0]
    assert_follows(run, Plain(folder).curve(steps))


def digests(pixels):
    """Gemma 4 has a row of pixels for each picture."""
    return [sha256(row.numpy().tobytes()).hexdigest() for row in pixels]


def note_what_the_tower_sees(path):
    def note(module, arguments):
        if type(module).__name__ == "Gemma4VisionPatchEmbedder":
            with path.open("a") as file:
                file.write("".join(f"{digest}\n" for digest in digests(arguments[0])))

    torch.nn.modules.module.register_module_forward_pre_hook(note)


def test_a_frozen_tower_sees_each_picture_once_and_none_in_the_next_run(picture_models, tmp_path):
    flags, steps = job(folder := picture_models("gemma4"), 3, epochs=2)
    plain = Plain(folder)
    images = [Image.open(path) for path in tmp_path.glob("*.png")]
    wanted = digests(plain.processor.image_processor(images, return_tensors="pt")["pixel_values"])
    curve = plain.curve(steps)
    for ranks, times, more in [(2, 1, {}), (1, 0, {"batch_size": 4, "deepspeed": "zero1"})]:
        run = train(ranks, partial(note_what_the_tower_sees, notes := tmp_path / f"seen-{ranks}"), **flags | more)
        seen = Counter(notes.read_text().split())
        assert [seen[digest] for digest in wanted] == [times] * 7
        assert run.paths["trees"]
        assert_follows(run, curve)


def test_a_resume_on_another_layout_goes_on_unless_a_picture_has_changed(picture_models):
    flags, steps = job(folder := picture_models("mistral3"), 3, checkpoint_interval=2, keep_checkpoints=9)
    curve = Plain(folder).curve(steps)
    assert_follows(first := train(2, **flags), curve)
    for checkpoint in sorted((first.folder / "checkpoints").glob("step-*"))[1:]:
        shutil.rmtree(checkpoint)
    shutil.rmtree(first.folder / "model")
    flags |= {"deepspeed": "zero2", "output_dir": first.folder}

    picture = Path(steps[0][0]["images"][0])
    original = picture.read_bytes()
    pictures.draw(picture, seed=1, size=Image.open(picture).size)
    refused = Job(**flags).finish()
    assert refused.statuses == [2] and "fingerprint" in refused.output, refused.output

    picture.write_bytes(original)
    for number, stored in enumerate(sorted(Path("cache").glob("dataset_vision*/*.safetensors"))[:3]):
        content = stored.read_bytes()
        stored.write_bytes([b"", content[:-9], content[:-99] + bytes([content[-99] ^ 1]) + content[-98:]][number])
    resumed = train(1, **flags)
    assert re.search("The vision tower took .* for 3 pictures", resumed.output)
    assert "Resuming after step 2" in resumed.output
    assert_follows(resumed, curve)


LORA = {"use_lora": True, "lora_rank": 2, "lora_alpha": 8}
TEXT_LAYERS = r".*(language|text)_model.*(proj|in_proj_\w+)"


@pytest.mark.parametrize(
    ("family", "stage", "flags", "targets", "projector"),
    [
        ("mistral3", 3, {"objective": "dpo"}, TEXT_LAYERS, "multi_modal_projector"),
        ("qwen3_5", 3, {"train_vision_tower": True}, rf"{TEXT_LAYERS}|.*blocks.*(qkv|proj|linear_fc.)", "merger"),
    ],
    ids=["dpo", "tower"],
)
def test_lora_follows_plain_peft_and_its_adapter_holds_the_projector(
    picture_models, family, stage, flags, targets, projector
):
    flags, steps = job(folder := picture_models(family), stage, **LORA, **flags)
    run = train(2, **flags)
    plain = Plain(folder, lora={"target_modules": targets, "modules_to_save": [projector]})
    exported = PeftModel.from_pretrained(load_published(folder), run.folder / "model")
    assert_follows(run, plain.curve(steps, flags.get("objective", "sft")), exported.state_dict())
    assert changed(folder, exported.merge_and_unload().state_dict(), PROJECTOR) == {True}


def test_an_adapter_that_goes_on_with_text_keeps_its_projector_and_its_size_of_pictures(picture_models, shardtune):
    small = {"processor_kwargs": '{"max_pixels": 300}'}
    flags, _ = job(picture_models("qwen3_vl"), 2, "dpo", max_steps=1, max_length=100, **LORA, **small)
    first = train(**flags).folder
    scored = Job(argv=["eval", "--model", str(first), "--data", "data.jsonl", "--objective", "dpo"]).finish()
    assert scored.statuses == [0], scored.output
    on_text = {"model": first / "model", "data": tiny.write_jsonl("text.jsonl", tiny.chats(4)), "max_steps": 2}
    assert "Leave out --train_projector" in shardtune("plan", **on_text, train_projector=False).err
    models = [first / "model", train(**on_text, **OPTIMIZER).folder / "model"]
    before, after = (load_file(model / "adapter_model.safetensors") for model in models)
    assert {name: torch.equal(before[name], after[name]) for name in before} == {
        name: bool(PROJECTOR.search(name)) for name in before
    }
    assert [AutoProcessor.from_pretrained(model).image_processor.size["longest_edge"] for model in models] == [300, 300]


@pytest.fixture
def smolvlm(tmp_path):
    """The published weights, tokenizer and template. A picture is one tile of 4 tokens, to save time."""
    try:
        files = ["*.json", "*.txt", "model.safetensors"]
        published = Path(snapshot_download("HuggingFaceTB/SmolVLM-256M-Instruct", allow_patterns=files))
    except OSError:
        pytest.skip("the hub cannot be reached")
    (folder := tmp_path / "smolvlm").mkdir()
    small = {"longest_edge": 128}
    changes = {"preprocessor_config.json": {"do_image_splitting": False, "size": small, "max_image_size": small}}
    changes["processor_config.json"] = {"image_seq_len": 4}
    for path in published.glob("*.*"):
        if path.name in changes:
            (folder / path.name).write_text(json.dumps(json.loads(path.read_text()) | changes[path.name]))
        else:
            (folder / path.name).symlink_to(path)
    return folder


def test_the_published_smolvlm_follows_plain_transformers(smolvlm):
    records = [pictures.chats()[index] for index in (3, 4)]
    flags = {"model": smolvlm, "data": tiny.write_jsonl("data.jsonl", records), "val_ratio": 0, "max_length": 64}
    flags |= {"total_batch_size": 2, "batch_size": 1, "max_epochs": 1, "deepspeed": "zero2", **LORA, **OPTIMIZER}
    plain = Plain(smolvlm, lora={"target_modules": TEXT_LAYERS, "modules_to_save": ["connector"]})
    curve = plain.curve([records])
    for ranks in (1, 2):
        run = train(ranks, **flags)
        assert run.paths["trees"] and run.paths["stored_vision"]
        exported = PeftModel.from_pretrained(load_published(smolvlm, dtype=torch.float32), run.folder / "model")
        assert_follows(run, curve, exported.state_dict(), tolerance=1e-4)  # its gradient's norm agrees to 2e-5
