"""Any of transformers' models, built tiny from its default config."""

import torch
from transformers import CONFIG_MAPPING, PreTrainedConfig

_LAYERS, _MOST_PARAMETERS = 4, 20_000_000
_SIZES = {
    32: "hidden_size d_model n_embd embed_dim emb_dim dim embedding_size word_embed_proj_dim input_embedding_size"
    " output_embedding_size lru_width out_hidden_size projection_dim attention_hidden_size embedding_dim"
    " mamba_d_ssm output_proj_dims",
    16: "intermediate_size ffn_dim d_ff n_inner dff dim_ff encoder_ffn_dim decoder_ffn_dim ffn_hidden_size d_inner"
    " moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp"
    " moe_shared_expert_intermediate_size dense_intermediate_size expert_ffn_hidden_size mlp_dim feed_forward_size"
    " head_dim d_head dim_head kv_channels swa_head_dim q_lora_rank kv_lora_rank o_lora_rank v_head_dim swa_v_head_dim"
    " qk_head_dim index_head_dim linear_key_head_dim linear_value_head_dim linear_head_dim global_head_dim"
    " mamba_d_head mamba_head_dim hidden_size_per_layer_input mamba_chunk_size chunk_size"
    " prefix_dense_intermediate_size",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state ssm_state_size state_size laurel_rank"
    " num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num router_hidden_size",
    6: "sliding_window attention_window_size window_size attention_chunk_size sliding_window_size",
    2: "num_attention_heads num_key_value_heads n_head n_heads num_heads attention_heads encoder_attention_heads"
    " decoder_attention_heads kv_n_heads num_kv_heads linear_num_key_heads linear_num_value_heads linear_num_heads"
    " index_n_heads num_experts_per_tok moe_topk moe_k moe_top_k top_k_experts swa_num_attention_heads"
    " swa_num_key_value_heads num_query_groups n_mamba_heads o_groups",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace depth encoder_layers num_shared_experts",
    0: "num_kv_shared_layers",
    _LAYERS: "num_hidden_layers n_layer n_layers num_layers decoder_layers num_blocks mamba_n_heads mamba_num_heads",
}
_SIZE_OF = {name: size for size, names in _SIZES.items() for name in names.split()}

_EXPERTS = {"num_experts_per_tok": 2, "n_routed_experts": 8, "n_shared_experts": 1}
_OWN = {
    "bamba": {"mamba_d_head": 16, "attn_layer_indices": [1]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    **{kind: {"head_dim": 16} for kind in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    **dict.fromkeys(("deepseek_v2", "dots1"), _EXPERTS),
    "bailing_hybrid": {
        "num_expert_group": 1,
        "num_experts_per_token": 2,
        "layer_types": ["linear_attention", "full_attention"] * 2,
    },
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1, "layer_types": None},
    "dots3_note_text": {"per_layer_config": None},
    "falcon_h1": {"mamba_d_head": 8},
    "granitemoehybrid": {"mamba_d_head": 16, "layer_types": ["linear_attention", "full_attention"] * 2},
    "kolibri1_1": {"index_layers": None, "index_num_heads": 1},
    "qwen4_exp_text": {"index_n_heads": 2, "index_kv_heads": 1, "index_head_dim": 16, "index_topk": 8},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_attention_heads": 4},
    "nemotron": {"num_key_value_heads": 2},
    "reformer": {"axial_pos_embds_dim": [16, 16]},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 64, "attention_head_dim": 32},
    "zamba2": {"attention_hidden_size": 64, "attention_head_dim": 32, "mamba_headdim": 32, "hybrid_layer_ids": [1, 3]},
}
"""What a type needs beyond these sizes."""
_ROPE_SECTIONS = {f"{kind}_text": [2, 3, 3] for kind in ("qwen2_vl", "qwen2_5_vl", "glm4v", "glm_ocr", "qwen2_5_omni")}
_ROPE_SECTIONS["glm4v_moe_text"] = [2, 1, 1]


def tiny_model(model_type, model_class, tokens):
    """Raises if the model cannot be built so, or its own forward pass fails."""
    default = CONFIG_MAPPING[model_type]()
    config = type(default)(**_shrunk(default, tokens))
    with torch.device("meta"):
        assert model_class._from_config(config).num_parameters() < _MOST_PARAMETERS, "it is not tiny"
    torch.manual_seed(0)
    model = model_class._from_config(config, dtype=torch.float32).eval()
    assert model(input_ids=torch.arange(3, 40)[None], use_cache=False).logits.isfinite().all()
    return model


def _shrunk(config, tokens):
    values = {name: value for name, value in config.to_dict().items() if name not in ("per_layer_config", "dtype")}
    layers = getattr(config, "num_hidden_layers", None)
    for name, value in values.items():
        if isinstance(inner := vars(config).get(name), PreTrainedConfig):
            values[name] = _shrunk(inner, tokens)
        elif name in _SIZE_OF and type(value) is int:
            values[name] = min(value, _SIZE_OF[name]) if name != "num_hidden_layers" else _LAYERS
        elif isinstance(value, list) and len(value) == layers and (layers > _LAYERS or name.endswith("types")):
            kinds = [each for index, each in enumerate(value) if each not in value[:index]]
            kinds = [min(each, _SIZE_OF[name]) for each in kinds] if name in _SIZE_OF else kinds
            values[name] = (kinds * _LAYERS)[:_LAYERS]
        elif (name.startswith("vocab_size") or name == "decoder_vocab_size") and type(value) is int:
            values[name] = tokens["vocab_size"]
        elif name.endswith(("token_id", "token_index")) and value is not None:
            values[name] = tokens.get(name, tokens["vocab_size"] - 1)
        elif name == "rope_parameters" and config.model_type in _ROPE_SECTIONS:
            values[name] = value | {"mrope_section": _ROPE_SECTIONS[config.model_type]}
        elif name == "is_decoder":
            values[name] = True
        elif name == "is_encoder_decoder":
            values[name] = False
    if "qk_rope_head_dim" in values and config.to_dict().get("head_dim") == config.qk_rope_head_dim:
        values["head_dim"] = values["qk_rope_head_dim"]
    return values | _OWN.get(config.model_type, {})
