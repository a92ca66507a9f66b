"""Every name that is taken. docs/trainer.md is generated from this."""

from dataclasses import dataclass
from typing import Self

from shardtune.configs.trainer import meanings
from shardtune.configs.trainer.meanings import Meaning, is_on, word

_OFF = ("false", "0", "0.0", "", "{}")


@dataclass(frozen=True)
class Translation:
    names: str
    """Separated by spaces."""
    meaning: Meaning
    text: str

    @classmethod
    def rename(cls, names: str, setting: str, remark: str = "") -> Self:
        return cls(names, lambda value, said: {setting: value}, f"`--{setting}`{remark}")

    @classmethod
    def same(cls, name: str, text: str = "the same") -> Self:
        """It is a setting of ours too. As the Trainer's, it may be given as None."""
        return cls(name, lambda value, said: {name: value}, text)

    @classmethod
    def switch(cls, names: str, setting: str) -> Self:
        return cls(names, lambda value, said: {setting: is_on(value)}, f"`--{setting}`")

    @classmethod
    def opposite(cls, names: str, setting: str) -> Self:
        return cls(names, lambda value, said: {setting: not is_on(value)}, f"the opposite of `--{setting}`")


@dataclass(frozen=True)
class Restriction:
    """Names that would change training in a way that shardtune cannot, unless they have one of a few values."""

    names: str
    reason: str
    values: tuple[str, ...] = _OFF

    def meaning(self, value: object, said: object) -> dict[str, object]:
        if word(value) not in self.values:
            raise ValueError(self.reason)
        return {}


