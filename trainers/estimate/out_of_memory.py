"""What to advise when the device runs out of memory after all."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from shardtune.configs.errors import RunError, first_line
from shardtune.configs.train import TrainSettings


@contextmanager
def explaining_memory(settings: TrainSettings) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not any(isinstance(each, torch.OutOfMemoryError) for each in (error, error.__cause__)):
            raise
        helps = {
            f"a --batch_size below {settings.batch_size}": settings.batch_size > 1,
            "--activation_checkpointing": not settings.activation_checkpointing,
            "--deepspeed zero2": settings.deepspeed == "zero1",
            "--deepspeed zero3": not settings.deepspeed.startswith("zero3"),
            "--deepspeed zero3_offload": settings.deepspeed != "zero3_offload",
            "--load_mode disk": settings.load_mode in ("auto", "gpu"),
            "more GPUs": True,
        }
        raise RunError(
            f"The device ran out of memory. These save some, and leave the update as it is: "
            f"{'; '.join(mend for mend, applies in helps.items() if applies)}. A new run could also take a lower "
            f"--max_length, or --use_lora. ({first_line(error.__cause__ or error)})"
        ) from error
