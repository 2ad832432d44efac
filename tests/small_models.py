"""A small random model of any type in transformers: its default config, shrunk, with its distinctive options on."""

import copy
import dataclasses

import torch
import transformers

VOCABULARY = 258
POSITIONS = 160
WINDOW = 24

# A field with one of these names gets the value, unless its default is None: then the config derives it.
_SIZES = {
    1: """first_k_dense_replace num_dense_layers n_input_layers n_output_layers index_local_blocks depth
        num_random_blocks moe_num_shared_experts""",
    2: """num_key_value_heads swa_num_key_value_heads num_kv_heads num_experts_per_tok num_experts_per_token moe_k
        moe_topk moe_top_k linear_num_key_heads n_groups o_groups heads_per_ngram split_ngram_parts n_recurrent_layers
        num_layers_per_stack zero_expert_num kv_n_heads index_topk_blocks n_layers_per_attn_res_block""",
    4: """num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_decoder_layers num_blocks
        num_encoder_layers num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads
        encoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads swa_num_attention_heads
        linear_num_heads linear_num_value_heads index_num_heads index_compression index_num_sink_tokens""",
    8: """num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads mamba_num_heads rotary_dim
        qk_rope_head_dim index_block_size index_num_local_tokens block_size adapter_rank d_rel time_step_rank""",
    16: """head_dim d_head dim_head kv_channels attention_head_size swa_head_dim linear_head_dim linear_key_head_dim
        linear_value_head_dim qk_nope_head_dim v_head_dim mamba_d_state ssm_state_size state_size mamba_head_dim
        chunk_size mamba_chunk_size index_head_dim indexer_head_dim query_pre_attn_scalar local_attn_chunk_length
        lsh_attn_chunk_length global_head_dim""",
    WINDOW: """sliding_window sliding_window_size window_size attention_window_size attention_chunk_size
        keep_window_size local_attention_window_len index_topk indexer_budget floor_scale log_scaling_n_floor""",
    32: """kv_lora_rank q_lora_rank o_lora_rank hc_lowrank laurel_rank loop_gate_rank hidden_size_per_layer_input
        router_hidden_size moe_intermediate_size expert_ffn_hidden_size prompt_mid_dim block_multiple_of
        index_n_heads indexer_n_heads""",
    48: "local_attention rel_extent index_pool_size",
    64: """hidden_size d_model n_embd emb_dim embedding_dim embedding_size input_embedding_size output_embedding_size
        out_hidden_size pronunciation_embed_dim shape_embed_dim dim_model_base""",
    96: """intermediate_size intermediate_size_mlp ffn_dim ffn_hidden_size decoder_ffn_dim encoder_ffn_dim d_inner dff
        dim_ff feed_forward_size dense_intermediate_size first_dense_intermediate_size mlp_only_intermediate_size
        shared_intermediate_size shared_expert_intermediate_size shared_experts_intermediate_size
        moe_shared_expert_intermediate_size""",
    128: "mamba_d_ssm",
    POSITIONS: "max_position_embeddings n_positions n_ctx max_seq_len max_target_positions context_length",
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    500: "ngram_vocab_size_base encoder_hash_byte_group_vocab",
}
SIZES = {name: size for size, names in _SIZES.items() for name in names.split()} | dict(n_group=2, topk_group=1)
_ALWAYS = dict(is_decoder=True, is_encoder_decoder=False)

