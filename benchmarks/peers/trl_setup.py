"""What TRL's trainers have in common: ZeRO-2, the cut into steps, and the report of each."""

import torch
import trl.trainer.utils
from transformers import TrainerCallback
from trl import pack_dataset

from benchmarks.peers.jobs import MAX_LENGTH
from shardtune.configs.zero import read_zero_config
from shardtune.trainers.distributed.deepspeed_private import skip_shared_memory_op

_DEFAULT_ROWS = 8


class Steps(TrainerCallback):
    def __init__(self, peer):
        self.peer = peer

    def on_train_begin(self, args, state, control, **_):
        self.left = self.peer.epochs(round(state.max_steps / args.num_train_epochs))

    def on_step_end(self, args, state, control, **_):
        self.peer.record_step()
        self.left[0] -= 1
        if not self.left[0]:
            del self.left[0]
            control.should_epoch_stop, control.should_training_stop = True, not self.left


def cut_into_steps(settings, dataset, steps):
    """The settings under which an epoch comes nearest to `steps` steps. Packing cannot count samples exactly."""
    rows, shape = len(dataset), {}
    if settings.get("packing"):
        lengths = [len(ids) for ids in dataset["input_ids"]]
        tokens = sum(lengths) / steps
        length = max(tokens / -(-tokens // settings["max_length"]), *lengths)
        shape["max_length"] = int(-(-length // 128)) * 128
        rows = len(pack_dataset(dataset, shape["max_length"]))
    rows_a_step = -(-rows // steps) if rows > 4 * steps else max(1, round(rows / steps))
    micro_batches = -(-rows_a_step // settings.get("per_device_train_batch_size", _DEFAULT_ROWS))
    return shape | {
        "per_device_train_batch_size": -(-rows_a_step // micro_batches),
        "gradient_accumulation_steps": micro_batches,
    }


def tuned(peer):
    """What all settings but the defaults have in common."""
    settings = {"gradient_checkpointing": False, "logging_nan_inf_filter": False, "max_length": MAX_LENGTH}
    if peer.device == "cuda":
        workers = {"dataloader_num_workers": 2, "dataloader_prefetch_factor": 16, "dataloader_persistent_workers": True}
        return settings | workers
    # Without Triton, TRL computes logits for unlabelled tokens too. This makes it skip them, as it does on a GPU.
    trl.trainer.utils._use_triton = lambda device: True
    return settings


def arguments(peer, dataset):
    """For the trainer's config."""
    job = peer.job
    if peer.device == "cpu":
        skip_shared_memory_op()
    settings = tuned(peer) | job.settings if job.settings else {}
    settings |= cut_into_steps(settings, dataset, steps=-(-peer.inputs.count(job) // job.total))
    if job.settings:
        dtype = torch.bfloat16 if job.precision == "bf16" else torch.float32
        settings["model_init_kwargs"] = settings.get("model_init_kwargs", {}) | {"dtype": dtype}

    zero = read_zero_config("zero2") if job.settings else {"zero_optimization": {"stage": 2}}
    batches = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    return settings | {
        "output_dir": str(peer.folder),
        "deepspeed": zero | dict.fromkeys((*batches, "gradient_clipping"), "auto") | {"bf16": {"enabled": "auto"}},
        "bf16": job.precision == "bf16",
        "num_train_epochs": job.warm_steps + job.timed_steps,  # at most
        "save_strategy": "no",
        "report_to": "none",
    }
