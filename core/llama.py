"""Llama, written once for every back end and any number of ranks."""

import torch
from msgspec import Struct

from heddle.core.architecture import Architecture
from heddle.core.backend import Gain, Matrix, Ops, Rows
from heddle.core.checkpoint import Cut, Weights
from heddle.core.shard import shard_of

TABLES = "model.embed_tokens.weight", "lm_head.weight"


class Layer(Struct, frozen=True):
    attention_gain: Gain
    qkv: Matrix
    out: Matrix
    mlp_gain: Gain
    gate_up: Matrix
    down: Matrix


class Llama:
    """One rank's shard. A block's first matrices are cut by outputs and its last by inputs, so one sum ends it."""

    def __init__(self, shape: Architecture, checkpoint: Weights, ops: Ops, rank: int, ranks: int) -> None:
        self.shape, self.ops, shard = shape, ops, shard_of(shape, rank, ranks)
        self.first_token = shard.vocabulary.start
        self.vocabularies = [len(shard_of(shape, other, ranks).vocabulary) for other in range(ranks)]
        hidden, inner = shape.hidden, Cut(shape.inner, shard.inner)
        queries, keys = (
            Cut(shape.heads, shard.heads, shape.head_dim),
            Cut(shape.kv_heads, shard.kv_heads, shape.head_dim),
        )

        def gain(name: str) -> Gain:
            return ops.gain(checkpoint.take(f"{name}.weight", hidden))

        def first(block: str, biased: bool, gated: bool = False, **outputs: Cut) -> Matrix:
            weights = [checkpoint.take(f"{block}.{name}.weight", cut, hidden) for name, cut in outputs.items()]
            biases = [checkpoint.take(f"{block}.{name}.bias", cut) for name, cut in outputs.items() if biased]
            return ops.matrix(weights, torch.cat(biases) if biased else None, gated)

        def last(name: str, biased: bool, inputs: Cut) -> Matrix:
            bias = checkpoint.take(f"{name}.bias", hidden) if biased else None
            return ops.matrix([checkpoint.take(f"{name}.weight", hidden, inputs)], None if rank else bias)

        def layer(name: str) -> Layer:
            return Layer(
                gain(f"{name}.input_layernorm"),
                first(f"{name}.self_attn", shape.attention_bias, q_proj=queries, k_proj=keys, v_proj=keys),
                last(f"{name}.self_attn.o_proj", shape.attention_bias, queries),
                gain(f"{name}.post_attention_layernorm"),
                first(f"{name}.mlp", shape.mlp_bias, gated=True, gate_proj=inner, up_proj=inner),
                last(f"{name}.mlp.down_proj", shape.mlp_bias, inner),
            )

        # A tied checkpoint holds either table, or both. Where those two differ, transformers keeps them apart too.
        names = list(TABLES)
        if shape.tied:
            names = [name for name in names if name in checkpoint] or names
        tables = [checkpoint.take(name, Cut(shape.vocabulary, shard.vocabulary), hidden) for name in names]
        self.embedding = ops.matrix(tables[:1])
        self.head = self.embedding if shape.tied and torch.equal(tables[0], tables[-1]) else ops.matrix(tables[1:])
        del tables
        self.layers = [layer(f"model.layers.{index}") for index in range(shape.layers)]
        self.final_gain = gain("model.norm")
        checkpoint.finish()

    def hidden(self) -> Rows:
        """Run the step's tokens through every layer, and return the wanted rows."""
        ops, eps = self.ops, self.shape.norm_eps
        x, change = ops.reduce(ops.embed(self.embedding, self.first_token)), None
        for index, layer in enumerate(self.layers):
            qkv = ops.linear(ops.norm(x, layer.attention_gain, eps, add=change), layer.qkv)
            last = layer is self.layers[-1]  # once their keys are stored, the unwanted rows have done their part
            mixed = ops.attend(ops.rotate_and_store(qkv, index), index, self.shape.head_dim**-0.5, only_wanted=last)
            x = ops.wanted(x) if last else x
            change = ops.reduce(ops.linear(mixed, layer.out))
            wide = ops.linear(ops.norm(x, layer.mlp_gain, eps, add=change), layer.gate_up)
            change = ops.reduce(ops.linear(wide, layer.down))
        return ops.norm(x, self.final_gain, eps, add=change)

    def logits(self, hidden: Rows) -> Rows:
        return self.ops.join(self.ops.linear(hidden, self.head), self.vocabularies)
