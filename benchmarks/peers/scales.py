"""The sizes of the models and steps on a GPU and on CPU, and the settings that each side is tried at."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Scale:
    name: str
    precision: str
    qwen3: dict[str, int]
    teacher: dict[str, int]
    """Where its shape differs from that."""
    families: dict[str, dict[str, Any]]
    """The shapes of the models whose trees are held against their own padded rows."""
    qwen3_moe: dict[str, int]
    gpt2: dict[str, int]
    smolvlm: dict[str, int]
    """What differs from SmolVLM-256M, and the tiles along a picture's edge."""
    samples: dict[str, int]
    totals: tuple[int, ...]
    """Samples in a step. The targets are for the first."""
    tokens_a_step: int
    warm_steps: int
    timed_steps: int
    timed_steps_if_shared: int
    """Steps that share context are several times shorter, so more of them are timed."""
    dialogue_batch_sizes: tuple[int, ...]
    padded_batch_sizes: tuple[int, ...]
    token_batch_sizes: tuple[int, ...]
    trl: dict[str, dict[str, Any]]
    """Each side's likeliest setting comes first."""
    trl_dpo: dict[str, dict[str, Any]]
    trl_gkd: dict[str, dict[str, Any]]
    trl_grpo: dict[str, dict[str, Any]]
    trl_pictures: dict[str, dict[str, Any]]
    targets: dict[str, float]
    shardtune: dict[str, str] = field(default_factory=dict)


def _packed(rows, length, **more):
    return {"packing": True, "per_device_train_batch_size": rows, "max_length": length, **more}


def _by_length(rows, **more):
    return {"train_sampling_strategy": "group_by_length", "per_device_train_batch_size": rows, **more}


def _precomputed(pairs, **more):
    return _by_length(pairs, precompute_ref_log_probs=True, **more)


def _flash(version, **model):
    """Where the flash-attn package is missing, transformers takes the kernel from the hub."""
    return {"padding_free": True, "model_init_kwargs": {"attn_implementation": f"flash_attention_{version}", **model}}


def _shape(width, mlp, heads, key_heads, vocabulary, kinds, **more):
    shape = {"hidden_size": width, "intermediate_size": mlp, "vocab_size": vocabulary}
    shape |= {"num_attention_heads": heads, "num_key_value_heads": key_heads}
    return shape | {"num_hidden_layers": len(kinds), "layer_types": kinds} | more