_EXPERTS = dict(n_routed_experts=8, num_experts_per_tok=2, n_shared_experts=1)
_ALTERNATING = dict(layer_types=["sliding_attention", "full_attention"] * 2)
_LINEAR = dict(layer_types=["linear_attention", "full_attention"] * 2)
_WINDOWS = dict(use_sliding_window=True, sliding_window=WINDOW, max_window_layers=2)
_SHARED_KV = _ALTERNATING | dict(num_kv_shared_layers=2)
_GEMMA4 = _SHARED_KV | dict(global_head_dim=32, final_logit_softcapping=3.0)
_INKLING = dict(layer_types=["hybrid_sliding", "hybrid"] * 2, unpadded_vocab_size=VOCABULARY - 8)
_QWEN4 = dict(ple_layer_ids=[2], eos_token_id=1, indexer_budget=WINDOW, indexer_compress_ratio=4)
_QWEN4 |= dict(indexer_n_heads=32, ple_embed_dim=128, indexer_kv_heads=1, indexer_head_dim=16)
_ZAMBA = dict(layers_block_type=["linear_attention", "hybrid"] * 2)
_IMAGE_TOKENS = dict(vocabulary_map={"<image>": 257, "<|visual token 000000|>": 256, "IMGIMGAZ": 255})
_VQGAN = dict(base_channels=32, channel_multiplier=[1, 1], attn_resolutions=[])
_BLT = dict(hidden_size_global=64)
_ROPE = dict(rope_type="default", rope_theta=10000.0)
_MROPE = dict(rope_parameters=_ROPE | dict(mrope_section=[2, 3, 3], partial_rotary_factor=1.0))
_MOLMO = dict(
    adapter_config=dict(vision_feature_layer=[2, 1], hidden_size=64, intermediate_size=96, text_hidden_size=64)
)
# By the model_type of a config or of a part of it.
OPTIONS = {
    "apertus1p5_text": dict(output_vocab_size=VOCABULARY - 8),
    "bailing_hybrid": _LINEAR | dict(head_dim=16),
    "bamba": dict(attn_layer_indices=[1, 3]),
    "blt_local_decoder": _BLT,
    "blt_local_encoder": _BLT,
    "chameleon": _IMAGE_TOKENS,
    "chameleon_vqgan": _VQGAN,
    "cohere_compass_text": _ALTERNATING
    | dict(rope_parameters=dict.fromkeys(_ALTERNATING["layer_types"], _ROPE | dict(mrope_section=[3, 3, 2]))),
    "dbrx": dict(attn_config=dict(kv_n_heads=2, rope_theta=10000.0, clip_qkv=2.0)),
    "deepseek_v2": _EXPERTS,
    "deepseek_v4": dict(
        head_dim=32,
        num_key_value_heads=1,
        partial_rotary_factor=0.25,
        index_topk=6,
        compress_rates=dict(compressed_sparse_attention=4, heavily_compressed_attention=32),
    ),
    "dots3_note_audio_encoder": dict(adapter_input_size=64, adapter_out_dim=64, downsample_hidden_size=8),
    "dots3_note_vision_encoder": dict(mlp_layer_types=["dense"] * 4, adapter_in_dim=64, adapter_out_dim=64),
    "dots1": _EXPERTS,
    "emu3": _IMAGE_TOKENS,
    "emu3_vqgan": _VQGAN,
    "falcon": dict(alibi=True, multi_query=False, num_kv_heads=4),
    "gemma2": dict(attn_logit_softcapping=2.0),
    "gemma3_text": _ALTERNATING,
    "gemma3n_text": _SHARED_KV,
    "gemma4_text": _GEMMA4 | dict(enable_moe_block=True, num_experts=8, top_k_experts=2, moe_intermediate_size=32),
    "gemma4_unified_text": _GEMMA4,
    "glm4v_moe_text": _MROPE,
    "glm4v_text": _MROPE,
    "glm5_next_text": dict(index_kpool=4),
    "glm_ocr_text": _MROPE,
    "gpt_neo": dict(attention_types=[[["global", "local"], 2]]),
    "granitemoehybrid": _LINEAR,
    "hunyuan_v1_dense": dict(head_dim=16),
    "hunyuan_v1_moe": dict(head_dim=16),
    "inkling2_loop_text": _INKLING | dict(loop_layer_index_start=2, loop_layer_index_end=4),
    "inkling2_text": _INKLING,
    "inkling2_vision": dict(text_hidden_size=64),
    "inkling_text": _INKLING | dict(log_scaling_n_floor=WINDOW),
    "jamba": dict(attn_layer_offset=1, attn_layer_period=2),
    "kimi_linear": _LINEAR,
    "kolibri1": _ALTERNATING,
    "kolibri1_1": dict(layer_types=["sliding_attention", *["indexed_attention"] * 3], index_num_heads=2),
    "lfm2": dict(full_attn_idxs=[1, 3]),
    "lfm2_moe": dict(layer_types=["conv", "full_attention"] * 2),
    "lfm3": dict(layer_types=["conv", "sliding_attention", "full_attention", "conv"]),
    "longcat_flash": dict(head_dim=8),
    "mamba2": dict(num_heads=8),
    "minimax_m3_vl_text": dict(layer_types=["full_attention", "indexed_attention"] * 2, index_n_heads=2),
    "ministral": dict(head_dim=16),
    "molmo2": _MOLMO,
    "molmo3": _MOLMO,
    "nemotron": dict(num_key_value_heads=2),
    "paddleocr_vl_text": _MROPE,
    "phi3": dict(sliding_window=WINDOW),
    "phimoe": dict(sliding_window=WINDOW),
    "prophetnet": dict(pad_token_id=0),
    "qwen2": _WINDOWS,
    "qwen2_5_vl_text": _MROPE,
    "qwen2_moe": _WINDOWS,
    "qwen2_vl_text": _MROPE,
    "qwen3": _WINDOWS,
    "qwen3_moe": dict(use_sliding_window=True, sliding_window=WINDOW),
    "qwen4_exp_text": _QWEN4,
    "qwen4_moe_text": _QWEN4,
    "reformer": dict(axial_pos_embds_dim=[32, 32], axial_pos_shape=[16, 16], hash_seed=0, num_buckets=4),
    "rwkv": dict(rescale_every=2),
    "smollm3": dict(use_sliding_window=True, sliding_window=WINDOW),
    "starcoder2": dict(sliding_window=WINDOW),
    "step3p5": dict(sliding_window=WINDOW),
    "unlimited_ocr_text": dict(num_key_value_heads=4),
    "xlm": dict(causal=True),
    "xlstm": dict(hidden_size=128, embedding_dim=128),
    "xmod": dict(default_language="en_XX"),
    "zamba": _ZAMBA,
    # transformers holds the time step above its minimum in a prefill, and not in a decode.
    "zamba2": _ZAMBA | dict(use_shared_attention_adapter=True, use_mem_rope=True, time_step_min=1e-9),
    "zaya": dict(num_experts_per_tok=1),
}


