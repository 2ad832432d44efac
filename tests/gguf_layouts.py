"""Lays a transformers model out as llama.cpp's converter does: GGUF's keys, and its tensors' names, orders and values.

The names come from the gguf package's own table. That llama.cpp computes the model's logits from such a file is checked
in `core/weights/test_gguf_outside.py`.
"""

import re
from collections import defaultdict

import gguf
import torch
from transformers.core_model_loading import revert_weight_conversion

_ARCHITECTURES = {
    **dict.fromkeys(("mixtral", "mistral"), "llama"),
    **dict.fromkeys(("deepseek_v3", "glm4_moe_lite"), "deepseek2"),
    "ministral3": "mistral3",
    "gpt_oss": "gpt-oss",
}
_COMMON_KEYS = {
    "context_length": ["max_position_embeddings"],
    "embedding_length": ["hidden_size"],
    "block_count": ["num_hidden_layers"],
    "feed_forward_length": ["intermediate_size"],
    "attention.head_count": ["num_attention_heads"],
    "attention.head_count_kv": ["num_key_value_heads"],
    "attention.key_length": ["head_dim"],
    "attention.value_length": ["head_dim"],
    "attention.layer_norm_rms_epsilon": ["rms_norm_eps", "norm_eps", "layer_norm_epsilon"],
    "attention.sliding_window": ["sliding_window"],
    "final_logit_softcapping": ["final_logit_softcapping"],
    "expert_count": ["num_local_experts", "num_experts", "n_routed_experts"],
    "expert_used_count": ["num_experts_per_tok", "top_k_experts"],
    "expert_feed_forward_length": ["moe_intermediate_size"],
    "expert_shared_feed_forward_length": ["shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"],
    "expert_shared_count": ["n_shared_experts"],
    "expert_group_count": ["n_group"],
    "expert_group_used_count": ["topk_group"],
    "expert_weights_scale": ["routed_scaling_factor"],
    "leading_dense_block_count": ["first_k_dense_replace", "num_dense_layers"],
}
_YARN_KEYS = {
    "type": "rope_type",
    "factor": "factor",
    "original_context_length": "original_max_position_embeddings",
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
}
_SIGMOID = int(gguf.ExpertGatingFuncType.SIGMOID)


def published_tensors(model):
    """As `save_pretrained` writes them."""
    tensors = revert_weight_conversion(model, dict(model.state_dict()))
    if model.config.tie_word_embeddings:
        tensors.pop("lm_head.weight", None)
    return tensors


def interleave_rope(weight, head_dim):
    """Reorders each head's rows, so that RoPE pairs neighbours instead of halves."""
    return weight.unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)


