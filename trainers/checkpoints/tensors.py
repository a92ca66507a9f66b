"""An engine's tensors to a checkpoint's folder and back. All ranks call each function together."""

from pathlib import Path

import torch
from torch import Tensor

from shardtune.configs.errors import UserError
from shardtune.trainers.checkpoints.partitions import DEEPSPEED_TAG, MOMENTS, Partitions, RankFile, Weight
from shardtune.trainers.distributed import deepspeed_private
from shardtune.trainers.distributed.deepspeed_private import full_shape
from shardtune.trainers.engine import Engine


def save_tensors(engine: Engine, folder: Path) -> None:
    engine.deepspeed.save_checkpoint(folder, DEEPSPEED_TAG, exclude_frozen_parameters=True)
    weights, state = _describe(engine), engine.state()
    trained = {name for name, tensor in state.items() if tensor.requires_grad}
    untrained = engine.full_weights([name for name in state if name not in trained and weights[name].source == name])
    buffers = {name: buffer.cpu().clone() for name, buffer in engine.module.named_buffers() if name in state}
    RankFile(
        deepspeed_private.own_pieces(engine.deepspeed),
        weights if engine.ranks.is_main else {},
        deepspeed_private.loss_scale(engine.deepspeed),
    ).save(untrained | buffers | _random_states(engine.ranks.device), folder, engine.ranks.rank)


@torch.no_grad()
def load_tensors(engine: Engine, folder: Path) -> None:
    """Frozen weights are left as the model was loaded with them."""
    saved, ranks = Partitions(folder), engine.ranks
    _check_same_model(saved, _describe(engine))

    masters = deepspeed_private.master_weights(engine.deepspeed)
    adam = [
        deepspeed_private.start_adam_state(engine.deepspeed, master, saved.adam_steps(), MOMENTS) for master in masters
    ]
    for name, start, length, buffer, offset in deepspeed_private.own_pieces(engine.deepspeed):
        saved.read_into(masters[buffer][offset : offset + length], name, start)
        for moment in MOMENTS if saved.adam_steps() else ():
            saved.read_into(adam[buffer][moment][offset : offset + length], name, start, moment)
    deepspeed_private.push_master_weights(engine.deepspeed)
    deepspeed_private.set_loss_scale(engine.deepspeed, saved.loss_scale)

    tensors = saved.tensors(ranks.rank % saved.world_size)
    for name, values in engine.module.named_buffers():
        if name in tensors:
            values.copy_(tensors[name])
    if ranks.rank < saved.world_size:  # a rank that is new keeps the seed that it started with
        torch.set_rng_state(tensors["random/cpu"])
        if ranks.device.type == "cuda" and "random/cuda" in tensors:
            torch.cuda.set_rng_state(tensors["random/cuda"], ranks.device)


def _describe(engine: Engine) -> dict[str, Weight]:
    sources: dict[int, str] = {}
    return {
        name: Weight(
            sources.setdefault(id(tensor), name), list(full_shape(tensor)), str(tensor.dtype).removeprefix("torch.")
        )
        for name, tensor in engine.state().items()
    }


def _check_same_model(saved: Partitions, weights: dict[str, Weight]) -> None:
    before, now = ({name: weight.shape for name, weight in each.items()} for each in (saved.weights, weights))
    if name := next((name for name in before | now if before.get(name) != now.get(name)), None):
        raise UserError(
            f"{saved.folder} is a checkpoint of another model: {name} has the shape {before.get(name)} there, "
            f"and {now.get(name)} here."
        )


def _random_states(device: torch.device) -> dict[str, Tensor]:
    on_gpu = {"random/cuda": torch.cuda.get_rng_state(device)} if device.type == "cuda" else {}
    return {"random/cpu": torch.get_rng_state(), **on_gpu}
