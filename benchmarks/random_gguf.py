"""Writes a GGUF file of random weights in a published model's shape, so that servers can race on a size that users run.

The formats are mixed as by llama-quantize's Q4_K_M, or for gpt-oss its MXFP4_MOE. The file's text is noise, so it says
nothing of speculative decoding. Only one tensor is in memory at a time.
"""

import itertools
import json
import math
import string
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click
import gguf
import numpy as np
from gguf import GGMLQuantizationType as Format
from huggingface_hub import hf_hub_download
from msgspec import Struct
from msgspec.structs import replace

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
LOGIT_SPREAD = 2.5
OUTLIER_CHANNELS = [1, 210, 523, 844]
OUTLIER_GAIN = 16
ATTENTION_INTERVAL = 4  # in a hybrid, whose other layers are Gated DeltaNet
DELTA_HEADS = 16
DELTA_HEAD_DIM = 128
CONV_WIDTH = 4


class Shape(Struct, frozen=True):
    architecture: str
    layers: int
    vocab_size: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    inner: int  # of the MLP, or of one expert
    experts: int = 0
    top_k: int = 0
    keys: dict[str, Any] = {}  # more of them, without the architecture before them


_QWEN_3 = {"context_length": 32768, "rope.freq_base": 1e6, "attention.layer_norm_rms_epsilon": 1e-6}
_QWEN_3_5 = _QWEN_3 | {
    "context_length": 262144,
    "rope.freq_base": 1e7,
    "rope.dimension_count": 64,
    "rope.dimension_sections": [11, 11, 10, 0],
    "full_attention_interval": ATTENTION_INTERVAL,
    "ssm.conv_kernel": CONV_WIDTH,
    "ssm.state_size": DELTA_HEAD_DIM,
    "ssm.group_count": DELTA_HEADS,
    "ssm.time_step_rank": DELTA_HEADS,
    "ssm.inner_size": DELTA_HEADS * DELTA_HEAD_DIM,
}
_GPT_OSS = {
    "context_length": 131072,
    "attention.layer_norm_rms_epsilon": 1e-5,
    "attention.sliding_window": 128,
    "rope.freq_base": 1.5e5,
    "rope.scaling.type": "yarn",
    "rope.scaling.factor": 32.0,
    "rope.scaling.original_context_length": 4096,
}
SHAPES = {
    "qwen3-4b": Shape("qwen3", 36, 151936, 2560, 32, 8, 128, 9728, keys=_QWEN_3),
    "qwen3-30b-a3b": Shape("qwen3moe", 48, 151936, 2048, 32, 4, 128, 768, experts=128, top_k=8, keys=_QWEN_3),
    "qwen3.5-0.8b": Shape("qwen35", 24, 248320, 1024, 8, 2, 256, 3584, keys=_QWEN_3_5),
    "gpt-oss-20b": Shape("gpt-oss", 24, 201088, 2880, 64, 8, 64, 2880, experts=32, top_k=4, keys=_GPT_OSS),
}


class Tensor(Struct, frozen=True):
    name: str
    shape: tuple[int, ...]
    format: Format = Format.F32
    spread: float = 0.01
    mean: float = 0  # only in float32