def _small_fields(kind, default):
    fields = {}
    for field in dataclasses.fields(kind):
        name = field.name
        if name in SIZES and isinstance(field.default, int) and field.default > 0:
            fields[name] = SIZES[name]
        elif name in _ALWAYS:
            fields[name] = _ALWAYS[name]
        elif name.endswith(("_token_id", "_token_index")) and field.default is not None:
            is_text = name.startswith(("pad", "bos", "eos", "decoder_start"))
            fields[name] = 1 if is_text else VOCABULARY - 1
    if "kv_lora_rank" in fields:  # latent attention has as many keys as queries, and derives its head_dim
        fields |= dict(num_key_value_heads=4)
        fields.pop("head_dim", None)
    for name in kind.sub_configs:
        if (part := getattr(default, name, None)) is not None:
            fields[name] = _small_fields(type(part), part) | dict(model_type=part.model_type)
    return fields | copy.deepcopy(OPTIONS.get(kind.model_type, {}))


def small_config(model_type, **fields):
    kind = transformers.CONFIG_MAPPING[model_type]
    return kind(**_small_fields(kind, kind() if kind.sub_configs else None) | fields)


def auto_class(config):
    """A model that also sees is published whole."""
    sees = config.sub_configs and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    is_causal_lm = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return transformers.AutoModelForCausalLM if is_causal_lm and not sees else transformers.AutoModelForImageTextToText


def small_model(model_type, **fields):
    """Every weight matters to its logits, also one that transformers starts at zero. Its attention is the plain one."""
    config = small_config(model_type, **fields)
    torch.manual_seed(0)
    model = auto_class(config).from_config(config, attn_implementation="eager", dtype=torch.float32)
    for name, weight in model.state_dict(keep_vars=True).items():
        is_learned = isinstance(weight, torch.nn.Parameter) or not weight.any()
        weight = weight.data
        if name.endswith("tid2eid"):  # each token's experts
            weight.copy_(torch.rand(len(weight), 8).argsort()[:, : weight.shape[1]])
        elif not is_learned or not weight.is_floating_point():
            continue
        elif weight.squeeze().ndim > 1:
            weight.normal_(0, weight.shape[-1] ** -0.5)
        else:
            weight.add_(torch.randn_like(weight) * torch.where(weight == 0, 1, weight), alpha=0.2)
    return model.eval()
