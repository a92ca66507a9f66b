"""Training on pictures as plain transformers does it: the model's own processor and forward pass, sample by sample."""

import re
from copy import deepcopy

import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from PIL import Image
from transformers import AutoProcessor

from tests.support.families import load_published
from tests.support.reference import train_plainly

PROJECTOR = re.compile(r"merger|projector|connector|embed_vision")
TOWER = re.compile(r"\b(visual\.(?!merger|deepstack)|vision_tower|vision_model)")
BETA = 0.2


class Plain:
    """`lora` is peft's config. Its `modules_to_save` and `target_modules` then say what is trained."""

    def __init__(self, folder, train_tower=False, lora=None):
        self.processor = AutoProcessor.from_pretrained(folder)
        self.model = load_published(folder, attn_implementation="eager", dtype=torch.float32)
        self.untrained = None
        for name, weight in self.model.named_parameters():
            if TOWER.search(name) and not train_tower:
                weight.requires_grad_(False)
        if lora:
            torch.manual_seed(42)
            self.model = get_peft_model(self.model, LoraConfig(r=2, lora_alpha=8, **lora))

    def inputs(self, messages, images, **options):
        messages, paths = deepcopy(messages), iter(images)
        for part in (part for message in messages for part in message["content"] if part["type"] == "image"):
            part["image"] = Image.open(next(paths))
        options |= {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
        if "enable_thinking" in self.processor.chat_template:
            options["enable_thinking"] = False  # no reply has reasoning
        return self.processor.apply_chat_template(messages, **options)

    def reply_loss(self, model, messages, images):
        """Of the last message, up to the token that ends its turn."""
        prompt = self.inputs(messages[:-1], images, add_generation_prompt=True)["input_ids"][0].tolist()
        inputs = self.inputs(messages, images)
        ids = inputs["input_ids"][0].tolist()
        assert ids[: len(prompt)] == prompt
        target = ids[len(prompt) : -1 if self.processor.decode(ids[-1:]) == "\n" else None]
        logits = model(**inputs, use_cache=False).logits[0, len(prompt) - 1 :][: len(target)]
        return F.cross_entropy(logits, torch.tensor(target), reduction="sum"), len(target)

    def sft(self, model, chat):
        return self.reply_loss(model, chat["messages"], chat["images"])

    def dpo(self, model, pair):
        self.untrained = self.untrained or deepcopy(model)

        def reward(side):
            sample = pair["prompt"] + pair[side], pair["images"]
            return BETA * (self.reply_loss(self.untrained, *sample)[0].detach() - self.reply_loss(model, *sample)[0])

        return -F.logsigmoid(reward("chosen") - reward("rejected")), 1

    def curve(self, steps, objective="sft"):
        def loss_of(model, example):
            """In a step with no picture the projector's gradient is zero, and the optimizer still steps it."""
            loss, count = getattr(self, objective)(model, example)
            return loss + 0 * sum(each.flatten()[0] for each in model.parameters() if each.requires_grad), count

        return train_plainly(self.model, steps, loss_of)


def samples_of(record):
    """A chat up to each of its replies, or a pair as it is."""
    if "messages" not in record:
        return [record]
    return [record | {"messages": record["messages"][:at]} for at in range(2, len(record["messages"]) + 1, 2)]
