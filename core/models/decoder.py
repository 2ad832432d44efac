"""Llama and its kin, for any number of ranks. `families.py` says how each differs."""

import torch
from msgspec import Struct

from heddle.core.backends.base import Matrix, MatrixStacks, NormWeight, Ops, Rows
from heddle.core.distributed.sharding import shard_of
from heddle.core.models.config import ModelConfig
from heddle.core.models.layers.linear import Linear, ParallelLayers
from heddle.core.weights.grouped import equal
from heddle.core.weights.source import Weights

TABLES = "model.embed_tokens", "lm_head"


class Dense(Struct, frozen=True):
    gate_up: Linear
    down: Linear


class Sparse(Struct, frozen=True):
    router: Matrix
    experts: MatrixStacks


class Layer(Struct, frozen=True):
    attention_gain: NormWeight
    qkv: Linear
    head_gains: NormWeight | None
    out: Linear
    mlp_gain: NormWeight
    mlp: Dense | Sparse
    post_gains: tuple[NormWeight, NormWeight] | None


class Decoder:
    def __init__(self, shape: ModelConfig, weights: Weights, ops: Ops, rank: int, ranks: int) -> None:
        self.shape, self.ops, blocks, hidden = (
            shape,
            ops,
            ParallelLayers(shape, weights, ops, rank, ranks),
            shape.hidden,
        )
        self.first_token = blocks.tokens.taken.start
        self.widths = [len(shard_of(shape, other, ranks).vocab_size) for other in range(ranks)]

        def gain(*modules: str, width: int = hidden) -> NormWeight:
            gains = [weights.exact(f"{module}.weight", width).float() for module in modules]
            return ops.gain(torch.cat(gains) + shape.gain_offset)

        def dense(name: str) -> Dense:
            both = {f"{name}.{part}_proj": blocks.inner for part in ("gate", "up")}
            gate_up = blocks.first({**both}, shape.mlp_bias, shape.activation)
            return Dense(gate_up, blocks.last(f"{name}.down_proj", blocks.inner, shape.mlp_bias))

        def sparse(name: str, count: int) -> Sparse:
            experts, inner = [f"{name}.experts.{index}" for index in range(count)], blocks.expert_inner
            firsts = [
                weights.matrix(f"{each}.{part}_proj", inner, hidden) for each in experts for part in ("gate", "up")
            ]
            gate_up = ops.matrix(firsts, None, shape.activation, count)
            down = ops.matrix([weights.matrix(f"{each}.down_proj", hidden, inner) for each in experts], count=count)
            return Sparse(
                ops.matrix([weights.exact(f"{name}.gate.weight", count, hidden)]), MatrixStacks(gate_up, down)
            )

        def layer(index: int) -> Layer:
            name, experts = f"model.layers.{index}", shape.experts
            attention, mlp = f"{name}.self_attn", f"{name}.mlp"
            heads = {"q": blocks.queries, "k": blocks.keys, "v": blocks.keys}
            middle = gain(f"{name}.post_attention_layernorm")
            return Layer(
                gain(f"{name}.input_layernorm"),
                blocks.first({f"{attention}.{part}_proj": cut for part, cut in heads.items()}, shape.qkv_bias),
                gain(f"{attention}.q_norm", f"{attention}.k_norm", width=shape.head_dim) if shape.head_norms else None,
                blocks.last(f"{attention}.o_proj", blocks.queries, shape.out_bias),
                gain(f"{name}.pre_feedforward_layernorm") if shape.post_norms else middle,
                sparse(mlp, experts.count) if experts and index in experts.layers else dense(mlp),
                (middle, gain(f"{name}.post_feedforward_layernorm")) if shape.post_norms else None,
            )

        # A tied checkpoint holds either table, or both. Where those two differ, transformers keeps them apart too.
        names = [name for name in TABLES if shape.tied and f"{name}.weight" in weights.source] or TABLES
        tables = [weights.matrix(name, blocks.tokens, hidden, least_bits=8) for name in names]
        self.embedding = ops.matrix(tables[:1])
        same = len(tables) == 1 or (shape.tied and equal(*tables))
        self.head = self.embedding if same else ops.matrix(tables[1:])
        del tables
        self.layers = [layer(index) for index in range(shape.layers)]
        self.final_gain = gain("model.norm")
        weights.finish()

    def hidden(self) -> Rows:
        """Run the step's tokens through every layer, and return the wanted rows."""
        ops = self.ops
        x, change = ops.all_reduce(ops.embed(self.embedding, self.first_token, self.shape.embedding_scale)), None
        for index, layer in enumerate(self.layers):
            qkv = ops.linear(ops.norm(x, layer.attention_gain, add=change), *layer.qkv)
            last = layer is self.layers[-1]  # once their keys are stored, the unwanted rows have done their part
            mixed = ops.attend(ops.rotate_and_store(qkv, index, layer.head_gains), index, only_logit_rows=last)
            x = ops.logit_rows_of(x) if last else x
            change = ops.all_reduce(ops.linear(mixed, *layer.out))
            change = ops.norm(change, layer.post_gains[0]) if layer.post_gains else change
            change = ops.all_reduce(self._mlp(ops.norm(x, layer.mlp_gain, add=change), layer.mlp))
            change = ops.norm(change, layer.post_gains[1]) if layer.post_gains else change
        return ops.norm(x, self.final_gain, add=change)

    def logits(self, hidden: Rows) -> Rows:
        return self.ops.join(self.ops.linear(hidden, self.head), self.widths)

    def _mlp(self, x: Rows, mlp: Dense | Sparse) -> Rows:
        if isinstance(mlp, Sparse):
            return self.ops.experts(x, self.ops.linear(x, mlp.router), mlp.experts)
        return self.ops.linear(self.ops.linear(x, *mlp.gate_up), *mlp.down)
