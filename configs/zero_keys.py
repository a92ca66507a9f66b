"""What becomes of each key of a DeepSpeed file: it is honoured, it has no effect, or it is refused."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from shardtune.configs.errors import shortened, suggestion


def _keys(block: str, names: str) -> set[str]:
    return {f"{block}.{name}".lstrip(".") for name in names.split()}


_ZERO = "zero_optimization"
_BLOCKS = {
    *_keys("", f"{_ZERO} bf16 fp16 data_types optimizer optimizer.params scheduler scheduler.params"),
    *_keys(_ZERO, "offload_optimizer offload_param"),
}
_LOSS_SCALING = "loss_scale initial_scale_power loss_scale_window hysteresis consecutive_hysteresis min_loss_scale"
_WITH_OR_WITHOUT_PREFIX = """prefetch_bucket_size param_persistence_threshold model_persistence_threshold
    max_live_parameters max_reuse_distance module_granularity_threshold use_all_reduce_for_fetch_params
    allgather_sequential"""

# These count as flags, or go to the engine.
_HONOURED = {
    *_keys("", "train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps gradient_clipping"),
    *_keys("", "communication_data_type disable_python_gc data_types.grad_accum_dtype"),
    *_keys("optimizer", "type params.lr params.betas params.eps params.weight_decay"),
    *_keys("scheduler", "type params.total_num_steps params.cos_min_ratio"),
    *_keys("scheduler.params", "warmup_num_steps warmup_type warmup_min_lr warmup_max_lr warmup_min_ratio"),
    *_keys("bf16", "enabled check_grad_overflow"),
    *_keys("fp16", f"enabled auto_cast {_LOSS_SCALING}"),
    *_keys(_ZERO, "stage contiguous_gradients reduce_scatter reduce_bucket_size overlap_comm"),
    *_keys(_ZERO, "offload_optimizer.device offload_optimizer.pin_memory"),
}
_HONOURED_BELOW_STAGE_3 = _keys(
    _ZERO,
    "allgather_bucket_size use_multi_rank_bucket_allreduce round_robin_gradients retain_gpu_grad_partition_until_step",
)
_HONOURED_AT_STAGE_3 = {
    *_keys(_ZERO, _WITH_OR_WITHOUT_PREFIX),
    *(f"{_ZERO}.stage3_{name}" for name in _WITH_OR_WITHOUT_PREFIX.split()),
    *_keys(_ZERO, "offload_param.device offload_param.pin_memory sub_group_size leaf_module memory_efficient_linear"),
    *_keys(_ZERO, "override_module_apply log_trace_cache_warnings enable_sanity_checks"),
}

# These cannot change the update. The engine never sees them.
_IDLE = {
    *_keys("", "steps_per_print wall_clock_breakdown memory_breakdown dump_state log_level timers flops_profiler"),
    *_keys("", "tensorboard wandb csv_monitor comet comms_logger autotuning hybrid_engine vocabulary_size"),
    *_keys("", "activation_checkpointing checkpoint datastates_ckpt nebula aio dataloader_drop_last"),
    *_keys("", "managed_gradient_accumulation zero_allow_untested_optimizer zero_force_ds_cpu_optimizer"),
    *_keys("", "prescale_gradients gradient_predivide_factor disable_allgather sparse_gradients graph_harvesting"),
    *_keys("", "data_parallel_size seq_parallel_communication_data_type use_data_before_expert_parallelism"),
    *_keys("optimizer", "legacy_fusion params.torch_adam params.fused params.foreach params.set_grad_none"),
    *_keys("bf16", f"immediate_grad_update auto_cast {_LOSS_SCALING}"),
    *_keys(_ZERO, "allgather_partitions compute_grad_norm ignore_unused_parameters legacy_stage1 parameter_alignment"),
    *_keys(_ZERO, "gather_16bit_weights_on_model_save stage3_gather_16bit_weights_on_model_save"),
    *_keys(_ZERO, "stage3_gather_fp16_weights_on_model_save load_from_fp32_weights elastic_checkpoint"),
    *_keys(_ZERO, "pipeline_loading_checkpoint save_muon_momentum_buffer_in_memory cpu_offload_use_pin_memory"),
    *_keys(_ZERO, "zero_hpz_partition_size mics_shard_size mics_hierarchical_params_gather"),
    *_keys(f"{_ZERO}.offload_param", "nvme_path buffer_count buffer_size max_in_cpu"),
    *_keys(f"{_ZERO}.offload_optimizer", "nvme_path buffer_count pipeline_read pipeline_write fast_init"),
    *_keys(f"{_ZERO}.offload_optimizer", "cpuadam_cores_perc"),
}

# These are refused for their reason, unless they are turned off.
_REFUSED = {
    key: reason
    for reason, keys in {
        "shardtune splits a model by ZeRO alone, and stage 3 splits its weights": _keys(
            "", "tensor_parallel expert_parallel pipeline sequence_parallel_size elasticity"
        ),
        "--precision decides the types, and the optimiser works in fp32": {
            *_keys("", "amp torch_autocast fp16.fp16_master_weights_and_grads"),
            *_keys("bf16", "bf16_master_weights_and_grads bf16_optimizer_states"),
            *_keys("data_types", "param_dtype buffer_dtype keep_in_fp32_modules"),
            "optimizer.params.fp32_optimizer_states",
        },
        "shardtune does not train with quantised or pruned weights or gradients": {
            *_keys("", "quantization weight_quantization quantize_training compression_training eigenvalue"),
            *_keys(_ZERO, "zero_quantized_weights zero_quantized_nontrainable_weights zero_quantized_gradients"),
            f"{_ZERO}.zeropp_loco_param",
        },
        "shardtune trains with plain AdamW, on the mean of the ranks' gradients": {
            *_keys("optimizer.params", "adam_w_mode bias_correction amsgrad maximize"),
            *_keys(_ZERO, "zenflow reflow offload_optimizer.super_offload offload_optimizer.ratio"),
            "gradient_allreduce_op",
        },
        "shardtune runs whole samples through the whole model": _keys(
            "", "data_efficiency curriculum_learning progressive_layer_drop sparse_attention"
        ),
        "shardtune chooses its own kernels; see --compile and --tf32": {"compile", "deterministic_mode"},
        "gradient_clipping, at the top level, does that": {"optimizer.params.max_grad_norm"},
        "a schedule goes on from a checkpoint; see --resume": {"scheduler.params.last_batch_iteration"},
    }.items()
    for key in keys
}
_OFF_AT = {
    **dict.fromkeys(_keys("optimizer.params", "adam_w_mode bias_correction fp32_optimizer_states"), True),
    f"{_ZERO}.offload_optimizer.ratio": 1,
    "gradient_allreduce_op": "mean",
    "scheduler.params.last_batch_iteration": -1,
}

KNOWN = {*_BLOCKS, *_HONOURED, *_HONOURED_BELOW_STAGE_3, *_HONOURED_AT_STAGE_3, *_IDLE, *_REFUSED}


@dataclass
class Sieve:
    """Lets the honoured keys through, and keeps account of the others."""

    stage: int
    idle: list[str] = field(default_factory=list)
    refused: dict[str, str] = field(default_factory=dict)
    """A key -> why."""

    def sift(self, block: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
        kept = dict[str, Any]()
        for name, value in block.items():
            key = f"{prefix}{name}"
            if str(name).lower().startswith(("_", "#", "/", "comment")):
                self.idle.append(key)
            elif key in _BLOCKS and isinstance(value, dict):
                kept[name] = self.sift(value, f"{key}.")
            elif key in _BLOCKS:
                if not _is_off(key, value):
                    self.refused[key] = f"it must be an object, and not {shortened(value)}."
            elif self._honours(key, value):
                kept[name] = value
            elif key in _REFUSED and not _is_off(key, value):
                self.refused[key] = f"{_REFUSED[key]}. Remove the key."
            elif key not in KNOWN and (nearest := suggestion(str(name), names_in(prefix))):
                self.refused[key] = f"there is no such key.{nearest}"
            else:
                self.idle.append(key)
        return kept

    def _honours(self, key: str, value: Any) -> bool:
        if key == f"{_ZERO}.overlap_comm" and value is True:
            return self.stage > 1
        if key.startswith(f"{_ZERO}.") and key not in KNOWN:  # DeepSpeed checks this block itself
            return True
        return key in _HONOURED or key in (_HONOURED_AT_STAGE_3 if self.stage == 3 else _HONOURED_BELOW_STAGE_3)


def names_in(prefix: str) -> set[str]:
    """What may follow `prefix` in a key."""
    return {key.removeprefix(prefix).partition(".")[0] for key in KNOWN if key.startswith(prefix)}


def _is_off(key: str, value: Any) -> bool:
    if isinstance(value, dict):
        switches = {"enabled": value["enabled"]} if "enabled" in value else value
        return all(_is_off(str(name), each) for name, each in switches.items())
    is_single = key.endswith(("_size", "stages")) and value == 1
    return is_single or value in (None, _OFF_AT.get(key, False))
