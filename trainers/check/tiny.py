"""A tiny random model, dialogues of random words, and what a plain PyTorch loop makes of the two."""

import json
import random
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor
from transformers import PreTrainedTokenizerFast, Qwen3Config, Qwen3ForCausalLM

SHAPE: dict[str, Any] = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "head_dim": 64}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2}
BATCHES = {"max_length": 192, "batch_size": 1}
STEPS = 3

_RATE, _EPSILON, _CLIP = 1e-3, 1e-4, 0.5
_CONVERSATIONS, _REPLIES = 4, 3
_WORDS = ("tide", "lamp", "gull", "rock", "ship", "is", "high", "low")
_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


@dataclass(frozen=True)
class Curve:
    losses: list[float]
    grad_norms: list[float]
    weights: dict[str, Tensor]


@dataclass(frozen=True)
class Tiny:
    settings: dict[str, Any]
    """train's, under which every step has all the samples."""
    initial_weights: dict[str, Tensor]
    plain: Curve


@cache
def tiny_job(folder: Path) -> Tiny:
    tokenizer, rng = _tokenizer(), random.Random(0)
    torch.manual_seed(0)
    model = Qwen3ForCausalLM(Qwen3Config(**SHAPE, vocab_size=len(tokenizer), initializer_range=0.1))
    for part in (model.config, tokenizer):
        part.save_pretrained(folder / "model")
    save_file(model.state_dict(), folder / "model" / "model.safetensors")  # transformers would, on the main rank alone
    conversations = [
        [{"role": role, "content": " ".join(rng.choices(_WORDS, k=3))} for role in ("user", "assistant") * _REPLIES]
        for _ in range(_CONVERSATIONS)
    ]
    (folder / "data.jsonl").write_text("".join(json.dumps({"messages": each}) + "\n" for each in conversations))

    samples = []
    for messages in conversations:
        for turn in range(1, len(messages), 2):
            prompt: Any = tokenizer.apply_chat_template(messages[:turn], add_generation_prompt=True)
            samples.append((prompt["input_ids"], tokenizer.encode(messages[turn]["content"] + "<|end|>")))
    settings = {"model": folder / "model", "data": folder / "data.jsonl", "extractor": "expanded", **BATCHES}
    settings |= {
        "total_batch_size": len(samples),
        "max_steps": STEPS,
        "val_ratio": 0,
        "precision": "fp32",
        "tf32": False,
    }
    settings |= {"learning_rate": _RATE, "adam_eps": _EPSILON, "max_grad_norm": _CLIP, "weight_decay": 0}
    settings |= {"lr_schedule": "constant", "warmup_steps": 0, "compile": False}
    initial = {name: weight.clone() for name, weight in model.state_dict().items()}
    return Tiny(settings, initial, _train_plainly(model, samples))


def _tokenizer() -> PreTrainedTokenizerFast:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    by_byte = Tokenizer(models.BPE({letter: number for number, letter in enumerate(alphabet)}, []))
    by_byte.pre_tokenizer, by_byte.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    by_byte.add_special_tokens(["<|start|>", "<|end|>"])
    return PreTrainedTokenizerFast(tokenizer_object=by_byte, eos_token="<|end|>", chat_template=_TEMPLATE)


def _train_plainly(model: torch.nn.Module, samples: list[tuple[list[int], list[int]]]) -> Curve:
    """Trains on CPU, on each sample alone."""
    optimizer, losses, norms = torch.optim.AdamW(model.parameters(), _RATE, eps=_EPSILON, weight_decay=0), [], []
    for _ in range(STEPS):
        logits = [model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1] for prompt, reply in samples]
        loss = F.cross_entropy(torch.cat(logits), torch.tensor([token for _, reply in samples for token in reply]))
        loss.backward()
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), _CLIP).item())
        optimizer.step()
        optimizer.zero_grad()
    return Curve(losses, norms, model.state_dict())
