"""Quantized files of a trained model, and the logits of their exact weights."""

import copy
import subprocess

import torch
from transformers import AutoModelForCausalLM
from writers import write_gguf

from support import expected_logits

SUPERBLOCK = 256  # K-quants need rows of a multiple of this


def widened(model):
    """A Llama of the same function whose widths suit K-quants. Its new channels and heads are zero."""
    config = copy.deepcopy(model.config)
    config.hidden_size += -config.hidden_size % SUPERBLOCK
    config.num_attention_heads = config.hidden_size // config.head_dim
    config.num_key_value_heads = config.num_attention_heads // model.model.layers[0].self_attn.num_key_value_groups
    share = model.config.hidden_size / config.hidden_size  # by which the zeros lower a mean square
    config.rms_norm_eps *= share
    with torch.device("meta"):
        wide = AutoModelForCausalLM.from_config(config)
    wide.to_empty(device="cpu").tie_weights()
    wide.model.rotary_emb = model.model.rotary_emb
    for name, tensor in model.state_dict().items():
        corner = tuple(map(slice, tensor.shape))
        wide.get_parameter(name).data.zero_()[corner] = tensor * share**0.5 if "norm" in name else tensor
    return wide.eval()


def quantized(programs, model, tokenizer, file, kind):
    """As `llama-quantize` mixes the formats for `kind`, such as Q4_K_M."""
    whole = write_gguf(model, tokenizer, file.with_suffix(".whole"))
    subprocess.run([programs / "llama-quantize", whole, file, kind, "1"], check=True, capture_output=True)
    whole.unlink()
    return file


def exact_logits(file, tokens):
    """transformers reads the file itself, and runs its dequantized weights in float32."""
    model = AutoModelForCausalLM.from_pretrained(file.parent, gguf_file=file.name, dtype=torch.float32)
    return expected_logits(model, tokens)
