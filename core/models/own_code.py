"""Refuses a model that needs code of its own, which Heddle never runs. An `auto_map` names such code.

transformers would silently run its own class for the model type in that code's place, with other results.
"""

from typing import Any

import transformers
from transformers.models.auto.configuration_auto import model_type_to_module_name

from heddle.core.models.families.base import HFConfig

# Embedders with a model type of their own, and the file from which transformers' class for that type was ported.
_PORTED = {"nomic_bert": "modeling_hf_nomic_bert", "eurobert": "modeling_eurobert"}
# Generators whose authors' file has another name than transformers' port of it.
_ORIGINAL_FILES = {"deepseek_v3": "modeling_deepseek"}


def check_model(hf_config: HFConfig, pools: bool) -> None:
    """A generator such as Phi-3 may carry a copy of transformers' file, from before that was released.

    An embedder's copy is there to differ, as by attending in both directions. Only the original of a port is excused.
    """
    model_type = hf_config.model_type
    modules = f"modeling_{model_type_to_module_name(model_type)}", _ORIGINAL_FILES.get(model_type)
    for auto_class, reference in (getattr(hf_config, "auto_map", None) or {}).items():
        is_copy = _has_transformers_name(reference) and _module_of(reference) in modules
        is_excused = _is_ported(hf_config, reference) if pools else is_copy
        if auto_class.startswith("AutoModel") and not is_excused:
            raise ValueError(_refusal(reference))


def check_tokenizer(settings: dict[str, Any], pools: bool) -> None:
    """`settings` are those of `tokenizer_config.json`, which names a slow class and a fast one."""
    auto_map = settings.get("auto_map") or {}
    references = auto_map.get("AutoTokenizer") if isinstance(auto_map, dict) else auto_map
    for reference in [references] if isinstance(references, str) else references or ():
        if reference and (pools or not _has_transformers_name(reference.removesuffix("Fast"))):
            raise ValueError(_refusal(reference))


def _module_of(reference: object) -> str:
    return str(reference).rpartition("--")[2].partition(".")[0]  # a repository's name may come first


def _is_ported(hf_config: HFConfig, reference: object) -> bool:
    if _module_of(reference) != _PORTED.get(hf_config.model_type):
        return False
    theta = hf_config.rope_parameters["rope_theta"]
    return bool(getattr(hf_config, "rotary_emb_base", theta) == theta)  # Nomic's own key, which the port passes over


def _has_transformers_name(reference: object) -> bool:
    """transformers respells names: PhiMoE as Phimoe, and Ernie4_5_ForCausalLM without its second underscore."""

    def plain(name: str) -> str:
        return name.lower().replace("_", "")

    return plain(str(reference).rpartition(".")[2]) in map(plain, dir(transformers))


def _refusal(reference: object) -> str:
    return (
        f"its auto_map names {reference}, and no code from a model is run. "
        "If transformers' own class does the same, remove auto_map"
    )