def random_blocks(rng: np.random.Generator, tensor: Tensor) -> np.ndarray:
    """Uniform codes with a mean of about zero. A K-quant's sub-blocks have scales from 32 to 47."""
    weights, size = gguf.GGML_QUANT_SIZES[tensor.format]
    count = math.prod(tensor.shape) // weights
    blocks = rng.bit_generator.random_raw(count * size // 8 + 1).view(np.uint8)[: count * size].reshape(count, size)

    def step(levels: int, sub_scale: int = 40) -> float:
        return tensor.spread * math.sqrt(12) / levels / sub_scale

    match tensor.format:
        case Format.Q4_K | Format.Q5_K:
            levels = 16 if tensor.format == Format.Q4_K else 32
            blocks[:, :4] = np.float16([step(levels), (levels - 1) / 2 * step(levels)]).view(np.uint8)
            blocks[:, 4:8] = blocks[:, 8:12] = blocks[:, 4:8] & 15 | 160  # each minimum equals its scale
            blocks[:, 12:16] = (blocks[:, 12:16] & 15) * 17
        case Format.Q6_K:
            blocks[:, 192:208] = blocks[:, 192:208] & 15 | 32
            blocks[:, 208:] = np.float16([step(64)]).view(np.uint8)
        case Format.Q8_0:
            blocks[:, :2] = np.float16([step(256, 1)]).view(np.uint8)
            blocks[:, 2:] += blocks[:, 2:] == 128  # no quantizer writes -128, and kernels count on that
        case Format.MXFP4:  # E2M1's values have a spread of about 3
            blocks[:, 0] = 127 + round(math.log2(tensor.spread / 3)) - (blocks[:, 0] & 1)
    return blocks.reshape(*tensor.shape[:-1], -1)


def random_data(rng: np.random.Generator, tensor: Tensor) -> np.ndarray:
    if tensor.format != Format.F32:
        return random_blocks(rng, tensor)
    values = rng.normal(tensor.mean, tensor.spread, tensor.shape).astype(np.float32)
    if tensor.name.endswith(("attn_norm.weight", "ffn_norm.weight", "post_attention_norm.weight")):
        values[OUTLIER_CHANNELS] *= OUTLIER_GAIN
    return values


def gain(name: str, width: int) -> Tensor:
    return Tensor(f"{name}.weight", (width,), mean=1)


def attention(shape: Shape, matrix: Callable[..., Iterator[Tensor]]) -> Iterator[Tensor]:
    width, kv_width = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    has_gate = shape.architecture == "qwen35"
    yield from matrix("attn_q", 2 * width if has_gate else width, shape.hidden)
    yield from matrix("attn_k", kv_width, shape.hidden)
    yield from matrix("attn_v", kv_width, shape.hidden)
    yield from matrix("attn_output", shape.hidden, width)
    if shape.architecture == "gpt-oss":
        yield Tensor("attn_sinks.weight", (shape.heads,), spread=1)
    else:
        yield gain("attn_q_norm", shape.head_dim)
        yield gain("attn_k_norm", shape.head_dim)


def delta_net(shape: Shape, matrix: Callable[..., Iterator[Tensor]]) -> Iterator[Tensor]:
    width = DELTA_HEADS * DELTA_HEAD_DIM
    yield from matrix("attn_qkv", 3 * width, shape.hidden)
    yield from matrix("attn_gate", width, shape.hidden)
    yield from matrix("ssm_alpha", DELTA_HEADS, shape.hidden)
    yield from matrix("ssm_beta", DELTA_HEADS, shape.hidden)
    yield from matrix("ssm_out", shape.hidden, width)
    yield Tensor("ssm_conv1d.weight", (3 * width, CONV_WIDTH), spread=0.5)
    yield Tensor("ssm_a", (DELTA_HEADS,), mean=-1)
    yield Tensor("ssm_dt.bias", (DELTA_HEADS,), spread=1, mean=-3)
    yield gain("ssm_norm", DELTA_HEAD_DIM)


def layer_tensors(shape: Shape, index: int) -> Iterator[Tensor]:
    is_gpt_oss = shape.architecture == "gpt-oss"
    eighth = shape.layers // 8
    has_more_bits = index < eighth or index >= 7 * shape.layers // 8 or (index - eighth) % 3 == 2

    def matrix(name: str, *dimensions: int) -> Iterator[Tensor]:
        if is_gpt_oss:
            yield Tensor(f"{name}.weight", dimensions, Format.MXFP4 if name.endswith("_exps") else Format.Q8_0)
            yield Tensor(f"{name}.bias", dimensions[:-1])
        else:
            is_finer = has_more_bits and name.startswith(("attn_v", "attn_qkv", "ffn_down"))
            yield Tensor(f"{name}.weight", dimensions, Format.Q6_K if is_finer else Format.Q4_K)

    is_recurrent = shape.architecture == "qwen35" and (index + 1) % ATTENTION_INTERVAL
    yield gain("attn_norm", shape.hidden)
    yield from (delta_net if is_recurrent else attention)(shape, matrix)
    yield gain("ffn_norm" if shape.architecture in ("qwen3", "qwen3moe") else "post_attention_norm", shape.hidden)
    stack, suffix = ((shape.experts,), "_exps") if shape.experts else ((), "")
    if shape.experts:
        yield Tensor("ffn_gate_inp.weight", (shape.experts, shape.hidden), spread=0.02)
    if is_gpt_oss:
        yield Tensor("ffn_gate_inp.bias", stack)
    yield from matrix(f"ffn_gate{suffix}", *stack, shape.inner, shape.hidden)
    yield from matrix(f"ffn_up{suffix}", *stack, shape.inner, shape.hidden)
    yield from matrix(f"ffn_down{suffix}", *stack, shape.hidden, shape.inner)


def all_tensors(shape: Shape) -> Iterator[Tensor]:
    """The LM head is never tied, since a random model with a tied one repeats its last token."""
    table = shape.vocab_size, shape.hidden
    embeddings, head = (Format.Q8_0, Format.Q8_0) if shape.architecture == "gpt-oss" else (Format.Q4_K, Format.Q6_K)
    yield Tensor("token_embd.weight", table, embeddings, spread=1)  # large, so that tokens choose different experts
    yield Tensor("output.weight", table, head, spread=LOGIT_SPREAD / math.sqrt(shape.hidden))
    yield gain("output_norm", shape.hidden)
    for index in range(shape.layers):
        yield from (replace(each, name=f"blk.{index}.{each.name}") for each in layer_tensors(shape, index))


def add_tokenizer(writer: gguf.GGUFWriter, least_size: int) -> list[str]:
    """SmolLM2's, filled up with words that no merge leads to. Returns the tokens."""
    tokenizer = json.loads(Path(hf_hub_download(TOKENIZER, "tokenizer.json")).read_text())
    vocabulary = tokenizer["model"]["vocab"]
    special = {token["content"] for token in tokenizer["added_tokens"]}
    fillers = ("Ġzq" + "".join(letters) for letters in itertools.product(string.ascii_lowercase, repeat=4))
    tokens = [*sorted(vocabulary, key=vocabulary.get), *itertools.islice(fillers, max(least_size - len(vocabulary), 0))]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if each in special else gguf.TokenType.NORMAL for each in tokens])
    writer.add_token_merges(
        [each if isinstance(each, str) else " ".join(each) for each in tokenizer["model"]["merges"]]
    )
    writer.add_bos_token_id(vocabulary["<|im_start|>"])
    writer.add_eos_token_id(vocabulary["<|im_end|>"])
    writer.add_add_bos_token(False)
    return tokens