TRANSLATIONS = [
    Translation.rename("model_name_or_path", "model"),
    Translation("model_revision", meanings.revision, "`--revision`"),
    Translation.rename("tokenizer_name tokenizer_name_or_path", "tokenizer"),
    Translation.rename("chat_template_path", "chat_template", ", a Jinja file"),
    Translation(
        "dataset_name",
        meanings.dataset,
        "`--data hf:NAME` or `hf:FOLDER`, as `load_dataset` reads it. A file, or a folder of shards, is a path",
    ),
    Translation.rename("dataset_config dataset_config_name", "subset"),
    Translation.rename("dataset_train_split", "split"),
    Translation("dataset_test_split", meanings.test_split, "`--val_split`"),
    Translation.rename("dataset_text_field", "text_field"),
    Translation.rename("train_file train_dataset", "data"),
    Translation.rename("validation_file eval_dataset", "val_data"),
    Translation("validation_split_percentage", meanings.percentage, "`--val_ratio`, in per cent"),
    Translation.rename("max_train_samples", "max_samples", ", which limits the validation split too"),
    Translation("max_eval_samples", meanings.max_eval_samples, "Refused unless it equals `max_train_samples`"),
    Translation.rename("max_seq_length model_max_length", "max_length"),
    Translation.rename("data_seed", "seed"),
    Translation("truncation_mode", meanings.truncation, "Refused unless keep_end, or `max_length` is None"),
    Translation("packing_strategy", meanings.packing_strategy, "Refused unless bfd, or with `--task tokens`"),
    Translation("dataset_kwargs", meanings.dataset_options, "Refused unless all of them are false"),
    Translation(
        "per_device_train_batch_size per_gpu_train_batch_size",
        meanings.batch_size,
        "`--batch_size`. The total is this x `gradient_accumulation_steps` (default 1) x ranks. "
        "With `packing` it counts rows of `max_length` tokens: `--count_packed_rows`",
    ),
    Translation("accelerator_config", meanings.accelerator, "Refused if it sets `split_batches` or `num_steps`"),
    Translation("num_train_epochs", meanings.epochs, "`--max_epochs`, also a fraction. `max_steps` overrides it"),
    Translation("max_steps", meanings.max_steps, "the same; -1 for no limit"),
    Translation.rename("lr", "learning_rate"),
    Translation(
        "lr_scheduler_type",
        meanings.schedule,
        f"`--lr_schedule`, for {', '.join(meanings.SCHEDULES)}. constant has no warm-up. Others are refused",
    ),
    Translation(
        "lr_scheduler_kwargs",
        meanings.schedule_options,
        "`--min_lr` from `min_lr` or `min_lr_rate`, and `--warmup_start_lr` from `warmup_lr_rate`. For "
        "warmup_stable_decay: `--cooldown_steps` from `num_decay_steps`, `--cooldown_shape` from `decay_type`, both "
        "rates from `min_lr_ratio`, and `--decay_steps` from `num_stable_steps`",
    ),
    Translation("warmup_steps", meanings.warmup_steps, "the same; below 1, a share of the run"),
    Translation("warmup_ratio", meanings.warmup_ratio, "`--warmup_steps`, as a share of the run"),
    Translation("optim", meanings.optimizer, "Refused unless it is AdamW in 32 bits. For another, give `--optimizer`"),
    Translation.rename("adam_epsilon", "adam_eps"),
    Translation("bf16", meanings.half_precision("bf16"), "`--precision bf16`; false is fp32, unless `fp16` is true"),
    Translation("fp16", meanings.half_precision("fp16"), "`--precision fp16`"),
    Translation("dtype torch_dtype", meanings.dtype, "`--precision`, if nothing else decides it"),
    Translation(
        "bnb_4bit_compute_dtype",
        meanings.compute_dtype,
        "With `load_in_4bit`, the same as `dtype`. Layers in 4 bits compute in the run's `--precision`",
    ),
    Translation.switch("gradient_checkpointing", "activation_checkpointing"),
    Translation.switch("torch_compile", "compile"),
    Translation.rename("ddp_timeout", "stall_timeout"),
    Translation(
        "eval_strategy evaluation_strategy",
        meanings.eval_strategy,
        "steps: `--eval_interval` is `eval_steps`, else `logging_steps`. epoch: `--eval_interval 0`. "
        "no: `--val_ratio 0` too",
    ),
    Translation("do_eval", meanings.do_eval, "false is `--val_ratio 0`, unless there is an `eval_strategy`"),
    Translation(
        "eval_steps",
        meanings.eval_steps,
        "`--eval_interval`. For tokens, whole steps limit the tokens that are scored, and are the interval only "
        "with `eval_strategy steps`",
    ),
    Translation.rename("metric_for_best_model", "best_metric"),
    Translation.same("greater_is_better"),
    Translation("load_best_model_at_end", meanings.best_model, "Always so. False is refused in a run that validates"),
    Translation(
        "save_strategy",
        meanings.save_strategy,
        "steps: every `save_steps` (default 500). epoch: `--checkpoint_each_epoch`. no: `--save_checkpoints false`",
    ),
    Translation("save_steps", meanings.save_steps, "`--checkpoint_interval`; below 1, a share of the run"),
    Translation("save_total_limit", meanings.save_limit, "`--keep_checkpoints`; 0 keeps all"),
    Translation(
        "resume_from_checkpoint", meanings.resume, "`--resume`: true is auto, false is never, or one of our checkpoints"
    ),
    Translation("report_to", meanings.trackers, "`--use_wandb` and `--use_tensorboard`. Other trackers get nothing"),
    Translation.same("push_to_hub", "the same, once the run is finished"),
    *map(Translation.same, ("hub_model_id", "hub_revision", "hub_token")),
    Translation.same("hub_private_repo", "the same, but a new repository is private unless it is false"),
    Translation(
        "hub_strategy",
        meanings.hub_strategy,
        "end, which every_save also means here. With `push_to_hub`, the others are refused: see `--checkpoint_url`",
    ),
    Translation.rename("run_name", "wandb_run_name"),
    Translation(
        "loss_type", meanings.loss, "`--dpo_loss` or `--grpo_loss`, by `--objective`. Otherwise only nll or chunked_nll"
    ),
    Translation(
        "beta",
        meanings.beta,
        "`--dpo_beta` or `--grpo_beta`, by `--objective`. For distillation only 0, or with `--distill_on_policy` 1",
    ),
    Translation(
        "max_completion_length",
        meanings.completion_length,
        "`--max_new_tokens`, where replies are drawn. Otherwise refused, as a reply of the data is never cut",
    ),
    Translation.rename("num_generations_eval", "eval_num_samples", ", with an `--eval_temperature`"),
    Translation(
        "use_peft",
        meanings.use_peft,
        "`--use_lora`. Without targets it is `--lora_target_modules peft-default`: for Llama, q_proj and v_proj",
    ),
    Translation.rename("r", "lora_rank"),
    Translation(
        "lora_target_modules target_modules", meanings.target_modules, "`--lora_target_modules`, also with commas"
    ),
    Translation.rename("media_dir", "image_dir"),
    Translation.opposite("freeze_vision_tower", "train_vision_tower"),
    Translation.opposite("freeze_multi_modal_projector", "train_projector"),
]

