"""A tiny model of each causal language model that the installed transformers has."""

import inspect

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

VOCABULARY = 160
KINDS = dict(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)

# Each size goes by several names.
_SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    32: "hidden_size d_model n_embd embed_dim emb_dim dim embedding_size word_embed_proj_dim "
    "input_embedding_size output_embedding_size attention_hidden_size lru_width embedding_dim "
    "hidden_size_global out_hidden_size mamba_d_ssm backbone_hidden_size",
    48: "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim d_ff dff n_inner d_inner dim_ff "
    "ffn_hidden_size intermediate_size_mlp dense_intermediate_size feed_forward_size "
    "shared_intermediate_size expert_ffn_hidden_size",
    16: "moe_intermediate_size shared_expert_intermediate_size moe_shared_expert_intermediate_size "
    "kv_lora_rank q_lora_rank o_lora_rank sliding_window attention_chunk_size window_size "
    "attention_window_size mamba_chunk_size chunk_size index_head_dim",
    8: "head_dim d_head dim_head kv_channels qk_rope_head_dim qk_nope_head_dim global_head_dim "
    "linear_key_head_dim linear_value_head_dim linear_head_dim mamba_d_state state_size "
    "ssm_state_size hidden_size_per_layer_input mamba_n_heads mamba_num_heads n_mamba_heads "
    "mamba_head_dim v_head_dim swa_head_dim index_topk",
    4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads "
    "encoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads "
    "attention_heads num_experts num_local_experts n_routed_experts moe_num_experts rotary_dim "
    "linear_num_key_heads linear_num_value_heads linear_num_heads index_n_heads zero_expert_num "
    "swa_num_attention_heads",
    2: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers depth "
    "num_decoder_layers num_encoder_layers num_blocks num_key_value_heads num_kv_heads kv_n_heads "
    "num_experts_per_tok moe_topk moe_top_k moe_k top_k_experts swa_num_key_value_heads o_groups",
    1: "n_group topk_group first_k_dense_replace mamba_n_groups n_groups",
    0: "num_kv_shared_layers pad_token_id bos_token_id eos_token_id",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}
_NO_ROUTER_LOSS = {"output_router_logits": False}
_SLOW_MAMBA = {"use_mamba_kernels": False}
_HYBRID = {"attention_hidden_size": 64, "attention_head_dim": 16, "num_key_value_heads": 4}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
# By the name of a configuration's class: what those sizes leave inconsistent. `...` is left out.
_SPECIAL = {
    "Blt": {"encoder_hash_byte_group_vocab": 64},
    "CohereCompassText": {
        "rope_parameters": {"full_attention": _ROPE | {"mrope_section": [1, 1, 2]}}
    },
    "Dbrx": _NO_ROUTER_LOSS
    | {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 32, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "Doge": _NO_ROUTER_LOSS,
    "Dots1": {"n_shared_experts": 1},
    "Fuyu": {"text_config": ...},
    "Gemma4Text": {"global_head_dim": 8, "per_layer_config": ...},
    "Gemma4UnifiedText": {"global_head_dim": 8, "per_layer_config": ...},
    "Git": {
        "vision_config": {
            "hidden_size": 32,
            "intermediate_size": 48,
            "num_hidden_layers": 1,
            "num_attention_heads": 4,
            "image_size": 32,
        }
    },
    "GPTNeo": {"attention_types": [[["global", "local"], 1]], "attention_layers": ...},
    "GraniteMoe": _NO_ROUTER_LOSS,
    "GraniteMoeHybrid": _NO_ROUTER_LOSS | {"layer_types": ["mamba", "attention"]},
    "GraniteMoeShared": _NO_ROUTER_LOSS,
    "GraniteMoeSWA": _NO_ROUTER_LOSS,
    "Jamba": _SLOW_MAMBA | {"attn_layer_period": 2, "attn_layer_offset": 1},
    "Lfm2Moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "Mamba2": {"num_heads": 8},
    "Mega": {"initializer_range": 0.02},
    "MllamaText": {"rope_scaling": _ROPE},
    "Moshi": {"audio_encoder_config": ..., "depth_decoder_config": ...},
    "MusicgenDecoder": {"num_codebooks": 1},
    "MusicgenMelodyDecoder": {"num_codebooks": 1},
    "Qwen4ExpText": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 8,
        "indexer_budget": 16,
        "indexer_compress_ratio": 4,
    },
    "Reformer": {
        "axial_pos_embds": False,
        "attn_layers": ["local"] * 2,
        "local_attn_chunk_length": 8,
    },
    "TransfoXL": {"cutoffs": [], "d_embed": 32, "div_val": 1},
    "Xmod": {"default_language": "en_XX"},
    "Zamba": _SLOW_MAMBA | _HYBRID | {"layers_block_type": ["hybrid"] * 2, "num_hidden_layers": 2},
    "Zamba2": _HYBRID,
    "Zaya": {"num_experts_per_tok": 1},
}


class UnbuildableError(Exception):
    """It needs a package that is not installed, takes no labels, or is broken without lean."""


def _settings(default):
    names = {*vars(default), *inspect.signature(type(default).__init__).parameters}
    names = {name for name in names if not isinstance(getattr(type(default), name, 0), property)}
    settings = {name: _SMALL[name] for name in names & _SMALL.keys()}
    if "qk_rope_head_dim" in names:
        settings["num_key_value_heads"] = 4
    special = _SPECIAL.get(type(default).__name__.removesuffix("Config"), {})
    for name in names - special.keys():
        value = vars(default).get(name)
        if isinstance(value, transformers.PretrainedConfig):
            settings[name] = type(value)(**_settings(value))
        elif isinstance(value, float) and ("drop" in name or "jitter" in name):
            settings[name] = 0.0
        elif name.endswith(("layer_types", "block_type")) and isinstance(value, list):
            kinds = list(dict.fromkeys(value))
            settings[name] = [kinds[0], kinds[-1]]
        elif name in ("is_decoder", "output_router_logits"):
            settings[name] = True
        elif name.endswith("softcapping") and value:
            settings[name] = 2.0
        elif name == "initializer_range":
            settings[name] = 0.15
    return {name: value for name, value in (settings | special).items() if value is not ...}


def build(kind, **options):
    model_class = getattr(transformers, KINDS[kind])
    if "labels" not in inspect.signature(model_class.forward).parameters:
        raise UnbuildableError("it takes no labels")
    config_class = model_class.config_class
    torch.manual_seed(0)
    try:
        return model_class(config_class(**_settings(config_class()) | options)).train()
    except (AttributeError, ImportError) as error:
        raise UnbuildableError(" ".join(str(error).split()[:5])) from None


def batch(model, is_padded, length=72):
    generator = torch.Generator().manual_seed(1)
    tokens = torch.randint(3, VOCABULARY, (2, length), generator=generator)
    mask = torch.ones_like(tokens)
    if is_padded:
        mask[0, :9] = mask[1, -20:] = 0
    inputs = {"input_ids": tokens, "attention_mask": mask}
    inputs["labels"] = tokens.masked_fill(mask == 0, -100)
    if model.config.model_type.startswith("musicgen"):
        inputs["labels"] = tokens[..., None]
    if model.config.model_type == "git":
        inputs["pixel_values"] = torch.rand(2, 3, 32, 32, generator=generator)
    inputs = {name: each.to(model.device) for name, each in inputs.items()}
    accepted = inspect.signature(
        getattr(model, "get_base_model", lambda: model)().forward
    ).parameters
    return {
        name: each for name, each in (inputs | {"use_cache": False}).items() if name in accepted
    }