def _mixture(width, expert_width, heads, key_heads, vocabulary, experts, chosen):
    shape = {"hidden_size": width, "moe_intermediate_size": expert_width, "vocab_size": vocabulary}
    shape |= {"num_attention_heads": heads, "num_key_value_heads": key_heads, "head_dim": width // 16}
    return shape | {"num_hidden_layers": 4, "num_experts": experts, "num_experts_per_tok": chosen}


def _delta_rule(heads, size):
    return {
        f"linear_{name}": value
        for part in ("key", "value")
        for name, value in ((f"num_{part}_heads", heads), (f"{part}_head_dim", size))
    }


def _replies(rows, **more):
    return {"per_device_train_batch_size": rows, **more}


def _chats(rows, **more):
    return {"per_device_train_batch_size": rows, "assistant_only_loss": True, **more}


_WORKERS = {"dataloader_num_workers": 12, "dataloader_prefetch_factor": 2}
_PAGED = {"use_transformers_continuous_batching": True}
_LIGER = {"use_liger_kernel": True}
_AGAINST_PADDED = {"qwen3_5": 3, "gpt_oss": 4, "lfm2": 4}
_OF_OTHER_WORK = {"dpo_last": 1.7, "dpo_turns": 5, "distill": 5, "grpo": 3, "pictures": 2}
_ON_TWO_RANKS = {"sequence_parallel": 0.8, "expert_parallel": 1}
_QWEN3_5 = [*["linear_attention"] * 3, "full_attention"]
_GPT_OSS = ["sliding_attention", "full_attention"]
_LFM2 = ["conv", "conv", "full_attention"]

GPU = Scale(
    name="gpu",
    precision="bf16",
    qwen3={"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 28, "vocab_size": 151_936}
    | {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128},
    teacher={"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "num_attention_heads": 32},  # 4B
    families={  # Qwen3.5-2B, two of gpt-oss-20b's 24 layers, and about LFM2-1.2B
        "qwen3_5_text": _shape(2048, 6144, 8, 2, 248_320, _QWEN3_5 * 6, head_dim=256, **_delta_rule(16, 128)),
        "gpt_oss": _shape(2880, 2880, 64, 8, 201_088, _GPT_OSS, head_dim=64, num_local_experts=32),
        "lfm2": _shape(2048, 12_288, 32, 8, 65_536, _LFM2 * 5),
    },
    qwen3_moe=_mixture(2048, 768, 32, 4, 151_936, experts=128, chosen=8),  # four of Qwen3-30B-A3B's 48 layers
    gpt2={"n_embd": 768, "n_layer": 12, "n_head": 12, "n_positions": 1024, "vocab_size": 50_257},
    smolvlm={"tower_layers": 12, "text_layers": 30, "vocab_size": 49_280, "tiles": 4},  # the real one
    samples={"expanded": 4096, "history": 4096, "agent": 1536, "continuation": 997, "short": 3584}
    | {"dpo_last": 997, "dpo_turns": 4096, "pictures": 2048},
    totals=(512, 64),
    tokens_a_step=524_288,
    warm_steps=6,
    timed_steps=6,
    timed_steps_if_shared=24,
    dialogue_batch_sizes=(4, 8),
    padded_batch_sizes=(16, 32),
    token_batch_sizes=(64, 32, 16),
    trl={
        "packed 4 x 2048, SDPA, Liger": _packed(4, 2048, **_LIGER),
        "packed 8 x 2048, FlashAttention 3, Liger": _packed(8, 2048, **_flash(3), **_LIGER),
        "packed 16 x 1024, SDPA, Liger": _packed(16, 1024, **_LIGER),
        "packed 8 x 2048, FlashAttention 2, Liger": _packed(8, 2048, **_flash(2), **_LIGER),
        "packed 8 x 2048, FlashAttention 3, hub kernels": _packed(8, 2048, **_flash(3, use_kernels=True)),
        "packed 8 x 2048, FlashAttention 3, compiled": _packed(8, 2048, **_flash(3), torch_compile=True),
        "packed 16 x 1024, SDPA, compiled": _packed(16, 1024, torch_compile=True),
        "16 of like length, SDPA, Liger": _by_length(16, **_LIGER),
    },
    trl_dpo={
        "8 of like length, reference first, SDPA, Liger": _precomputed(8, pad_to_multiple_of=32, **_LIGER),
        "16 of like length, reference first, SDPA, Liger": _precomputed(16, **_LIGER),
        "16 of like length, reference first, FlashAttention 3, Liger": _precomputed(
            16, model_init_kwargs=_flash(3)["model_init_kwargs"], **_LIGER
        ),
        "16 of like length, reference first, SDPA, compiled": _precomputed(16, torch_compile=True),
        "16 of like length, live reference, SDPA, Liger": _by_length(16, **_LIGER),
    },
    trl_gkd={  # its logits fill the GPU
        "8 of like length, SDPA, Liger": _by_length(8, **_LIGER),
        "16 of like length, SDPA, Liger": _by_length(16, **_LIGER),
        "8 of like length, SDPA, compiled": _by_length(8, torch_compile=True),
    },
    trl_grpo={
        "16 replies, SDPA, Liger": _replies(16, **_LIGER),
        "8 replies, SDPA": _replies(8),
        "16 replies, SDPA, Liger, continuous batching": _replies(16, **_LIGER, **_PAGED),
        "16 replies, SDPA, compiled, static cache": _replies(16, torch_compile=True, cache_implementation="static"),
    },
    trl_pictures={
        "8 chats, SDPA, 12 workers": _chats(8, **_WORKERS),
        "16 chats, SDPA, 12 workers": _chats(16, **_WORKERS),
        "8 chats, SDPA, 12 workers, compiled": _chats(8, torch_compile=True, **_WORKERS),
    },
    targets={"expanded": 10, "history": 1.5, "agent": 10, "continuation": 1.5, "tokens": 1.1, "zero3": 0.95}
    | _AGAINST_PADDED
    | _OF_OTHER_WORK
    | _ON_TWO_RANKS
    | {"qlora": 4},
)

# An eighth of Qwen3-1.7B's width, and a vocabulary that keeps the head's share of the work at 18%. With the whole
# vocabulary, so small a model would be a benchmark of the loss.
CPU = Scale(
    name="cpu",
    precision="fp32",
    qwen3={"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 6, "vocab_size": 4096}
    | {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64},
    teacher={"hidden_size": 384, "intermediate_size": 1152, "num_hidden_layers": 8, "num_attention_heads": 6},
    families={
        "qwen3_5_text": _shape(256, 768, 4, 1, 4096, _QWEN3_5, head_dim=64, **_delta_rule(4, 64)),
        "gpt_oss": _shape(256, 256, 6, 1, 4096, _GPT_OSS * 2, head_dim=64, num_local_experts=16),
        "lfm2": _shape(256, 1536, 4, 1, 4096, _LFM2 * 2),
    },
    qwen3_moe=_mixture(256, 96, 4, 1, 4096, experts=64, chosen=4),
    gpt2={"n_embd": 256, "n_layer": 4, "n_head": 4, "n_positions": 256, "vocab_size": 4096},
    smolvlm={"tower_layers": 2, "text_layers": 5, "vocab_size": 8192, "tiles": 4},  # a sixth of each part
    samples={"expanded": 192, "history": 192, "agent": 36, "continuation": 64, "short": 192}
    | {"dpo_last": 32, "dpo_turns": 128, "pictures": 8},
    totals=(64,),
    tokens_a_step=4096,
    warm_steps=1,
    timed_steps=1,
    timed_steps_if_shared=9,
    dialogue_batch_sizes=(4, 1),
    padded_batch_sizes=(4, 8),
    token_batch_sizes=(4, 16),
    trl={
        "4 of like length": _by_length(4),
        "4 of like length, compiled": _by_length(4, torch_compile=True),
        "packed 2 x 1024": _packed(2, 1024),
        "8 of like length": _by_length(8),
        "8 of like length, compiled": _by_length(8, torch_compile=True),
    },
    trl_dpo={
        "2 of like length, reference first": _precomputed(2),
        "1, reference first": _precomputed(1),
        "4 of like length, reference first": _precomputed(4),
        "2 of like length, live reference": _by_length(2),
        "2 of like length, reference first, compiled": _precomputed(2, torch_compile=True),
    },
    trl_gkd={f"{rows} of like length": _by_length(rows) for rows in (4, 1, 2)}
    | {"4 of like length, compiled": _by_length(4, torch_compile=True)},
    trl_grpo={
        "1 reply, static cache": _replies(1, cache_implementation="static"),
        "1 reply, static cache, compiled": _replies(1, cache_implementation="static", torch_compile=True),
        **{f"{rows} replies": _replies(rows) for rows in (1, 2, 8)},
        "2 replies, compiled": _replies(2, torch_compile=True),
        "2 replies, continuous batching": _replies(2, **_PAGED),
    },
    trl_pictures={"1 chat": _chats(1), "2 chats": _chats(2), "1 chat, compiled": _chats(1, torch_compile=True)},
    targets={"expanded": 6, "history": 1.2, "agent": 7, "continuation": 1.3, "tokens": 1.1, "zero3": 0.95}
    | _AGAINST_PADDED
    | _OF_OTHER_WORK
    | _ON_TWO_RANKS
    | {"qlora": 4},
    shardtune={"compile": "true"},
)
