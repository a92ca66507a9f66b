"""torch's choice of CUDA kernels, which holds for a whole process."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from shardtune.configs.train import TrainSettings


@contextmanager
def backends_for(settings: TrainSettings) -> Iterator[None]:
    """Put it around a whole job: a layer that is recomputed in the backward pass must get the same kernels again."""
    with ExitStack() as undo:
        if settings.tf32 is not None:
            backends: list[Any] = [torch.backends.cuda.matmul, torch.backends.cudnn]
            for backend in backends:
                undo.callback(setattr, backend, "allow_tf32", backend.allow_tf32)
                backend.allow_tf32 = settings.tf32
        if settings.task == "dialogue":
            undo.enter_context(varying_shapes())
        yield


@contextmanager
def varying_shapes() -> Iterator[None]:
    """Leave out cuDNN's attention, which makes a plan for each new shape and takes far longer over it than to run."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)
