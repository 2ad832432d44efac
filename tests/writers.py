"""Writes a transformers model in other formats, from their specifications."""

import json
import re

import gguf
import torch
from safetensors.torch import save_file

GGUF_FAMILIES = {
    "llama": dict(
        rope_parameters=dict(rope_type="llama3", rope_theta=5e3, factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)
        | dict(original_max_position_embeddings=64)
    ),
    "qwen2": dict(tie_word_embeddings=True),
    "qwen3": dict(head_dim=32),
    "qwen3_moe": dict(num_experts=4, num_experts_per_tok=4, moe_intermediate_size=32, norm_topk_prob=True),
    "gemma3_text": dict(sliding_window=9, num_hidden_layers=6, head_dim=32, query_pre_attn_scalar=32),
    "phi3": dict(original_max_position_embeddings=2048),
}


def _packed(codes, bits):
    """Along the last axis, lowest bits first."""
    words = (codes.long().unflatten(-1, (-1, 32 // bits)) << torch.arange(0, 32, bits)).sum(-1)
    return words.int().contiguous()


def write_quantized(model, folder, kind, bits=4, size=32, shuffled=False, name="model.safetensors"):
    """`kind` is gptq, gptq_v2, awq or compressed. The model's weights become what the file means."""
    tensors, source = (
        {key: value.clone() for key, value in model.state_dict().items()},
        torch.Generator().manual_seed(0),
    )
    for module, linear in model.named_modules():
        if module.endswith("_proj"):
            weight, top = tensors.pop(f"{module}.weight"), 2**bits - 1
            outputs, inputs = weight.shape
            groups = (
                torch.randperm(inputs, generator=source.manual_seed(inputs)) if shuffled else torch.arange(inputs)
            ) // size
            scales = ((1 + torch.rand(outputs, inputs // size, generator=source)) * 4 * weight.std() / top).half()
            zeros = torch.randint(top // 2 - 1, top // 2 + 3, scales.shape, generator=source)
            codes = ((weight / scales[:, groups]).round() + zeros[:, groups]).clamp(0, top)
            linear.weight.data = (codes - zeros[:, groups]) * scales[:, groups].float()
            if kind == "compressed":
                parts = dict(
                    weight_packed=_packed(codes, bits), weight_scale=scales, weight_shape=torch.tensor(weight.shape)
                )
                parts |= dict(
                    weight_zero_point=_packed(zeros.T, bits).T, **{"weight_g_idx": groups.int()} if shuffled else {}
                )
            elif kind == "awq":
                order = torch.arange(outputs).view(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten()
                parts = dict(qweight=_packed(codes[order].T, 4), qzeros=_packed(zeros[order].T, 4), scales=scales.T)
            else:
                parts = dict(
                    qweight=_packed(codes, bits).T, qzeros=_packed(zeros.T - int(kind == "gptq"), bits), scales=scales.T
                )
                parts |= dict(bias=torch.zeros(outputs), **{"g_idx": groups.int()} if shuffled else {})
            tensors |= {f"{module}.{part}": tensor.contiguous() for part, tensor in parts.items()}
    folder.mkdir(exist_ok=True)
    (torch.save if name.endswith(".pt") else save_file)(tensors, folder / name)
    configs = {
        "gptq_v2": dict(quant_method="gptq", checkpoint_format="gptq_v2"),
        "awq": dict(quant_method="awq", version="GEMM"),
        "compressed": dict(quant_method="compressed-tensors", format="pack-quantized"),
    }
    own = {"quantization_config": configs[kind]} if kind in configs else {}
    (folder / "config.json").write_text(json.dumps(model.config.to_dict() | own))
    return folder


def _neighbours(weight, dim):
    return weight.unflatten(0, (-1, 2, dim // 2)).transpose(1, 2).flatten(0, 2)


def write_meta(model, folder, shards, table_axis=1, **params):
    config, pieces = model.config, [{} for _ in range(shards)]
    names = {"self_attn": "attention", "mlp": "feed_forward", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
    names |= {"input_layernorm": "attention_norm", "post_attention_layernorm": "ffn_norm", "lm_head": "output"}
    names |= {"embed_tokens": "tok_embeddings", **{f"{letter}_proj": f"w{letter}" for letter in "qkvo"}}
    for name, weight in model.state_dict().items():
        name = ".".join(names.get(word, word) for word in name.removeprefix("model.").split("."))
        weight = _neighbours(weight, config.head_dim) if re.search(r"\.w[qk]", name) else weight
        axis = table_axis if "tok_" in name else int(bool(re.search(r"\.w[o2]", name)))
        for piece, part in zip(
            pieces, weight.chunk(shards, axis) if weight.dim() == 2 else [weight] * shards, strict=True
        ):
            piece[name] = part.clone()
    folder.mkdir(exist_ok=True)
    for number, piece in enumerate(pieces):
        torch.save(piece | {"rope.freqs": torch.ones(3)}, folder / f"consolidated.{number:02}.pth")
    sizes = dict(dim=config.hidden_size, n_layers=config.num_hidden_layers, n_heads=config.num_attention_heads)
    sizes |= dict(n_kv_heads=config.num_key_value_heads, norm_eps=config.rms_norm_eps, vocab_size=-1, multiple_of=32)
    (folder / "params.json").write_text(json.dumps(sizes | params))
    return folder


def write_gguf(model, tokenizer, file, kind="F32", pre="smollm", scores=None):
    """As llama.cpp's converter lays it out. With `scores`, the tokenizer is SentencePiece's."""
    config, family = model.config, model.config.model_type.replace("_text", "").replace("_", "")
    writer, rotary = gguf.GGUFWriter(file, family), config.rope_parameters.get("full_attention", config.rope_parameters)
    dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(dim)
    writer.add_value_length(dim)
    writer.add_rope_freq_base(rotary["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    if getattr(config, "sliding_window", None):
        writer.add_sliding_window(config.sliding_window)
    if family == "qwen3moe":
        writer.add_expert_count(config.num_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)
    if rotary["rope_type"] == "llama3":
        plain = 1 / rotary["rope_theta"] ** (torch.arange(0, dim, 2) / dim)
        writer.add_tensor("rope_freqs.weight", (plain / model.model.rotary_emb.inv_freq).numpy())

    tokens, types = tokenizer.convert_ids_to_tokens(range(len(tokenizer))), gguf.TokenType
    writer.add_token_list(tokens)
    special = {token.content for token in tokenizer.added_tokens_decoder.values()}
    writer.add_token_types(
        [types.CONTROL if t in special else types.BYTE if t.startswith("<0x") else types.NORMAL for t in tokens]
    )
    writer.add_tokenizer_model("llama" if scores else "gpt2")
    if scores:
        writer.add_token_scores(scores)
        writer.add_bos_token_id(tokenizer.bos_token_id)
    else:
        writer.add_tokenizer_pre(pre)
        writer.add_token_scores([0.0] * len(tokens))  # transformers wants them where there is no merge
        writer.add_token_merges(
            [" ".join(pair) for pair in json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]]
        )
    writer.add_eos_token_id(tokenizer.eos_token_id)
    writer.add_chat_template(tokenizer.chat_template)

    architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == family)
    names, weights = gguf.get_tensor_name_map(architecture, config.num_hidden_layers), {}
    for name, weight in model.named_parameters():
        if "experts.gate_up" in name:
            weights |= dict(
                zip((name.replace("gate_up", part) for part in ("gate", "up")), weight.data.chunk(2, 1), strict=True)
            )
        else:
            weights[name] = weight.data
    for name, weight in weights.items():
        weight = _neighbours(weight, dim) if family == "llama" and re.search("[qk]_proj", name) else weight
        weight = weight + 1 if family == "gemma3" and "norm" in name else weight
        own = gguf.GGMLQuantizationType[kind if weight.dim() > 1 else "F32"]
        name = names.get_name(name if "." in name[-7:] else f"{name}.weight", try_suffixes=(".weight", ".bias"))
        writer.add_tensor(name, gguf.quantize(weight.float().contiguous().numpy(), own), raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file
