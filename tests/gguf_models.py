"""A small random model of each architecture that is served from GGUF, with the published configs' options."""

import functools
import json
import re

import torch
from gguf_layouts import published_tensors
from tokenizers import Tokenizer as Backend
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from heddle.core.toy import TOY_CONFIG, randomized, toy_tokenizer
from heddle.core.weights.formats.gguf import json_files, open_tensors
from heddle.core.weights.grouped import dequantized
from support import expected_logits, mean_kl, random_tokens

VOCAB_SIZE = 264
TOKENS = random_tokens(60)
_EXPERTS = dict(num_experts_per_tok=2, moe_intermediate_size=32)
_YARN = dict(rope_type="yarn", rope_theta=5e4, factor=4.0, original_max_position_embeddings=32)
_DELTA_NET = dict(
    layer_types=["linear_attention", "full_attention"],
    head_dim=32,
    linear_num_key_heads=2,
    linear_num_value_heads=6,
    linear_key_head_dim=32,
    linear_value_head_dim=32,
)
_QWEN_ROPE = dict(rope_type="default", rope_theta=1e7, partial_rotary_factor=0.25)
_QWEN_3_5 = _DELTA_NET | dict(rope_parameters=_QWEN_ROPE | dict(mrope_section=[2, 1, 1], mrope_interleaved=True))
_QWEN_EXPERTS = _EXPERTS | dict(num_experts=4, shared_expert_intermediate_size=96)
_GEMMA_4 = dict(head_dim=32, global_head_dim=64, sliding_window=9, final_logit_softcapping=30.0)
_SIGMOID_EXPERTS = _EXPERTS | dict(n_routed_experts=8, routed_scaling_factor=2.5)
_LATENT = _SIGMOID_EXPERTS | dict(
    num_key_value_heads=4, q_lora_rank=96, kv_lora_rank=64, qk_nope_head_dim=32, qk_rope_head_dim=16, v_head_dim=48
)
_LFM2 = dict(layer_types=["conv", "full_attention"])
_MAMBA = dict(head_dim=32, mamba_num_heads=8, mamba_head_dim=16, ssm_state_size=32, n_groups=2, chunk_size=16)
_NEMOTRON_MOE = _MAMBA | _SIGMOID_EXPERTS | dict(moe_shared_expert_intermediate_size=96, num_hidden_layers=3)
_NEMOTRON_MOE["layers_block_type"] = ["linear_attention", "moe", "full_attention"]

# By a name for the test: the model type, and the fields that differ from the toy's.
MODELS = {
    "qwen3.5": ("qwen3_5_text", _QWEN_3_5 | dict(tie_word_embeddings=True)),
    "qwen3.5 moe": ("qwen3_5_moe_text", _QWEN_3_5 | _QWEN_EXPERTS),
    "qwen3-next": ("qwen3_next", _DELTA_NET | _QWEN_EXPERTS | dict(rope_parameters=_QWEN_ROPE)),
    "gemma 4 e2b": (
        "gemma4_text",
        _GEMMA_4
        | dict(num_hidden_layers=4, layer_types=["sliding_attention", "full_attention"] * 2, num_kv_shared_layers=2)
        | dict(hidden_size_per_layer_input=32, vocab_size_per_layer_input=VOCAB_SIZE, use_double_wide_mlp=True),
    ),
    "gemma 4 moe": (
        "gemma4_text",
        _GEMMA_4
        | dict(layer_types=["sliding_attention", "full_attention"], attention_k_eq_v=True, num_global_key_value_heads=1)
        | dict(hidden_size_per_layer_input=0, enable_moe_block=True, num_experts=4, top_k_experts=2)
        | dict(moe_intermediate_size=32),
    ),
    "gpt-oss": (
        "gpt_oss",
        dict(head_dim=32, sliding_window=9, num_local_experts=4, num_experts_per_tok=2)
        | dict(max_position_embeddings=128, rope_parameters=_YARN | dict(truncate=False)),
    ),
    "deepseek v3": (
        "deepseek_v3",
        _LATENT
        | dict(first_k_dense_replace=1, n_group=4, topk_group=2, num_experts_per_tok=3, max_position_embeddings=128)
        | dict(rope_parameters=_YARN | dict(mscale=1.0, mscale_all_dim=1.0, beta_fast=32.0, beta_slow=1.0)),
    ),
    "glm-4.7-flash": ("glm4_moe_lite", _LATENT),
    "glm-4.5": ("glm4_moe", _SIGMOID_EXPERTS | dict(head_dim=32, attention_bias=True, use_qk_norm=True)),
    "lfm2": ("lfm2", _LFM2 | dict(intermediate_size=190, block_multiple_of=32)),
    "lfm2 moe": ("lfm2_moe", _LFM2 | _EXPERTS | dict(num_experts=4, num_dense_layers=1)),
    "nemotron-h": (
        "nemotron_h",
        _MAMBA | dict(num_hidden_layers=3, layers_block_type=["linear_attention", "full_attention", "mlp"]),
    ),
    "nemotron 3 nano": ("nemotron_h", _NEMOTRON_MOE),
    "nemotron 3 super": ("nemotron_h", _NEMOTRON_MOE | dict(moe_latent_size=32)),
    "ministral 3": (
        "ministral3",
        dict(head_dim=32, max_position_embeddings=128)
        | dict(rope_parameters=_YARN | dict(mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.1)),
    ),
    "mixtral": ("mixtral", dict(num_local_experts=4)),
}