def add_keys(writer: gguf.GGUFWriter, shape: Shape) -> None:
    kinds = gguf.LlamaFileType
    writer.add_file_type(kinds.MOSTLY_MXFP4_MOE if shape.architecture == "gpt-oss" else kinds.MOSTLY_Q4_K_M)
    writer.add_block_count(shape.layers)
    writer.add_embedding_length(shape.hidden)
    writer.add_feed_forward_length(shape.inner)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(shape.head_dim)
    writer.add_value_length(shape.head_dim)
    if shape.experts:
        writer.add_expert_count(shape.experts)
        writer.add_expert_used_count(shape.top_k)
        writer.add_expert_feed_forward_length(shape.inner)
    for key, value in shape.keys.items():
        value_type = gguf.GGUFValueType.UINT32 if isinstance(value, int) else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"{shape.architecture}.{key}", value, value_type)


@click.command(help=__doc__)
@click.argument("name", type=click.Choice(list(SHAPES)))
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@click.option(
    "--layers",
    type=click.IntRange(1),
    help="Fewer than the model has. The vocabulary then has 49,152 tokens, so that the LM head does not dominate.",
)
def main(name: str, file: Path, layers: int | None) -> None:
    shape = SHAPES[name]
    writer = gguf.GGUFWriter(file, shape.architecture)
    tokens = add_tokenizer(writer, 0 if layers else shape.vocab_size)
    shape = replace(shape, layers=layers or shape.layers, vocab_size=len(tokens))
    add_keys(writer, shape)
    tensors = list(all_tensors(shape))
    for tensor in tensors:
        size = math.prod(gguf.quant_shape_to_byte_shape(tensor.shape, tensor.format))
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), size, tensor.format)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()

    is_word = np.array([(word := token.lstrip("Ġ")).isascii() and word.isalpha() for token in tokens])
    rng = np.random.default_rng(0)
    for tensor in tensors:
        data = random_data(rng, tensor)
        if tensor.name == "output.weight":
            data[~is_word] = 0  # top-p then drops end tokens, and the parts of characters on which some servers fail
        writer.write_tensor_data(data)
    writer.close()


if __name__ == "__main__":
    main()
