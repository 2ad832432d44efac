"""Qwen3: Llama with QK norm, an RMS norm of each query head and key head before RoPE."""

from pathlib import Path

from heddle.core.models.config import LayerConfig
from heddle.core.models.families.base import ConfigReader, DecoderFamily, HFConfig

# The prompt that Qwen3-Reranker was trained on, for the copies of it whose files do not hold that.
RERANKER_TEMPLATE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
    "<Instruct>: {{ messages[0].content if messages[0].role == 'system' else "
    "'Given a web search query, retrieve relevant passages that answer the query' }}\n"
    "<Query>: {{ messages[-2].content }}\n<Document>: {{ messages[-1].content }}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>{{ '\\n\\n' }}"
)


def layer(read: ConfigReader, index: int) -> LayerConfig:
    bias = bool(read.hf.attention_bias)
    return LayerConfig(read.attention(index, qkv_bias=bias, out_bias=bias, qk_norm=True), read.mlp())


def is_reranker(folder: Path, hf_config: HFConfig) -> bool:
    """The first release of Qwen3-Reranker differs from a chat model only by its name. vLLM has a key to mark it."""
    name = folder.parent.parent.name if folder.parent.name == "snapshots" else folder.name  # as in the hub's cache
    is_named = "qwen3-reranker" in name.lower() and hf_config.architectures == ["Qwen3ForCausalLM"]
    return is_named or bool(getattr(hf_config, "is_original_qwen3_reranker", False))


def score_tokens(folder: Path) -> tuple[int, ...]:
    from tokenizers import Tokenizer  # workers import the families too

    yes, no = map(Tokenizer.from_file(str(folder / "tokenizer.json")).token_to_id, ("yes", "no"))
    if yes is None or no is None:
        raise ValueError('it is a reranker, but its tokenizer lacks the tokens "yes" and "no"')
    return yes, no


FAMILY = DecoderFamily(layer=layer)
