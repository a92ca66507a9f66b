"""A plain PyTorch loop that runs each sample alone, with logits for its reply only."""

import random

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM

from benchmarks.peers.inputs import IGNORED
from benchmarks.peers.peer import Peer


def train(peer):
    job, samples = peer.job, peer.inputs.sequences(peer.job)
    model = AutoModelForCausalLM.from_pretrained(peer.inputs.model(job)).to(peer.device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    starts, order = range(0, len(samples), job.total), random.Random(0)
    for steps in peer.epochs(len(starts)):
        order.shuffle(samples)
        for start in starts[:steps]:
            step = samples[start : start + job.total]
            replies = [sum(label != IGNORED for label in sample["labels"]) for sample in step]
            for sample, reply in zip(step, replies, strict=True):
                ids = torch.tensor(sample["input_ids"], device=peer.device)
                logits = model(ids[None, :-1], use_cache=False, logits_to_keep=reply).logits[0]
                (F.cross_entropy(logits.float(), ids[-reply:], reduction="sum") / sum(replies)).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            peer.record_step()


if __name__ == "__main__":
    train(Peer.from_command_line())
