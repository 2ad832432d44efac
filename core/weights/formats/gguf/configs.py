"""Writes a GGUF file's metadata as the JSON files of a folder of transformers'."""

from pathlib import Path
from typing import Any

from heddle.core.weights.formats.gguf import pooling
from heddle.core.weights.formats.gguf.architectures import architecture_of
from heddle.core.weights.formats.gguf.model import GGUFModel

_SAMPLING_FIELDS = {
    "general.sampling.temp": "temperature",
    "general.sampling.top_k": "top_k",
    "general.sampling.top_p": "top_p",
    "general.sampling.min_p": "min_p",
    "general.sampling.penalty_repeat": "repetition_penalty",
    "tokenizer.ggml.suppress_tokens": "suppress_tokens",
}
_END_TOKENS = "eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep"

# Keys that change the arithmetic, each with the values at which it changes nothing. They are refused unless the
# architecture has read them.
_NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("final_logit_softcapping", "attn_logit_softcapping", "router_logit_softcapping"), (0,)),
    **dict.fromkeys(("logit_scale", "residual_scale", "embedding_scale", "attention.output_scale"), (0, 1)),
    **dict.fromkeys(("attention.scale", "attention.temperature_scale", "attention.max_alibi_bias"), (0,)),
    **dict.fromkeys(("attention.clamp_kqv", "attention.shared_kv_layers", "attention.indexer.top_k"), (0,)),
    **dict.fromkeys(("expert_count", "moe_latent_size", "swiglu_clamp_exp", "swiglu_clamp_shexp"), (0,)),
    **dict.fromkeys(("expert_weights_scale", "expert_gating_func", "expert_group_count"), (0, 1)),
    **dict.fromkeys(("attention.causal", "expert_weights_norm"), (True,)),
    **dict.fromkeys(("rope.scaling.alpha", "rope.scaling.yarn_log_multiplier", "rope.dimension_count_swa"), (0,)),
    "rope.scaling.mscale": (0, 1),
    "rope.scaling.yarn_ext_factor": (-1, 1),
    "ssm.dt_b_c_rms": (False,),
}


def json_files(files: list[Path]) -> dict[str, Any]:
    """By their paths: `config.json`, `generation_config.json`, and an embedder's files for sentence-transformers."""
    model = GGUFModel(files)
    architecture = architecture_of(model)
    with model.as_written():
        config = architecture.config_fields(model)
        for field, value in config.items():
            if isinstance(value, int) and value < 0:  # some sizes are differences of others
                raise ValueError(f"its {field} would be {value}")
        contents = {"config.json": config, "generation_config.json": _generation_fields(model)}
        contents |= pooling.json_files(model, config)
    for key, value in model.unread().items():
        values = value if isinstance(value, list) else [value]
        if key in _NEUTRAL_VALUES and any(each not in _NEUTRAL_VALUES[key] for each in values):
            raise model.refusal(key)
    return contents


def _generation_fields(model: GGUFModel) -> dict[str, Any]:
    fields = {field: model[key] for key, field in _SAMPLING_FIELDS.items() if model.get(key) is not None}
    end_tokens = [model.get(f"tokenizer.ggml.{name}_token_id") for name in _END_TOKENS]
    end_tokens += model.get("tokenizer.ggml.eos_token_ids") or []
    return fields | dict(eos_token_id=[token for token in end_tokens if token is not None])
