"""Gives a transformers model the uneven channels that trained checkpoints have, or may have.

Each function takes a model and a factor, and changes the model in place.
"""

import torch

CHANNELS = [1, 10, 23, 44]


def _factors(width, factor):
    """The factor on four channels. With a factor of None, each channel has its own, from 1/4096 to 4096."""
    if factor is None:
        return 4096 ** (2 * torch.rand(width, generator=torch.Generator().manual_seed(width)) - 1)
    return torch.ones(width).index_fill(0, torch.tensor(CHANNELS) % width, factor)


def _scale_rows(linear, factors, first=0):
    rows = slice(first, first + len(factors))
    linear.weight.data[rows] *= factors[:, None]
    if linear.bias is not None:
        linear.bias.data[rows] *= factors


def _scale_gain(model, norm, factors):
    offset = float("gemma" in model.config.model_type)
    norm.weight.data = (norm.weight.data + offset) * factors - offset


def _norms_and_readers(model):
    """Each layer's two input norms, each with the weights that read it, as [outputs, inputs]."""
    for layer in model.model.layers:
        mlp_norm = getattr(layer, "pre_feedforward_layernorm", layer.post_attention_layernorm)
        for norm, module in (layer.input_layernorm, layer.self_attn), (mlp_norm, layer.mlp):
            weights = [
                weight.data.flatten(0, -2)
                for name, weight in module.named_parameters()
                if weight.dim() > 1 and "o_proj" not in name and "down_proj" not in name
            ]
            yield norm, weights


def _heads(model):
    config = model.config
    return config.num_attention_heads, config.num_key_value_heads, model.model.layers[0].self_attn.head_dim


def _qkv(model, attention):
    """The module and the first row of the queries, the keys and the values."""
    heads, kv_heads, dim = _heads(model)
    if hasattr(attention, "qkv_proj"):
        return [(attention.qkv_proj, first * dim) for first in (0, heads, heads + kv_heads)]
    return [(attention.q_proj, 0), (attention.k_proj, 0), (attention.v_proj, 0)]


def norms(model, factor):
    """Each layer's norms against the columns of the matrices that follow."""
    factors = _factors(model.config.hidden_size, factor)
    for norm, weights in _norms_and_readers(model):
        _scale_gain(model, norm, factors)
        for weight in weights:
            weight /= factors


def head(model, factor):
    """The final norm against the LM head. A tied head takes the embeddings with it."""
    factors = _factors(model.config.hidden_size, factor)
    _scale_gain(model, model.model.norm, factors)
    model.lm_head.weight.data /= factors


def up_and_down(model, factor):
    """Each expert gets other channels."""
    for layer in model.model.layers:
        mlp = getattr(layer.mlp, "experts", layer.mlp)
        down = getattr(mlp.down_proj, "weight", mlp.down_proj).data
        factors = _factors(down.shape[-1], factor)
        if down.dim() == 3:
            factors = torch.stack([factors.roll(expert) for expert in range(len(down))])
            mlp.gate_up_proj.data[:, down.shape[-1] :] *= factors[..., None]
        elif hasattr(mlp, "gate_up_proj"):
            _scale_rows(mlp.gate_up_proj, factors, len(factors))
        else:
            _scale_rows(mlp.up_proj, factors)
        down /= factors.unsqueeze(-2)


def values_and_output(model, factor):
    heads, kv_heads, dim = _heads(model)
    factors = _factors(kv_heads * dim, factor)
    for layer in model.model.layers:
        values, first = _qkv(model, layer.self_attn)[2]
        _scale_rows(values, factors, first)
        layer.self_attn.o_proj.weight.data /= factors.view(-1, dim).repeat_interleave(heads // kv_heads, 0).flatten()


def queries_and_keys(model, factor):
    """The two channels that RoPE turns into each other share a factor."""
    heads, kv_heads, dim = _heads(model)
    factors = _factors(dim // 2, factor).repeat(2)
    for layer in model.model.layers:
        attention = layer.self_attn
        if hasattr(attention, "q_norm"):
            _scale_gain(model, attention.q_norm, 1 / factors)
            _scale_gain(model, attention.k_norm, factors)
        else:
            (queries, first_query), (keys, first_key), _ = _qkv(model, attention)
            _scale_rows(queries, 1 / factors.repeat(heads), first_query)
            _scale_rows(keys, factors.repeat(kv_heads), first_key)


RESCALINGS = [norms, head, up_and_down, values_and_output, queries_and_keys]


def massive_activations(model, factor, tokens=slice(None)):
    """Four channels of the residual stream dwarf the others, and each norm's gain makes up for that."""
    embeddings = model.model.embed_tokens.weight.data
    embeddings /= embeddings.std() * getattr(model.model.embed_tokens, "embed_scale", 1)
    embeddings[tokens, CHANNELS] = factor * embeddings.std()
    width = model.config.hidden_size
    growth = (1 + len(CHANNELS) * factor**2 / width) ** 0.5 if tokens == slice(None) else 1
    for name, norm in model.named_modules():
        is_output_norm = "gemma" in model.config.model_type and ".post_" in name
        if name.endswith(("layernorm", "model.norm")) and not is_output_norm:
            _scale_gain(model, norm, growth / _factors(width, factor))


def massive_tokens(model, factor):
    massive_activations(model, factor, slice(None, None, 50))


def ignored_by_values(model, factor):
    """Queries and keys read a large channel that values do not."""
    factors = _factors(model.config.hidden_size, 1).index_fill(0, torch.tensor(CHANNELS[:1]), factor)
    for layer in model.model.layers:
        _scale_gain(model, layer.input_layernorm, factors)
        *_, (values, first) = qkv = _qkv(model, layer.self_attn)
        values.weight.data[first:] /= factors
        heads, kv_heads, dim = _heads(model)
        for (module, first), count in zip(qkv[:2], (heads, kv_heads), strict=True):
            module.weight.data[first : first + count * dim] /= factors.max()


def single_weights(model, factor):
    """Outliers in each layer's matrices, which meet channels that are almost silent."""
    generator = torch.Generator().manual_seed(0)
    for norm, weights in _norms_and_readers(model):
        _scale_gain(model, norm, 1 / _factors(model.config.hidden_size, factor))
        for weight in weights:
            for channel in CHANNELS:
                weight[torch.randperm(len(weight), generator=generator)[: len(weight) // 64], channel] *= factor


def key_biases(model, factor):
    """As in Qwen2.5, the channels that RoPE turns slowest have large biases."""
    _, kv_heads, dim = _heads(model)
    for layer in model.model.layers:
        biases = layer.self_attn.k_proj.bias.data.view(kv_heads, 2, dim // 2)
        biases[..., -2:] *= factor / biases.std()


def encoder(model, factor):
    """Each way that a BERT has. Its norms also feed the residual stream, so the last one of each layer undoes that."""
    hidden = _factors(model.config.hidden_size, factor)
    for layer in model.encoder.layer:
        attention = layer.attention
        _scale_rows(attention.self.query, 1 / hidden)
        _scale_rows(attention.self.key, hidden)
        _scale_rows(attention.self.value, hidden)
        attention.output.dense.weight.data /= hidden
        for parameter in attention.output.LayerNorm.parameters():
            parameter.data *= hidden
        layer.intermediate.dense.weight.data /= hidden
        layer.output.LayerNorm.weight.data *= hidden.square().mean().sqrt() / hidden
