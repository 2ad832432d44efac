"""BERT and its kin, for any number of ranks. Each token sees its whole text, and each norm follows its block."""

import torch
from msgspec import Struct

from heddle.core.backends.base import NormWeight, Ops, Rows
from heddle.core.models.config import ModelConfig
from heddle.core.models.layers.linear import Linear, ParallelLayers
from heddle.core.weights.source import Weights


class Layer(Struct, frozen=True):
    qkv: Linear
    out: Linear
    attention_gain: NormWeight
    up: Linear
    down: Linear
    mlp_gain: NormWeight


class Encoder:
    def __init__(self, shape: ModelConfig, weights: Weights, ops: Ops, rank: int, ranks: int) -> None:
        assert shape.pooler
        self.ops, blocks, hidden = ops, ParallelLayers(shape, weights, ops, rank, ranks), shape.hidden
        self.first_token, (first, count) = blocks.tokens.taken.start, shape.pooler.positions

        def gain(module: str) -> NormWeight:
            return ops.gain(*(weights.exact(f"{module}.LayerNorm.{part}", hidden) for part in ("weight", "bias")))

        def layer(name: str) -> Layer:
            heads = {f"{name}.attention.self.{part}": blocks.queries for part in ("query", "key", "value")}
            return Layer(
                blocks.first({**heads}, True),
                blocks.last(f"{name}.attention.output.dense", blocks.queries, True),
                gain(f"{name}.attention.output"),
                blocks.first({f"{name}.intermediate.dense": blocks.inner}, True, shape.activation),
                blocks.last(f"{name}.output.dense", blocks.inner, True),
                gain(f"{name}.output"),
            )

        self.words = ops.matrix([weights.matrix("embeddings.word_embeddings", blocks.tokens, hidden, least_bits=8)])
        positions = weights.exact("embeddings.position_embeddings.weight", count, hidden)[first:][: shape.context]
        name, types = "embeddings.token_type_embeddings.weight", torch.zeros(1, hidden)
        if name in weights.source:
            types = weights.exact(name, shape.pooler.types, hidden)
        self.places = ops.matrix([(positions[:, None].float() + types).flatten(0, 1)])  # [position, type]
        self.first_gain = gain("embeddings")
        self.layers = [layer(f"encoder.layer.{index}") for index in range(shape.layers)]
        weights.finish()

    def hidden(self) -> Rows:
        ops = self.ops
        words = ops.all_reduce(ops.embed(self.words, self.first_token))
        x = ops.norm(words, self.first_gain, add=ops.embed(self.places, 0, by_place=True))
        for layer in self.layers:
            mixed = ops.attend(ops.rotate_and_store(ops.linear(x, *layer.qkv), 0), 0)
            x = ops.norm(ops.all_reduce(ops.linear(mixed, *layer.out)), layer.attention_gain, add=x)
            x = ops.norm(ops.all_reduce(ops.linear(ops.linear(x, *layer.up), *layer.down)), layer.mlp_gain, add=x)
        return ops.logit_rows_of(x)

    def logits(self, hidden: Rows) -> Rows:
        return hidden