def source_model(name, **changes):
    model_type, fields = MODELS[name]
    fields = json.loads(json.dumps(TOY_CONFIG | dict(vocab_size=VOCAB_SIZE, pad_token_id=None) | fields | changes))
    model = randomized(AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **fields)))
    generator = torch.Generator().manual_seed(1)
    for name, tensor in model.state_dict().items():
        if name.endswith(("layer_scalar", "router.scale", "per_expert_scale")):
            tensor.uniform_(0.7, 1.3, generator=generator)
        elif name.endswith(("e_score_correction_bias", "expert_bias")):
            tensor.uniform_(0, 0.2, generator=generator)
    return model


@functools.cache
def source_tokenizer():
    return with_merges(toy_tokenizer(), [["a", letter] for letter in "bcdefg"])


def with_merges(toy, merges):
    """llama.cpp takes no vocabulary without one."""
    description = json.loads(toy.backend_tokenizer.to_str())
    description["model"]["merges"] = merges
    description["model"]["vocab"] |= {token["content"]: token["id"] for token in description["added_tokens"]}
    description["model"]["vocab"] |= {"".join(pair): len(toy) + index for index, pair in enumerate(merges)}
    backend = Backend.from_str(json.dumps(description))
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=toy.eos_token, chat_template=toy.chat_template)


def assert_reads_back(file, model):
    """The file gives the model's published tensors, and a config with which those give the model's logits."""
    expected = _experts_apart(model)
    actual = {name: dequantized(tensor.read()) for name, tensor in open_tensors([file]).items()}
    _join_qkvz(actual, model.config)
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-6, check_dtype=False)
    config = AutoConfig.for_model(**json_files([file])["config.json"])
    rebuilt = AutoModelForCausalLM.from_config(config).eval()
    rebuilt.load_state_dict(model.state_dict())
    assert mean_kl(expected_logits(model, TOKENS), expected_logits(rebuilt, TOKENS)) <= 1e-12


def _experts_apart(model):
    """The published tensors, but with each expert's matrices on their own, as [outputs, inputs]."""
    is_gpt_oss = model.config.model_type == "gpt_oss"
    tensors = {}
    for name, tensor in published_tensors(model).items():
        module, _, stack = name.partition("experts.")
        if not re.fullmatch(r"(gate_up|down)_proj(_bias)?", stack):
            for number, matrix in enumerate(("gate", "down", "up"), 1):
                name = re.sub(rf"(experts\.\d+)\.w{number}", rf"\1.{matrix}_proj", name)
            tensors[name] = tensor
            continue
        suffix = "bias" if stack.endswith("bias") else "weight"
        for index, expert in enumerate(tensor.mT if is_gpt_oss and suffix == "weight" else tensor):
            halves = (expert[::2], expert[1::2]) if is_gpt_oss else expert.chunk(2)
            parts = dict(down=expert) if "down" in stack else dict(gate=halves[0], up=halves[1])
            tensors |= {f"{module}experts.{index}.{part}_proj.{suffix}": each for part, each in parts.items()}
    return tensors


def _join_qkvz(tensors, config):
    """Qwen3-Next's one matrix comes in Qwen3.5's two parts, which a file may quantize differently."""
    if config.model_type != "qwen3_next":
        return
    key_rows = config.linear_num_key_heads * config.linear_key_head_dim
    for name in [name for name in tensors if "in_proj_qkv." in name]:
        parts = *tensors.pop(name).tensor_split([key_rows, 2 * key_rows]), tensors.pop(name.replace("_qkv", "_z"))
        by_head = [part.unflatten(0, (config.linear_num_key_heads, -1)) for part in parts]
        tensors[name.replace("_qkv", "_qkvz")] = torch.cat(by_head, 1).flatten(0, 1)
