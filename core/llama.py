"""Llama, written once for every back end."""

import torch
from msgspec import Struct

from heddle.core.architecture import Architecture
from heddle.core.backend import Gain, Matrix, Ops, Rows
from heddle.core.checkpoint import Checkpoint

TABLES = "model.embed_tokens.weight", "lm_head.weight"


class Layer(Struct, frozen=True):
    attention_gain: Gain
    qkv: Matrix
    out: Matrix
    mlp_gain: Gain
    gate_up: Matrix
    down: Matrix


class Llama:
    def __init__(self, shape: Architecture, checkpoint: Checkpoint, ops: Ops) -> None:
        self.shape, self.ops = shape, ops
        hidden, inner = shape.hidden, shape.inner
        queries, keys = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim

        def gain(name: str) -> Gain:
            return ops.gain(checkpoint.take(f"{name}.weight", hidden))

        def matrix(block: str, inputs: int, biased: bool, **outputs: int) -> Matrix:
            weights = [checkpoint.take(f"{block}.{name}.weight", size, inputs) for name, size in outputs.items()]
            biases = [checkpoint.take(f"{block}.{name}.bias", size) for name, size in outputs.items() if biased]
            return ops.matrix(weights, torch.cat(biases) if biased else None)

        def layer(name: str) -> Layer:
            return Layer(
                gain(f"{name}.input_layernorm"),
                matrix(f"{name}.self_attn", hidden, shape.attention_bias, q_proj=queries, k_proj=keys, v_proj=keys),
                matrix(f"{name}.self_attn", queries, shape.attention_bias, o_proj=hidden),
                gain(f"{name}.post_attention_layernorm"),
                matrix(f"{name}.mlp", hidden, shape.mlp_bias, gate_proj=inner, up_proj=inner),
                matrix(f"{name}.mlp", inner, shape.mlp_bias, down_proj=hidden),
            )

        # A tied checkpoint holds either table, or both. Where those two differ, transformers keeps them apart too.
        names = list(TABLES)
        if shape.tied:
            names = [name for name in names if name in checkpoint] or names
        tables = [checkpoint.take(name, shape.vocabulary, hidden) for name in names]
        self.embedding = ops.matrix(tables[:1])
        self.head = self.embedding if shape.tied and torch.equal(tables[0], tables[-1]) else ops.matrix(tables[1:])
        del tables
        self.layers = [layer(f"model.layers.{index}") for index in range(shape.layers)]
        self.final_gain = gain("model.norm")
        checkpoint.finish()

    def hidden(self) -> Rows:
        """Run the step's tokens through every layer, and return the wanted rows."""
        ops, eps = self.ops, self.shape.norm_eps
        x, change = ops.embed(self.embedding), None
        for index, layer in enumerate(self.layers):
            qkv = ops.linear(ops.norm(x, layer.attention_gain, eps, add=change), layer.qkv)
            last = layer is self.layers[-1]  # once their keys are stored, the unwanted rows have done their part
            mixed = ops.attend(ops.rotate_and_store(qkv, index), index, self.shape.head_dim**-0.5, only_wanted=last)
            x = ops.wanted(x) if last else x
            change = ops.reduce(ops.linear(mixed, layer.out))
            wide = ops.linear(ops.norm(x, layer.mlp_gain, eps, add=change), layer.gate_up)
            change = ops.reduce(ops.linear(ops.gate(wide), layer.down))
        return ops.norm(x, self.final_gain, eps, add=change)

    def logits(self, hidden: Rows) -> Rows:
        return self.ops.linear(hidden, self.head)
