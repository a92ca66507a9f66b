"""The plan's figures for a vision tower, against what the tower really computes and keeps."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForMultimodalLM

from shardtune.configs.devices import named_gpu
from shardtune.configs.train import TrainSettings
from shardtune.trainers.lm.vision import Vision
from shardtune.trainers.plan import make_plan
from tests.support import pictures, tiny


def planned(model, **flags):
    chat = {"messages": [pictures.said("user", None, "Hello"), pictures.said("assistant", "yes")]}
    data = tiny.write_jsonl("chat.jsonl", [chat | {"images": [pictures.draw("one.png", size=(32, 32))]}])
    asked = {"model": model, "data": data, "val_ratio": 0, "max_epochs": 3, "precision": "fp32"} | flags
    return make_plan(TrainSettings.parse(asked), 1, named_gpu("H100"))


@pytest.mark.parametrize("name", ["qwen3_5", "gemma4", "mistral3", "idefics3"])
def test_a_trained_towers_activations_and_arithmetic_are_near_the_real_ones(picture_models, name):
    plan = planned(picture_models(name), train_vision_tower=True)
    lm, kept = AutoModelForMultimodalLM.from_pretrained(picture_models(name)), {}
    vision = Vision(lm, plan.model.picture_inputs)
    pixels = vision.host.pixels([0]).arrays

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        features = vision.embedded(pixels)
    real = sum(kept.values()) - sum(kept.get(weight.data_ptr(), 0) for weight in lm.parameters())
    lm.set_attn_implementation("eager")  # the counter does not know the CPU's kernel
    with FlopCounterMode(display=False) as counter:
        vision.embedded(pixels)
    cost, tokens = plan.estimate.model.vision, plan.estimate.work.picture_tokens
    in_row = cost.load.fullest_share * plan.settings.max_length
    if name != "gemma4":  # at so small a width, most of what it keeps is its mask
        assert features and cost.row_activation_bytes * tokens / in_row == pytest.approx(real, rel=0.3)
    assert cost.token_flops * tokens / 3 == pytest.approx(counter.get_total_flops(), rel=0.15)


def test_a_tower_costs_least_if_it_is_stored_and_most_if_it_is_trained(picture_models):
    ways = [{"train_projector": False}, {}, {"vision_cache": False}, {"train_vision_tower": True}]
    fixed, stored, live, trained = (planned(picture_models("idefics3"), **way).estimate for way in ways)
    assert fixed.memory.optimizer < stored.memory.optimizer == live.memory.optimizer < trained.memory.optimizer
    assert stored.memory.activations < live.memory.activations < trained.memory.activations
    assert 3 * stored.step_seconds < stored.seconds < live.seconds < trained.seconds
    assert live.seconds - stored.seconds == pytest.approx(2 * (stored.seconds - 3 * stored.step_seconds))
