"""What pictures add to a model's memory and arithmetic, from an empty model and a sample of the data."""

import numpy as np
from torch import nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from shardtune.configs.train import TrainSettings
from shardtune.data.dialogue.samples import Samples
from shardtune.data.examples import RankBatches
from shardtune.data.pictures.marks import tokens_by_picture
from shardtune.trainers.distributed.weights import count_parameters, projectors, vision_towers
from shardtune.trainers.estimate.memory import PictureLoad, VisionCost, bytes_of
from shardtune.trainers.lm.picture_inputs import PictureInputs

_SAMPLES_TO_MEASURE = 1000
_PIXEL_BYTES = 4


def picture_load(samples: Samples, host: PictureInputs) -> PictureLoad:
    """The largest picture in an even spread of the samples stands for all."""
    fullest, tokens = 0.0, dict[int, int]()
    for index in range(0, len(samples), -(-len(samples) // _SAMPLES_TO_MEASURE)):
        ids = samples[index].ids
        fullest = max(fullest, float(np.mean(ids < 0)))
        tokens |= tokens_by_picture(ids)
    processed = host.processed([max(tokens, key=tokens.__getitem__, default=host.made_up[0])])
    pixels, own_tokens = processed.inputs["pixel_values"], len(host.places(processed)[0])
    tile = pixels.shape[-3:].numel()
    in_all = len(host.pictures) * sum(tokens.values()) // max(len(tokens), 1)
    return PictureLoad(fullest, in_all, pixels.numel() / own_tokens, tile)


def picture_tokens(batches: RankBatches) -> int:
    return sum(int((batch["ids"] < 0).sum()) for batch in batches.micro_batches)


def vision_cost(lm: PreTrainedModel, settings: TrainSettings, load: PictureLoad) -> VisionCost:
    config, size = lm.config.vision_config, bytes_of(settings.precision)
    in_patch = 3 * config.patch_size**2 * getattr(config, "temporal_patch_size", 1)
    patches, width = load.token_pixels / in_patch, getattr(config, "embed_dim", config.hidden_size)
    parts = (part for tower in vision_towers(lm) for part in tower.modules())
    layers = nn.ModuleList(part for part in parts if isinstance(part, GradientCheckpointingLayer))
    projecting = nn.ModuleList(projectors(lm).values())

    in_linears = _values_kept(layers) * size * (2 if getattr(config, "use_clipped_linears", False) else 1)
    in_norms = sum("RMSNorm" in type(part).__name__ for part in layers.modules()) * width * (4 + size)
    in_layers = patches * (in_linears + in_norms)
    in_layer = in_layers / max(len(layers), 1)
    kept = recomputed = (patches * width * len(projecting) + _values_kept(projecting)) * size
    flops = 6.0 * count_parameters(projecting)
    forward = patches * (2 * count_parameters(layers) + 4 * len(layers) * width * load.tile_pixels / in_patch)
    pixels, once = load.token_pixels * (_PIXEL_BYTES + size), 0.0
    if any(weight.requires_grad for weight in layers.parameters()):
        kept += pixels + in_layers
        recomputed += pixels + len(layers) * patches * width * size + 2 * in_layer
        flops += (2 if settings.use_lora else 3) * forward
    elif settings.vision_cache and settings.trains:
        once = forward
    else:
        kept, recomputed, flops = kept + pixels + in_layer, recomputed + pixels + in_layer, flops + forward
    in_row = load.fullest_share * settings.max_length
    return VisionCost(load, round(in_row * kept), round(in_row * recomputed), flops, once)


def _values_kept(module: nn.Module) -> int:
    """For the backward pass, each vector leaves about as many as go into its linear layers and come out of them."""
    return sum(part.in_features + part.out_features for part in module.modules() if isinstance(part, nn.Linear))
