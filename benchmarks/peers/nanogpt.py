"""GPT-2 in a plain loop, in the manner of nanoGPT: the whole model compiled, autocast and fused AdamW."""

import json

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.peers.peer import Peer


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads, self.norm = heads, nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU("tanh"), nn.Linear(4 * width, width)
        )

    def forward(self, hidden):
        qkv = (each.unflatten(2, (self.heads, -1)).transpose(1, 2) for each in self.qkv(self.norm(hidden)).chunk(3, 2))
        hidden = hidden + self.out(F.scaled_dot_product_attention(*qkv, is_causal=True).transpose(1, 2).flatten(2))
        return hidden + self.mlp(hidden)


class GPT(nn.Module):
    def __init__(self, config):
        super().__init__()
        width = config["n_embd"]
        self.words = nn.Embedding(-(-config["vocab_size"] // 128) * 128, width)  # padded, for the matrix kernels
        self.positions = nn.Embedding(config["n_positions"], width)
        blocks = (Block(width, config["n_head"]) for _ in range(config["n_layer"]))
        self.body = nn.Sequential(*blocks, nn.LayerNorm(width))
        for weight in self.parameters():
            if weight.ndim > 1:
                nn.init.normal_(weight, std=0.02)

    def forward(self, ids, labels):
        logits = F.linear(self.body(self.words(ids) + self.positions.weight), self.words.weight)
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def train(peer):
    job, device = peer.job, peer.device
    config = json.loads((peer.inputs.model(job) / "config.json").read_text())
    rows, length = job.settings["batch_size"], config["n_positions"]
    micro_batches, rest = divmod(job.total, rows * length)
    assert not rest

    torch.manual_seed(0)
    torch.backends.cuda.matmul.allow_tf32 = True
    model = GPT(config).to(device)
    groups = [
        {"params": [weight for weight in model.parameters() if weight.ndim > 1], "weight_decay": 0.01},
        {"params": [weight for weight in model.parameters() if weight.ndim < 2], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=3e-5, fused=True)
    forward = torch.compile(model)
    tokens, order = np.memmap(peer.inputs.data(job), "<u2", "r"), np.random.default_rng(0)

    def batch(starts):
        windows = np.stack([tokens[start : start + length + 1] for start in starts])
        pair = [torch.from_numpy(part.astype(np.int64)) for part in (windows[:, :-1], windows[:, 1:])]
        return [each.pin_memory().to(device, non_blocking=True) for each in pair] if device == "cuda" else pair

    for steps in peer.epochs(job.size // job.total):
        for step in order.permutation(np.arange(0, job.size, length)).reshape(-1, micro_batches, rows)[:steps]:
            for starts in step:
                with torch.autocast(device, torch.bfloat16, enabled=job.precision == "bf16"):
                    loss = forward(*batch(starts))
                (loss / micro_batches).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            peer.record_step()


if __name__ == "__main__":
    train(Peer.from_command_line())
