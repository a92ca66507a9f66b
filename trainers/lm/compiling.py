"""torch.compile for the training passes. Evaluation and generation, with their many shapes, run as they are."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from shardtune.trainers.lm.loss import cross_entropies
from shardtune.trainers.lm.model import LanguageModel
from shardtune.trainers.weights import is_partitioned


def compile_model(model: LanguageModel, varying_shapes: bool) -> None:
    """Each layer is compiled on its own, and all share one result, so the wait does not grow with the depth.

    ZeRO-3 gathers weights in hooks on a layer's parts, which a trace must not enter, and experts' shapes depend on the
    data. There the loss alone is compiled.
    """
    model.head_loss.in_training = _compiled(cross_entropies, True)
    for layer in _layers(model):
        if not is_partitioned(layer) and not any(name.endswith("experts") for name, _ in layer.named_modules()):
            layer.forward = _in_training(layer, varying_shapes)


def undo_compiling(model: LanguageModel) -> None:
    model.head_loss.in_training = cross_entropies
    for layer in _layers(model):
        vars(layer).pop("forward", None)


def _layers(model: LanguageModel) -> list[nn.Module]:
    return [layer for layer in model.lm.modules() if isinstance(layer, GradientCheckpointingLayer)]


@cache
def _compiled(function: Callable[..., Any], dynamic: bool) -> Callable[..., Any]:
    return torch.compile(function, dynamic=dynamic)


def _in_training(layer: nn.Module, varying_shapes: bool) -> Callable[..., Any]:
    """Where shapes are fixed, the odd short micro-batch runs uncompiled, which is quicker than compiling for it."""
    plain, shapes = type(layer).forward, list[torch.Size]()

    def forward(hidden: torch.Tensor, *arguments: Any, **keywords: Any) -> Any:
        if layer.training and not shapes:
            shapes.append(hidden.shape)
        compiles = layer.training and (varying_shapes or hidden.shape in shapes)
        return (_compiled(plain, varying_shapes) if compiles else plain)(layer, hidden, *arguments, **keywords)

    return forward
