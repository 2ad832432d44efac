"""Writes a transformers model in other formats, from their specifications."""

import json
import re

import gguf
import torch
from gguf_layouts import Layout, interleave_rope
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
QUANTIZATION_CONFIGS = {  # the GPTQ checkpoints of 2023 have none
    "gptq_v2": dict(quant_method="gptq", checkpoint_format="gptq_v2"),
    "awq": dict(quant_method="awq", version="GEMM"),
    "compressed": dict(quant_method="compressed-tensors", format="pack-quantized"),
}


def _packed(codes, bits):
    """Packs codes into int32 along the last axis, lowest bits first."""
    words = (codes.long().unflatten(-1, (-1, 32 // bits)) << torch.arange(0, 32, bits)).sum(-1)
    return words.int().contiguous()


def _quantize(linear, bits, group_size, shuffled, generator):
    """Returns codes, scales, zero points and each input's group. The layer's weight becomes what they mean."""
    weight = linear.weight.data
    outputs, inputs = weight.shape
    max_code = 2**bits - 1
    order = torch.randperm(inputs, generator=generator.manual_seed(inputs)) if shuffled else torch.arange(inputs)
    groups = order // group_size
    scales = ((1 + torch.rand(outputs, inputs // group_size, generator=generator)) * 4 * weight.std() / max_code).half()
    zeros = torch.randint(max_code // 2 - 1, max_code // 2 + 3, scales.shape, generator=generator)
    codes = ((weight / scales[:, groups]).round() + zeros[:, groups]).clamp(0, max_code)
    linear.weight.data = (codes - zeros[:, groups]) * scales[:, groups].float()
    return codes, scales, zeros, groups


def _module_tensors(kind, bits, codes, scales, zeros, groups):
    """A quantized module's tensors. `groups` is None unless the inputs are shuffled."""
    if kind == "awq":
        order = torch.arange(len(codes)).view(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten()
        return dict(qweight=_packed(codes[order].T, 4), qzeros=_packed(zeros[order].T, 4), scales=scales.T)
    if kind == "compressed":
        tensors = dict(
            weight_packed=_packed(codes, bits),
            weight_scale=scales,
            weight_shape=torch.tensor(codes.shape),
            weight_zero_point=_packed(zeros.T, bits).T,
        )
    else:
        stored_zeros = zeros - 1 if kind == "gptq" else zeros
        tensors = dict(
            qweight=_packed(codes, bits).T,
            qzeros=_packed(stored_zeros.T, bits),
            scales=scales.T,
            bias=torch.zeros(len(codes)),
        )
    if groups is not None:
        tensors["weight_g_idx" if kind == "compressed" else "g_idx"] = groups.int()
    return tensors


def write_quantized(model, folder, kind, bits=4, size=32, shuffled=False, name="model.safetensors", modules=("_proj",)):
    """`kind` is gptq, gptq_v2, awq or compressed. The model's weights become what the file means."""
    tensors = {key: value.clone() for key, value in model.state_dict().items()}
    generator = torch.Generator().manual_seed(0)
    for module, linear in model.named_modules():
        if module.endswith(modules):
            del tensors[f"{module}.weight"]
            codes, scales, zeros, groups = _quantize(linear, bits, size, shuffled, generator)
            parts = _module_tensors(kind, bits, codes, scales, zeros, groups if shuffled else None)
            tensors |= {f"{module}.{part}": tensor.contiguous() for part, tensor in parts.items()}
    folder.mkdir(exist_ok=True)
    save = torch.save if name.endswith(".pt") else save_file
    save(tensors, folder / name)
    fields = model.config.to_dict()
    if kind in QUANTIZATION_CONFIGS:
        fields["quantization_config"] = QUANTIZATION_CONFIGS[kind]
    (folder / "config.json").write_text(json.dumps(fields))
    return folder


def write_meta(model, folder, shards, table_axis=1, **params):
    config = model.config
    pieces = [{} for _ in range(shards)]
    names = {"self_attn": "attention", "mlp": "feed_forward", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}
    names |= {"input_layernorm": "attention_norm", "post_attention_layernorm": "ffn_norm", "lm_head": "output"}
    names |= {"embed_tokens": "tok_embeddings", **{f"{letter}_proj": f"w{letter}" for letter in "qkvo"}}
    for name, weight in model.state_dict().items():
        name = ".".join(names.get(word, word) for word in name.removeprefix("model.").split("."))
        weight = interleave_rope(weight, config.head_dim) if re.search(r"\.w[qk]", name) else weight
        axis = table_axis if "tok_" in name else int(bool(re.search(r"\.w[o2]", name)))
        parts = weight.chunk(shards, axis) if weight.dim() == 2 else [weight] * shards
        for piece, part in zip(pieces, parts, strict=True):
            piece[name] = part.clone()
    folder.mkdir(exist_ok=True)
    for number, piece in enumerate(pieces):
        torch.save(piece | {"rope.freqs": torch.ones(3)}, folder / f"consolidated.{number:02}.pth")
    sizes = dict(dim=config.hidden_size, n_layers=config.num_hidden_layers, n_heads=config.num_attention_heads)
    sizes |= dict(n_kv_heads=config.num_key_value_heads, norm_eps=config.rms_norm_eps, vocab_size=-1, multiple_of=32)
    (folder / "params.json").write_text(json.dumps(sizes | params))
    return folder


def write_gguf(model, tokenizer, file, kind="F32", pre="smollm", scores=None, metadata=None, blocks=()):
    """`model` may be its Layout already. With `scores`, the tokenizer is SentencePiece's.

    `metadata` has more keys, in which {} stands for the architecture. `blocks` has the bytes and the type of any
    tensors that are quantized already.
    """
    layout = model if isinstance(model, Layout) else Layout(model)
    writer = gguf.GGUFWriter(file, layout.architecture)
    _add_gguf_tokenizer(writer, tokenizer, pre, scores)
    keys = {f"{{}}.{key}": value for key, value in layout.keys.items()} | (metadata or {})
    for key, value in keys.items():
        value_type = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key.format(layout.architecture), value, value_type)
    for name, weight in layout.tensors.items():
        if name in blocks:
            writer.add_tensor(name, blocks[name][0], raw_dtype=blocks[name][1])
            continue
        ggml_type = gguf.GGMLQuantizationType[kind if is_quantized_in_gguf(name, weight) else "F32"]
        writer.add_tensor(name, gguf.quantize(weight.float().contiguous().numpy(), ggml_type), raw_dtype=ggml_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return file


def is_quantized_in_gguf(name, weight):
    return weight.dim() > 1 and name.endswith(".weight") and not re.search(r"norm|conv(1d)?\.weight", name)


def _add_gguf_tokenizer(writer, tokenizer, pre, scores):
    tokens = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    types = gguf.TokenType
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