class Layout:
    """`keys` lack the architecture before them. A test may change them and `tensors` before it writes the file."""

    def __init__(self, model):
        self._config = config = model.config.to_dict()
        model_type = config["model_type"]
        self.architecture = _ARCHITECTURES.get(model_type) or model_type.removesuffix("_text").replace("_", "")
        if model_type == "nemotron_h":
            config["num_hidden_layers"] = len(config["layers_block_type"])
            self.architecture = "nemotron_h_moe" if "moe" in config["layers_block_type"] else "nemotron_h"
        self._head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
        pairs = ((key, config.get(field)) for key, fields in _COMMON_KEYS.items() for field in fields)
        self.keys = {key: value for key, value in pairs if value is not None}
        self.tensors = _with_gguf_names(self.architecture, config["num_hidden_layers"], published_tensors(model))
        self._add_rope(model)
        for prefix, convert in _CONVERSIONS.items():
            if self.architecture.startswith(prefix):
                convert(self, model)

    def change(self, pattern, change):
        self.tensors |= {name: change(each) for name, each in self.tensors.items() if re.search(pattern, name)}

    def fuse(self, parts, fused, axis):
        """As the converter does when asked to, in each layer that has all the parts."""
        for name in [name for name in self.tensors if f".{parts[0]}." in name]:
            names = [name.replace(parts[0], part) for part in parts]
            if all(each in self.tensors for each in names):
                self.tensors[name.replace(parts[0], fused)] = torch.cat([*map(self.tensors.pop, names)], axis)

    def with_whole_kv_b(self):
        """DeepSeek as older converters wrote it."""
        for name in [name for name in self.tensors if "attn_k_b" in name]:
            parts = self.tensors.pop(name).mT, self.tensors.pop(name.replace("k_b", "v_b"))
            self.tensors[name.replace("k_b", "kv_b")] = torch.cat(parts, 1).flatten(0, 1)
        for key in "attention.key_length", "attention.value_length":
            self.keys[key] = self.keys.pop(f"{key}_mla")
        self.keys["attention.head_count_kv"] = self.keys["attention.head_count"]
        return self

    def _add_rope(self, model):
        rope = self._config.get("rope_parameters") or {"rope_theta": 1e4, "rope_type": "default"}
        self._rope = rope = rope.get("full_attention", rope)
        self.keys["rope.freq_base"] = float(rope["rope_theta"])
        self.keys["rope.dimension_count"] = int(self._head_dim * rope.get("partial_rotary_factor", 1))
        if rope["rope_type"] == "llama3":
            plain = 1 / rope["rope_theta"] ** (torch.arange(0, self._head_dim, 2) / self._head_dim)
            self.tensors["rope_freqs.weight"] = plain / model.model.rotary_emb.inv_freq
        # For the older architectures, the tests of each key state their own.
        if rope["rope_type"] == "yarn" and self.architecture in ("mistral3", "gpt-oss", "deepseek2"):
            self.keys |= {f"rope.scaling.{key}": rope[field] for key, field in _YARN_KEYS.items() if field in rope}

    def _llama(self, model):
        self.change(r"attn_[qk]\.", lambda weight: interleave_rope(weight, self._head_dim))

    def _mistral3(self, model):
        self._llama(model)
        self.keys["rope.scaling.yarn_log_multiplier"] = self._rope["mscale_all_dim"]
        self.keys["attention.temperature_scale"] = self._rope["llama_4_scaling_beta"]

    def _gemma3(self, model):
        self.change("norm", lambda weight: weight + 1)

    def _gemma4(self, model):
        config = self._config
        slides = [kind == "sliding_attention" for kind in config["layer_types"]]
        attentions = [layer.self_attn for layer in model.model.layers]
        full_dim = attentions[-1].head_dim
        self.keys |= {
            "attention.shared_kv_layers": config["num_kv_shared_layers"],
            "embedding_length_per_layer_input": config["hidden_size_per_layer_input"],
            "attention.sliding_window_pattern": slides,
            "attention.head_count_kv": [config["num_attention_heads"] // a.num_key_value_groups for a in attentions],
            "feed_forward_length": [layer.mlp.up_proj.out_features for layer in model.model.layers],
            "rope.freq_base_swa": config["rope_parameters"]["sliding_attention"]["rope_theta"],
        }
        for key in "attention.key_length", "attention.value_length", "rope.dimension_count":
            self.keys |= {key: full_dim, f"{key}_swa": self._head_dim}
        turning = int(full_dim * self._rope["partial_rotary_factor"] / 2)
        self.tensors["rope_freqs.weight"] = torch.tensor([1.0] * turning + [1e30] * (full_dim // 2 - turning))

    def _gated_delta_net(self, model):
        config = self._config
        key_heads, value_heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
        self.keys |= {
            "ssm.conv_kernel": config["linear_conv_kernel_dim"],
            "ssm.state_size": config["linear_key_head_dim"],
            "ssm.group_count": key_heads,
            "ssm.time_step_rank": value_heads,
            "ssm.inner_size": value_heads * config["linear_value_head_dim"],
            "full_attention_interval": config["layer_types"].index("full_attention") + 1,
        }
        self.change(r"ssm_a$", lambda a_log: -a_log.exp())
        self.change("ssm_conv1d|ffn_gate_inp_shexp", torch.squeeze)
        self.change(r"(?<!ssm_)norm\.", lambda weight: weight + 1)

    def _qwen35(self, model):
        self._gated_delta_net(model)
        self.keys["rope.dimension_sections"] = [*self._rope.get("mrope_section", [11, 11, 10]), 0]
        key_heads, value_heads = self.keys["ssm.group_count"], self.keys["ssm.time_step_rank"]
        key_rows = 2 * key_heads * self.keys["ssm.state_size"]

        def tiled(rows):
            return rows.unflatten(0, (key_heads, value_heads // key_heads, -1)).transpose(0, 1).flatten(0, 2)

        self.change(r"attn_gate|ssm_(a$|dt|alpha|beta)", tiled)
        self.change("attn_qkv|ssm_conv1d", lambda rows: torch.cat([rows[:key_rows], tiled(rows[key_rows:])]))
        self.change("ssm_out", lambda weight: tiled(weight.T).T)

    def _qwen3next(self, model):
        self._gated_delta_net(model)
        key_heads = self.keys["ssm.group_count"]
        widths = [self.keys["ssm.state_size"]] * 2 + [self.keys["ssm.inner_size"] // key_heads] * 2
        for name in [name for name in self.tensors if "ssm_in" in name]:
            by_head = self.tensors.pop(name).unflatten(0, (key_heads, -1))
            *qkv, z = (part.flatten(0, 1) for part in by_head.split(widths, 1))
            self.tensors |= {name.replace("ssm_in", "attn_qkv"): torch.cat(qkv), name.replace("ssm_in", "attn_gate"): z}

    def _gpt_oss(self, model):
        self.keys["expert_feed_forward_length"] = self._config["intermediate_size"]
        self.change(r"_exps\.weight", lambda stack: stack.mT)
        for name in [name for name in self.tensors if "gate_up" in name]:
            fused = self.tensors.pop(name)
            self.tensors |= {
                name.replace("gate_up", "gate"): fused[:, ::2],
                name.replace("gate_up", "up"): fused[:, 1::2],
            }

    def _sigmoid_routing(self, model):
        self.keys |= {"expert_gating_func": _SIGMOID, "expert_weights_norm": self._config["norm_topk_prob"]}

    def _deepseek2(self, model):
        config = self._config
        self._sigmoid_routing(model)
        rank, nope_dim, rope_dim = config["kv_lora_rank"], config["qk_nope_head_dim"], config["qk_rope_head_dim"]
        self.keys |= {
            "attention.head_count_kv": 1,
            "attention.kv_lora_rank": rank,
            "attention.q_lora_rank": config["q_lora_rank"] or 0,
            "attention.key_length": rank + rope_dim,
            "attention.value_length": rank,
            "attention.key_length_mla": nope_dim + rope_dim,
            "attention.value_length_mla": config["v_head_dim"],
            "rope.dimension_count": rope_dim,
        }
        if "mlp_layer_types" in config:
            self.keys["leading_dense_block_count"] = config["mlp_layer_types"].count("dense")
        if "mscale_all_dim" in self._rope:
            self.keys["rope.scaling.yarn_log_multiplier"] = 0.1 * self._rope["mscale_all_dim"]
        for name in [name for name in self.tensors if "attn_kv_b" in name]:
            by_head = self.tensors.pop(name).unflatten(0, (config["num_attention_heads"], -1))
            self.tensors[name.replace("kv_b", "k_b")] = by_head[:, :nope_dim].mT
            self.tensors[name.replace("kv_b", "v_b")] = by_head[:, nope_dim:]

    def _lfm2(self, model):
        config = self._config
        kv_heads = [0 if kind == "conv" else config["num_key_value_heads"] for kind in config["layer_types"]]
        self.keys |= {"attention.head_count_kv": kv_heads, "shortconv.l_cache": config["conv_L_cache"]}
        self.keys["feed_forward_length"] = len(self.tensors["blk.0.ffn_up.weight"])
        if self.architecture == "lfm2moe":
            self.keys["expert_gating_func"] = _SIGMOID
        self.change(r"shortconv\.conv\.weight", torch.squeeze)

    def _nemotron_h(self, model):
        config = self._config
        kinds = config["layers_block_type"]
        widths = dict(mlp=config["intermediate_size"], moe=config["moe_intermediate_size"])
        if "moe" in kinds:
            self.keys["expert_weights_norm"] = config["norm_topk_prob"]
            self.keys["moe_latent_size"] = config["moe_latent_size"] or 0
        else:
            self.keys = {key: value for key, value in self.keys.items() if not key.startswith("expert")}
        self.keys |= {
            "attention.head_count_kv": [config["num_key_value_heads"] * (kind == "full_attention") for kind in kinds],
            "feed_forward_length": [widths.get(kind, 0) for kind in kinds],
            "ssm.conv_kernel": config["conv_kernel"],
            "ssm.state_size": config["ssm_state_size"],
            "ssm.group_count": config["n_groups"],
            "ssm.time_step_rank": config["mamba_num_heads"],
            "ssm.inner_size": config["mamba_num_heads"] * config["mamba_head_dim"],
        }
        self.change(r"ssm_a$", lambda a_log: -a_log.exp())
        self.change(r"ssm_[ad]$", lambda vector: vector[:, None])
        self.change("ssm_conv1d", torch.squeeze)
        self.change("ssm_norm", lambda weight: weight.view(config["n_groups"], -1))


_CONVERSIONS = {
    "llama": Layout._llama,
    "mistral3": Layout._mistral3,
    "gemma3": Layout._gemma3,
    "gemma4": Layout._gemma4,
    "qwen35": Layout._qwen35,
    "qwen3next": Layout._qwen3next,
    "gpt-oss": Layout._gpt_oss,
    "deepseek2": Layout._deepseek2,
    "glm4moe": Layout._sigmoid_routing,
    "lfm2": Layout._lfm2,
    "nemotron_h": Layout._nemotron_h,
}
# What the converter respells before it looks a name up.
_RESPELLINGS = {
    r"(e_score_correction|_proj)_bias$": r"\1.bias",
    r"expert_bias$": "expert_bias.bias",
    r"linear_attn\.dt_bias$": "linear_attn.dt_proj.bias",
    r"mixer\.dt_bias$": "mixer.dt.bias",
    r"(sinks|layer_scalar|experts\.\w+_proj)$": r"\1.weight",
    r"^model\.(.*)\.(block_sparse_moe|feed_forward)\.experts": r"\1.feed_forward.experts",
    r"^backbone(.*)\.mixer\.experts": r"model\1.mlp.experts",
}
_GEMMA_4_SCALES = {"router.scale": "ffn_gate_inp.scale", "router.per_expert_scale": "ffn_down_exps.scale"}


def _with_gguf_names(architecture, layers, tensors):
    """Experts are stacked."""
    table = gguf.get_tensor_name_map({name: key for key, name in gguf.MODEL_ARCH_NAMES.items()}[architecture], layers)
    stacks = defaultdict(dict)
    for name in list(tensors):
        if expert := re.search(r"(?<=experts\.)(\d+)\.", name):
            stacks[name.replace(f"experts.{expert[0]}", "experts.")][int(expert[1])] = tensors.pop(name)
    tensors |= {name: torch.stack([parts[index] for index in sorted(parts)]) for name, parts in stacks.items()}
    result = {}
    for name, tensor in tensors.items():
        for pattern, replacement in _RESPELLINGS.items():
            name = re.sub(pattern, replacement, name)
        *_, layer, rest = ["", *name.split(".", 3)]
        if rest in _GEMMA_4_SCALES:
            gguf_name = f"blk.{layer}.{_GEMMA_4_SCALES[rest]}"
        elif architecture == "gpt-oss" and "gate_up_proj" in name:
            gguf_name = f"blk.{layer}.ffn_gate_up_exps.{name.rpartition('.')[2]}"
        else:
            gguf_name = table.get_name(name, try_suffixes=(".weight", ".bias"))
        assert gguf_name, name
        result[gguf_name] = tensor
    return result
