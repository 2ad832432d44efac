"""Where Ollama's converter spells a thing otherwise than llama.cpp's does."""

import re

ARCHITECTURES = {"gptoss": "gpt-oss", "glm4moelite": "deepseek2"}
KEYS = {
    "norm_top_k_prob": "expert_weights_norm",
    "rope.global.freq_base": "rope.freq_base",
    "rope.local.freq_base": "rope.freq_base_swa",
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
}

_PRE_TOKENIZERS = {
    "gptoss": "gpt-4o",
    "lfm2": "lfm2",
    **dict.fromkeys(("mistral3", "nemotron_h", "nemotron_h_moe"), "tekken"),
}
_LAYER_TENSORS = {
    "attn_out.weight": "attn_output.weight",
    "attn_out.bias": "attn_output.bias",
    "attn_sinks": "attn_sinks.weight",
    "ssm_dt": "ssm_dt.bias",
    "ffn_gate_inp.per_expert_scale": "ffn_down_exps.scale",
    "ffn_latent_in.weight": "ffn_latent_down.weight",
    "ffn_latent_out.weight": "ffn_latent_up.weight",
}
_EXTRA = re.compile(r"(v|a|mm|mtp|model\.vision_tower)\.")  # for images, audio and multi-token prediction


def usual_name(name: str) -> str:
    parts = name.split(".", 2)
    return ".".join([*parts[:-1], _LAYER_TENSORS.get(parts[-1], parts[-1])])


def pre_tokenizer(architecture: str, stated: str) -> str:
    """Its own engine knows how each architecture splits text, so its files may only say "default"."""
    return _PRE_TOKENIZERS.get(architecture, stated) if stated == "default" else stated


def is_extra(name: str, architecture: str) -> bool:
    """Its files of Gemma 3 with a vision tower may lack their RoPE scaling, so that tower stays, and is refused."""
    return architecture != "gemma3" and bool(_EXTRA.match(name))