RESTRICTIONS = [
    Restriction(
        "adafactor optim_args optim_target_modules", "shardtune trains with plain AdamW, or with your own --optimizer"
    ),
    Restriction("label_smoothing_factor neftune_noise_alpha", "the loss is plain cross-entropy, with no noise"),
    Restriction(
        "completion_only_loss assistant_only_loss", "shardtune trains on a dialogue's replies alone", ("true",)
    ),
    Restriction("use_vllm", "replies are drawn by the model that trains, and there is no vLLM or SGLang"),
    Restriction("vllm_structured_outputs_regex", "replies are drawn without constraints"),
    Restriction("cast_lm_head_to_fp32", "the head computes in the run's --precision, and the loss in fp32"),
    Restriction("generation_batch_size steps_per_generation", "a step draws its own replies; see --num_iterations"),
    Restriction("min_p generation_kwargs", "replies are drawn by --temperature, --top_p and --top_k alone"),
    Restriction("repetition_penalty", "replies are drawn by --temperature, --top_p and --top_k alone", ("1", "1.0")),
    Restriction("delta entropy_coef use_adaptive_entropy off_policy_mask_threshold", "GRPO's loss has no such term"),
    Restriction("top_entropy_quantile", "GRPO's loss takes every token of a reply", ("1", "1.0")),
    Restriction("importance_sampling_level", "GRPO's loss has a ratio for each token", ("token",)),
    Restriction("use_bias_correction_kl", "GRPO's KL is always weighted by its token's ratio", ("true",)),
    Restriction("multi_objective_aggregation", "rewards are summed, and then compared", ("sum_then_normalize",)),
    Restriction("label_smoothing", "TRL's sigmoid loss ignores it. For conservative DPO, give --dpo_label_smoothing"),
    Restriction("ld_alpha", "every token of a reply counts in full", ("1", "1.0")),
    Restriction("loss_weights", "there is one DPO loss, and --dpo_sft_weight", ("1", "1.0", "[1]", "[1.0]")),
    Restriction("f_divergence_type", "shardtune's DPO has no other divergence", ("reverse_kl",)),
    Restriction("use_weighting sync_ref_model", "pairs count alike, against the model that the run began with"),
    Restriction("full_determinism", "a GPU's kernels may sum in any order"),
    Restriction("env", "set the variables in the shell that starts the job"),
    Restriction("average_tokens_across_devices", "the loss is the mean over all ranks' tokens", ("true",)),
    Restriction("dataloader_drop_last ignore_data_skip", "an epoch has every example once, also over a resume"),
    Restriction(
        "train_sampling_strategy",
        "examples are shuffled; for tokens, see --shuffle",
        ("random", "group_by_length", "batch_rebalance"),
    ),
    Restriction("do_train", "to score a model without training it, use `shardtune eval`", ("true",)),
    Restriction("fsdp fsdp_config parallelism_config", "shardtune splits a model by ZeRO; see --deepspeed zero3"),
    Restriction("load_in_8bit", "of quantised weights, shardtune trains only on those of --load_in_4bit"),
    Restriction("config_name config_overrides model_init_kwargs", "the model is loaded as its own config says"),
    Restriction("datasets dataset_mixer dataset_mixture test_split_size", "name the data sets in --data"),
    Restriction(
        "use_qalora lora_bias rank_pattern alpha_pattern loftq_config layer_replication alora_invocation_tokens",
        "shardtune trains plain LoRA, DoRA or rsLoRA",
    ),
    Restriction("bias", "shardtune trains plain LoRA, DoRA or rsLoRA", ("none",)),
    Restriction("init_lora_weights", "shardtune trains plain LoRA, DoRA or rsLoRA", ("true",)),
    Restriction("peft_type", "shardtune trains plain LoRA, DoRA or rsLoRA", ("lora",)),
    Restriction("lora_task_type task_type", "LoRA is for causal language models", ("causal_lm",)),
    Restriction(
        "lora_target_parameters target_parameters exclude_modules layers_to_transform layers_pattern",
        "choose what is adapted by --lora_target_modules and --lora_experts",
    ),
    Restriction("freeze_language_model", "name the weights that stay as they are in --freeze"),
    Restriction(
        "image_max_pixels image_min_pixels",
        "the model's processor resizes pictures, so give it their size in --processor_kwargs",
    ),
]

