"""The decoder-only transformer: Llama, and the families in `families/` that differ from it only by their config.

The code calls a back end's `Ops`, which knows the step's tokens, positions and block tables, so none are passed here.
"""

from heddle.core.backends.base import Rows
from heddle.core.models.layers.attention import Attention
from heddle.core.models.layers.context import LoadContext
from heddle.core.models.layers.embedding import ParallelLMHead, VocabParallelEmbedding, load_table
from heddle.core.models.layers.mlp import GatedMLP
from heddle.core.models.layers.moe import MoE
from heddle.core.models.layers.norm import RMSNorm
from heddle.core.weights.grouped import equal

EMBED_TOKENS = "model.embed_tokens"
LM_HEAD = "lm_head"


class DecoderLayer:
    def __init__(self, context: LoadContext, index: int) -> None:
        config = context.config
        name = f"model.layers.{index}"
        self._ops = context.ops
        self._is_last = index == config.layers - 1

        self.attention_norm = RMSNorm(context, f"{name}.input_layernorm")
        self.attention = Attention.for_decoder(context, f"{name}.self_attn", index)
        self.attention_output_norm: RMSNorm | None = None
        self.mlp_output_norm: RMSNorm | None = None
        if config.post_norms:
            self.attention_output_norm = RMSNorm(context, f"{name}.post_attention_layernorm")
            self.mlp_norm = RMSNorm(context, f"{name}.pre_feedforward_layernorm")
            self.mlp_output_norm = RMSNorm(context, f"{name}.post_feedforward_layernorm")
        else:
            self.mlp_norm = RMSNorm(context, f"{name}.post_attention_layernorm")
        is_moe = config.experts and index in config.experts.layers
        self.mlp = MoE(context, f"{name}.mlp") if is_moe else GatedMLP(context, f"{name}.mlp")

    def __call__(self, residual: Rows, x: Rows | None) -> tuple[Rows, Rows]:
        """`x` is the previous layer's output. Each norm first adds the latest output to `residual`, in place."""
        x = self.attention_norm(residual, add=x)
        # Once the last layer's keys and values are in the KV cache, only the rows that need logits go on.
        x = self.attention.attend(x, only_logit_rows=self._is_last)
        if self._is_last:
            residual = self._ops.logit_rows_of(residual)
        x = self.attention.o_proj(x)
        if self.attention_output_norm:
            x = self.attention_output_norm(x)

        x = self.mlp_norm(residual, add=x)
        x = self.mlp(x)
        if self.mlp_output_norm:
            x = self.mlp_output_norm(x)
        return residual, x


class Decoder:
    def __init__(self, context: LoadContext) -> None:
        self.embed_tokens, self.lm_head = _load_embedding_and_head(context)
        self.layers = [DecoderLayer(context, index) for index in range(context.config.layers)]
        self.norm = RMSNorm(context, "model.norm")

    def hidden(self) -> Rows:
        """Runs the step's tokens through every layer, and returns the hidden states of the rows that need logits."""
        residual = self.embed_tokens()
        x = None
        for layer in self.layers:
            residual, x = layer(residual, x)
        return self.norm(residual, add=x)

    def logits(self, hidden: Rows) -> Rows:
        return self.lm_head(hidden)


def _load_embedding_and_head(context: LoadContext) -> tuple[VocabParallelEmbedding, ParallelLMHead]:
    """A tied checkpoint holds either table, or both. Where those two differ, transformers keeps them apart too."""
    tied = context.config.tied
    modules = [EMBED_TOKENS, LM_HEAD]
    if tied:
        modules = [module for module in modules if f"{module}.weight" in context.weights.source] or modules
    tables = [load_table(context, module) for module in modules]
    embedding = context.ops.matrix(tables[:1])
    shared = len(tables) == 1 or (tied and equal(*tables))
    head = embedding if shared else context.ops.matrix(tables[1:])
    return VocabParallelEmbedding(context, embedding), ParallelLMHead(context, head)