IDLE = {
    "Every step is logged": """logging_steps logging_strategy logging_first_step logging_dir logging_nan_inf_filter
        log_level log_level_replica log_on_each_node disable_tqdm debug skip_memory_metrics include_tokens_per_second
        include_num_input_tokens_seen project trackio_space_id trackio_bucket_id trackio_static_space_id""",
    "A run is evaluated at its start and each epoch's end, and its best model is exported": """do_predict
        per_device_eval_batch_size per_gpu_eval_batch_size eval_delay eval_on_start eval_packing
        eval_accumulation_steps eval_do_concat_batches eval_use_gather_object batch_eval_metrics prediction_loss_only
        include_for_metrics include_inputs_for_metrics bf16_full_eval fp16_full_eval""",
    "A checkpoint is always whole, and a run is never overwritten": """overwrite_output_dir save_only_model
        save_safetensors save_on_each_node enable_jit_checkpoint restore_callback_states_from_checkpoint""",
    "The model is pushed once, when the run is finished": "hub_always_push",
    "`hf auth login` or `HF_TOKEN` gives the token for downloads": "token use_auth_token",
    "The launcher and the environment decide the devices": """local_rank use_cpu no_cuda
        ddp_backend ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers ddp_static_graph
        ignore_bias_buffers""",
    "rollouts.jsonl has every reply": """log_completions num_completions_to_print log_unique_prompts log_multimodal
        log_completions_hub_repo""",
    "They belong to vLLM, which is refused": """vllm_mode vllm_gpu_memory_utilization vllm_tensor_parallel_size
        vllm_model_impl vllm_enable_sleep_mode vllm_max_model_length vllm_server_base_url vllm_server_host
        vllm_server_port vllm_server_timeout vllm_group_port vllm_importance_sampling_correction
        vllm_importance_sampling_mode vllm_importance_sampling_clip_max vllm_importance_sampling_clip_min
        vllm_importance_sampling_cap""",
    "They belong to kinds of GRPO that are refused": """sapo_temperature_neg sapo_temperature_pos vespo_k_pos
        vespo_lambda_pos vespo_k_neg vespo_lambda_neg entropy_coef_min entropy_coef_max entropy_coef_delta
        entropy_target""",
    "shardtune has one way to draw replies": """ds3_gather_for_generation cache_implementation use_transformers_paged
        use_transformers_continuous_batching transformers_continuous_batching_config""",
    "DPO's reference is always computed first": "precompute_ref_log_probs precompute_ref_batch_size",
    "They belong to kinds of DPO that are refused": """f_alpha_divergence_coef discopop_tau ref_model_mixup_alpha
        ref_model_sync_steps""",
    "shardtune chooses its own kernels": """attn_implementation use_liger_kernel liger_kernel_config use_liger
        use_flash_attention_2 use_flash_attn
        use_cache torch_compile_backend torch_compile_mode torch_empty_cache_steps gradient_checkpointing_kwargs
        activation_checkpointing_kwargs activation_offloading auto_find_batch_size low_cpu_mem_usage
        half_precision_backend fp16_opt_level bnb_4bit_quant_storage""",
    "shardtune prepares, cuts and batches the data itself": """dataloader_num_workers dataloader_pin_memory
        dataloader_persistent_workers dataloader_prefetch_factor dataloader_multiprocessing_context dataloader_in_order
        dataset_num_proc preprocessing_num_workers dataset_streaming streaming shuffle_dataset
        overwrite_cache remove_unused_columns label_names group_by_length length_column_name
        padding_free pad_to_multiple_of pad_token use_fast_tokenizer""",
}

_TAKEN: list[Translation | Restriction] = [*TRANSLATIONS, *RESTRICTIONS]
MEANINGS: dict[str, Meaning] = {
    **{name: lambda value, said: None for names in IDLE.values() for name in names.split()},
    **{name: each.meaning for each in _TAKEN for name in each.names.split()},
}
HONOURED = [name for each in TRANSLATIONS for name in each.names.split()]
"""The names to suggest for a misspelt one. The others would be refused, or do nothing."""
